"""`ShardedModel`: the public handle on a model whose blocks live on workers."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from orchestrator.base.settings import (
    Resources,
    Sampling,
    flags_as_settings,
    globs,
    refuse_addresses,
)
from orchestrator.cluster.launch import open_pool
from orchestrator.sharded.forward import CalibrationOptions, Splitter, calibrate, forward
from orchestrator.sharded.generation import build_front, generate
from orchestrator.sharded.owners import Owners
from orchestrator.sharded.saving import save
from orchestrator.source.loaded import open_model
from orchestrator.source.model_info import ModelInfo
from workers.errors import InputError, size
from workers.owner.role import Batch, Owner
from workers.runtime.call import Call
from workers.runtime.machine import free_host_bytes, parse_size
from workers.runtime.scratch import Scratch

log = logging.getLogger("shardline")


class ShardedModel:
    """Block `i` belongs to worker `i % workers`, which keeps what a function changes in it."""

    def __init__(self, owners: Owners, resources: ExitStack) -> None:
        """Use `from_pretrained`."""
        self._owners = owners
        self._close = weakref.finalize(self, resources.close)
        self._splitter = Splitter(owners.model_info.model)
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
            source = stack.enter_context(open_model(model, resources, tokenizer, processor))
            model_info = ModelInfo(source.whole_folder(), resources.trust_remote_code).check()
            scratch = stack.enter_context(Scratch())
            pool = stack.enter_context(open_pool(resources))
            pool.start(resources, scratch)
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

    def forward(
        self, input_ids: Tensor | None = None, *, batch_tokens: int | None = None, **inputs: Any
    ) -> Any:
        """The model's own output, on the CPU and without gradients.

        Rows go round the owners in micro-batches, of about `batch_tokens` if that is given.
        """
        inputs = {k: v for k, v in {"input_ids": input_ids, **inputs}.items() if v is not None}
        tokens = Sampling.parse({"batch_tokens": batch_tokens}).batch_tokens
        return forward(self._owners, self._splitter, inputs, tokens)

    __call__ = forward

    def generate(self, *args: Any, **options: Any) -> Any:
        """transformers' `generate`. Tokens are chosen here, and each owner keeps its own cache."""
        return generate(self._owners, self._front, args, options)

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`, which may be changed."""
        return self._front.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self._front.generation_config = config

    @cached_property
    def _front(self) -> Any:
        return build_front(self._owners)

    def map_blocks(self, fn: Callable[[nn.Module, int], Any]) -> list[Any]:
        """Call `fn(block, index)` on each block's owner, and return the results.

        If it raises, that block is as before and later rounds are not started: a `BlockError`.
        """
        results: dict[int, Any] = {}
        with self._owners.changing(fn):
            for indices in self._owners.rounds():
                results |= self._owners.ask({at: Call(Owner.edit, at, fn) for at in indices})
        return list(results.values())

    def calibrate(
        self, data: Any, fn: Callable[[nn.Module, int, Sequence[Batch]], Any], **options: Any
    ) -> list[Any]:
        """Call `fn(block, index, batches)` on each block, and return the results.

        Each batch unpacks as `args, kwargs` for the block: what the blocks before it give as `fn`
        left them. With `schedule="pipeline"` it is what they gave before, so all owners work at
        once. With `pad`, rows of unlike length share a batch, whose `mask` marks the real tokens.
        With `gradients`, its `gradient` is the loss's at the block's output. Other keywords are as
        the flags that choose rows.
        """
        parsed = CalibrationOptions.parse(flags_as_settings(options))
        return calibrate(self._owners, data, fn, parsed)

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
        include_files: str | Sequence[str] = (),
    ) -> None:
        """Stream a checkpoint to a folder, which takes its name once it has been read back.

        Layers with a `quantization_scheme` and scales are compressed, in `quantization_format` or
        the one that suits each. Tensors in `state_dict` are saved in place of the model's own.
        `include_files` has globs for files of the source that no loader reads, to be copied too.
        """
        if not save_compressed and quantization_format not in (None, "dense"):
            raise InputError(f"save_compressed=False cannot write {quantization_format}")
        format_name = quantization_format if save_compressed else "dense"
        refuse_addresses({"out": save_directory})
        out = Path(save_directory).expanduser().absolute()
        save(self._owners, out, format_name, state_dict or {}, overwrite, globs(include_files))
