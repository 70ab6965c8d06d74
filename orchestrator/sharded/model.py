"""`ShardedModel`: the public handle on a model whose blocks live on workers."""

import itertools
import logging
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from orchestrator.base.addresses import refuse_addresses
from orchestrator.base.settings import Resources, Sampling, flags_as_settings
from orchestrator.cluster.launch import open_pool
from orchestrator.data.batches import default_batch_tokens, micro_batches
from orchestrator.data.rows import select_rows
from orchestrator.planning.hub import whole_folder
from orchestrator.planning.loaded import open_source
from orchestrator.planning.model_info import ModelInfo
from orchestrator.sharded.owners import Owners
from orchestrator.sharded.saving import save
from workers.errors import InputError, RunError, size
from workers.model.replay import BlockCall
from workers.owner.role import Owner
from workers.runtime.call import Call
from workers.runtime.memory import free_host_bytes
from workers.runtime.sizes import parse_size

log = logging.getLogger("shardline")
_UNSUPPORTED = ("use_cache", "past_key_values", "output_attentions", "output_router_logits")


class ShardedModel:
    """Block `i` belongs to worker `i % workers`, which keeps what a function changes in it."""

    def __init__(self, owners: Owners, resources: ExitStack) -> None:
        """Use `from_pretrained`."""
        self._owners = owners
        self._close = weakref.finalize(self, resources.close)
        self._serial = itertools.count()
        self.config = owners.model_info.model.config
        self.block_names = list(owners.blocks)

    @classmethod
    def from_pretrained(
        cls, model: Any, *, tokenizer: Any = None, processor: Any = None, **options: Any
    ) -> Self:
        """`model` is a folder, a name on the Hub, or a loaded model, which is left as it is.

        Keywords are as the flags for workers, budgets and `dtype`, by default the source's.
        """
        refuse_addresses(options | {"model": model})
        resources = Resources.parse(flags_as_settings(options))
        with ExitStack() as stack:
            source = stack.enter_context(open_source(model, resources, tokenizer, processor))
            model_info = ModelInfo(whole_folder(source), resources.trust_remote_code).check()
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardline-"))
            pool = stack.enter_context(open_pool(resources))
            pool.start(resources, Path(scratch))
            for notice in pool.notices:
                log.warning(notice)
            dtype = getattr(torch, resources.dtype) if resources.dtype else None
            owners = Owners(pool, model_info, dtype, resources.scratch_dir)
            stack.callback(owners.end)
            return cls(owners, stack.pop_all())

    def close(self) -> None:
        """End the workers. Changes that were not saved are gone."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def forward(self, input_ids: Tensor | None = None, **inputs: Any) -> Any:
        """The model's own output, on the CPU and without gradients."""
        inputs = {k: v for k, v in {"input_ids": input_ids, **inputs}.items() if v is not None}
        if asked := [name for name in _UNSUPPORTED if inputs.get(name, False) is not False]:
            raise InputError(f"a sharded forward cannot give {' or '.join(asked)}")
        count = len(self.block_names)
        with self._feeding([inputs]) as tag:
            for index in range(count):
                self._owners.ask_one(index, Call(Owner.run, tag, index, 1))
            return self._owners.ask_one(count, Call(Owner.output, tag))

    __call__ = forward

    def map_blocks(self, fn: Callable[[nn.Module, int], Any]) -> list[Any]:
        """Call `fn(block, index)` on each block's owner, and return the results.

        If it raises, that block is as before and later rounds are not started: a `BlockError`.
        """
        results: dict[int, Any] = {}
        with self._owners.pool.shipping(fn):
            for indices in self._owners.rounds():
                self._owners.expect_changes()
                results |= self._owners.ask(
                    {at: Call(Owner.edit, at, fn, None, 0) for at in indices}
                )
        return list(results.values())

    def calibrate(
        self, data: Any, fn: Callable[[nn.Module, int, Sequence[BlockCall]], Any], **options: Any
    ) -> list[Any]:
        """Call `fn(block, index, batches)` on each block in turn, and return the results.

        Each batch unpacks as `args, kwargs` for the block: what the blocks before it give as `fn`
        left them. None is padded. Keywords are as the flags that choose rows.
        """
        owners = self._owners
        sampling = Sampling.parse(flags_as_settings(options))
        if sampling.assistant_only:
            raise InputError("assistant_only is for quantize and evaluate; fn sees whole rows")
        samples = owners.model_info.encode(select_rows(data, sampling), sampling.seq_len)
        for notice in samples.notices:
            log.warning(notice)
        tokens = sampling.batch_tokens or default_batch_tokens(owners.pool.device)
        batches = micro_batches(samples, tokens, pad=False)
        results = []
        with owners.pool.shipping(fn), self._feeding(batches) as tag:
            for index in range(len(self.block_names)):
                if index:
                    owners.ask_one(index - 1, Call(Owner.run, tag, index - 1, len(batches)))
                owners.expect_changes()
                results.append(
                    owners.ask_one(index, Call(Owner.edit, index, fn, tag, len(batches)))
                )
        return results

    @property
    def weights_map(self) -> Mapping[str, Tensor]:
        """The current weights under the checkpoint's names. Each is read when it is asked for."""
        return self._owners

    def state_dict(self, max_memory: int | str | None = None) -> dict[str, Tensor]:
        """All of `weights_map` in this process, with each tied weight under all of its names."""
        weights = self._owners.weights(fresh=True)
        room = free_host_bytes() if max_memory is None else parse_size(max_memory)
        if weights.nbytes > room:
            raise InputError(
                f"the state dict needs {size(weights.nbytes)}, and {size(room)} is "
                f"{'free' if max_memory is None else 'allowed'}; read weights_map one tensor at a "
                "time, or call save_pretrained, which streams"
            )
        state = dict(weights)
        self._owners.listing.require_unchanged()
        layout = self._owners.model_info.layout
        for names in layout.ties:
            key = layout.key_of(names[0])
            if key in state:
                aliases = [n for n in names[1:] if layout.origins[n] is layout.origins[names[0]]]
                state |= dict.fromkeys(aliases, state[str(key)])
        return state

    def save_pretrained(
        self,
        save_directory: str | Path,
        *,
        save_compressed: bool = True,
        quantization_format: str | None = None,
        state_dict: Mapping[str, Tensor] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Stream a checkpoint to a folder, which takes its name once it has been read back.

        Layers with a `quantization_scheme` and scales are compressed, in `quantization_format` or
        the one that suits each. Tensors in `state_dict` are saved in place of the model's own.
        """
        if not save_compressed and quantization_format not in (None, "dense"):
            raise InputError(f"save_compressed=False cannot write {quantization_format}")
        format_name = quantization_format if save_compressed else "dense"
        refuse_addresses({"out": save_directory})
        out = Path(save_directory).expanduser().absolute()
        save(self._owners, out, format_name, state_dict or {}, overwrite)

    @contextmanager
    def _feeding(self, batches: list[dict[str, Any]]) -> Iterator[str]:
        """Send batches to the first block under a unique tag, so no stale activations are used."""
        tag = f"forward {next(self._serial)}"
        try:
            for number, inputs in enumerate(batches):
                self._owners.ask_one(0, Call(Owner.feed, tag, number, inputs))
            self._owners.ask({at: Call(Owner.prefetch, at) for at in next(self._owners.rounds())})
            yield tag
        finally:
            with suppress(RunError):  # a lost worker is reported by the call that needed it
                self._owners.forget(tag)
