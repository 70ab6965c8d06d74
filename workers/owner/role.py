"""Running, editing and saving the blocks that one worker owns."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workers.comm.group import Group
from workers.comm.ring import Ring
from workers.context import WorkerContext
from workers.errors import InputError
from workers.model.local import ModelSpec
from workers.model.replay import BlockCall, Keep
from workers.offload.contexts import without_hooks
from workers.owner.changes import Manifest, as_stored, manifest_of, stored_name
from workers.owner.compressed import compress, scheme_to_store
from workers.owner.transaction import Transaction
from workers.runtime.call import Call, Result
from workers.storage.shards import Shard


@dataclass(frozen=True)
class Failure:
    """An exception returned as a value, so the worker lives on and it need not be picklable."""

    kind: type[Exception]
    message: str
    trace: str


class Batches(Sequence[BlockCall]):
    """A block's calls, made one at a time from activations that may lie on disk."""

    def __init__(self, count: int, make: Callable[[int], BlockCall]) -> None:
        self._numbers = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        chosen = self._numbers[at]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)

    def __iter__(self) -> Iterator[BlockCall]:
        return map(self._make, self._numbers)


class Owner:
    runs_callers_code = True  # so the caller's settings for torch stay as they are

    def __init__(self, context: WorkerContext, group: Group, spec: ModelSpec) -> None:
        self._context = context
        self._size = group.size
        self._model = context.load(spec, experts_of=None)
        self._ring = Ring(context, group)
        self._touched: dict[int, set[str]] = defaultdict(set)
        self._manifests: dict[int, Manifest] = defaultdict(Manifest)

    def attempt(self, call: Call["Owner", Result]) -> Result | Failure:
        try:
            return call.on(self)
        except Exception as error:
            return Failure(type(error), str(error), "".join(traceback.format_exception(error)))

    # Forwards

    def feed(self, tag: str, number: int, inputs: dict[str, Any]) -> None:
        activations = self._model.spec.traits.activations_of(inputs)
        if inputs.get("output_hidden_states"):
            activations = replace(activations, keep=Keep.ALL_OUTPUTS)
        self._ring.feed(tag, number, activations)

    def prefetch(self, index: int) -> None:
        self._model.prefetch(index)

    def run(self, tag: str, index: int, count: int) -> None:
        with self._model.onloaded(index, self._upcoming(index)):
            self._ring.run_block(tag, self._model, index, count)

    def output(self, tag: str) -> Any:
        activations = self._ring.take(tag, len(self._model.blocks), 0)
        with self._model.head() as finish:
            return tree_map_only(Tensor, Tensor.cpu, finish(activations))

    def forget(self, tag: str) -> None:
        self._ring.forget(tag)

    # Changes

    def edit(self, index: int, fn: Callable[..., Any], tag: str | None, count: int) -> Any:
        """Call `fn` on the plain, onloaded block; with a `tag`, also on its `count` batches."""
        model = self._model
        block = model.blocks[index]
        prefix = f"{model.names[index]}."
        with ExitStack() as stack:
            hooks = model.dispatch.hooks_under(block)
            stack.enter_context(without_hooks(model.dispatch, hooks, model.device))
            if (upcoming := self._upcoming(index)) is not None:
                model.prefetch(upcoming)
            before = stack.enter_context(Transaction(block, prefix))
            more = []
            if tag is not None:
                call_for = stack.enter_context(model.trunk())
                more.append(Batches(count, lambda n: call_for(self._ring.peek(tag, index, n))))
            result = fn(block, index, *more)
            if isinstance(result, nn.Module):
                if result not in set(block.modules()):
                    raise InputError("a returned module is not used; change the block in place")
                result = None  # as `block.half()` and its like return
            result = tree_map_only(Tensor, lambda t: t.detach().to("cpu", copy=True), result)
            state = block.state_dict(prefix=prefix)
            touched = self._touched[index] | before.differences(state)
            self._manifests[index] = manifest_of(model.layout, state, touched)
            self._touched[index] = touched
        return result

    def manifests(self) -> dict[int, Manifest]:
        return dict(self._manifests)

    def read(self, index: int, key: str) -> Tensor:
        manifest = self._manifests[index]
        model = self._model
        if key not in manifest.held:
            return model.checkpoint.read(key)
        values = {name: model.value(name) for name in manifest.names[key]}
        stored = as_stored(model.layout, {**values})[key]
        return stored.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def write(
        self,
        index: int,
        dtypes: dict[str, torch.dtype],
        given: dict[str, Tensor],
        layout: str | None,
    ) -> tuple[list[Shard], dict[str, QuantizationScheme]]:
        """Write the tensors named in `dtypes`. Those in `given` replace the block's own.

        Returns the shards, and the scheme of each module that was stored with one.
        """
        model = self._model
        left = dict(dtypes)
        writer = self._context.uploader.writer(f"model-{index + 1:05d}")
        schemes = {}

        def take(key: str) -> Tensor:
            return (given[key] if key in given else self.read(index, key)).to(left.pop(key))

        for name, module in model.blocks[index].named_modules(prefix=model.names[index]):
            if (scheme := scheme_to_store(name, module, layout)) is None:
                continue
            stem = stored_name(model.layout, f"{name}.weight").removesuffix(".weight")
            keys = [key for key in left if key.rpartition(".")[0] == stem]
            if f"{stem}.weight" not in keys:
                raise InputError(f"{name} is not stored as a matrix of its own, to be compressed")
            state = {key.rpartition(".")[2]: take(key) for key in keys}
            for suffix, tensor in compress(stem, state, scheme).items():
                writer.add(f"{stem}.{suffix}", tensor)
            schemes[name] = scheme
        for key in list(left):
            writer.add(key, take(key))
        return writer.finish(), schemes

    def _upcoming(self, index: int) -> int | None:
        following = index + self._size
        return following if following < len(self._model.blocks) else None
