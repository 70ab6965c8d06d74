"""Getting a block's arguments from the model's own forward, with no tracing.

The forward runs from the top each time. Earlier blocks and the modules before them are replaced
by what they returned, and the forward is stopped when it calls the block that is wanted.
"""

import enum
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import masking_utils

from workers.errors import RunError
from workers.runtime.tensors import TensorInfo

_SEARCH = "find_packed_sequence_indices"
_is_unpacked = ContextVar("is_unpacked", default=False)
# Among a micro-batch's inputs, so that they travel and are saved with them. No model is given them.
COUNTED = "counted_tokens"
PLACES = "token_places"
MARKS = frozenset({COUNTED, PLACES})


class Keep(enum.IntEnum):
    """Which earlier outputs a model's forward reads again. Most need only the last block's."""

    LAST_OUTPUT = 0
    ENTRY_OUTPUTS = 1  # also what the embedding and the towers gave
    ALL_OUTPUTS = 2  # also what every earlier block gave


class Omitted(TensorInfo):
    """Stands for a tensor that is not kept. It comes back as NaN, so any use of it shows."""


class Masks(NamedTuple):
    """A micro-batch's masks and token places. Each is `[batch, tokens]`, or None for all tokens."""

    real: Tensor | None  # not padding: these are run, as later tokens read them
    counted: Tensor | None  # those of them that statistics take
    places: Tensor | None = None  # each token's index among all rows', for gradients


@dataclass(frozen=True)
class Activations:
    """All that a micro-batch needs between blocks: one value to send, spill or save."""

    inputs: dict[str, Any]
    keep: Keep
    outputs: tuple[Any, ...] = ()  # of the blocks so far
    entry: dict[str, list[Any]] = field(default_factory=dict)  # by module, in order of call
    shared: dict[int | str, dict[Any, Any]] = field(default_factory=dict)  # by block argument

    @property
    def padding_mask(self) -> Tensor | None:
        """`[batch, tokens]`, true at real tokens; None if all are real."""
        mask = self.inputs.get("attention_mask")
        return None if mask is None or bool(mask.all()) else mask.bool()

    @property
    def masks(self) -> Masks:
        real = self.padding_mask
        return Masks(real, self.inputs.get(COUNTED, real), self.inputs.get(PLACES))


class BlockCall:
    """The arguments of one call of a block. It unpacks as `args, kwargs`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        # Blocks can pass state to later ones in mapping arguments; `_fresh` is how those began.
        self._mappings = {key: each for key, each in named if isinstance(each, MutableMapping)}
        self._fresh = {key: dict(mapping) for key, mapping in self._mappings.items()}

    def __getitem__(self, index: int) -> Any:
        return (self.args, self.kwargs)[index]

    def __len__(self) -> int:
        return 2

    def __iter__(self) -> Iterator[Any]:
        return iter((self.args, self.kwargs))

    def restore(self, shared: dict[int | str, dict[Any, Any]]) -> "BlockCall":
        for key, mapping in self._mappings.items():
            mapping.update(shared.get(key, {}))
        return self

    def shared(self) -> dict[int | str, dict[Any, Any]]:
        """Return what blocks have put in the mapping arguments."""
        return {
            key: {
                name: value
                for name, value in mapping.items()
                if value is not self._fresh[key].get(name) or isinstance(value, list | dict)
            }
            for key, mapping in self._mappings.items()
        }


class Stop(BaseException):
    """Ends a forward early. Models that catch `Exception` let it through."""


class Replay:
    """Steps through a model: `call` and `run_block` for each block in turn, then `finish`."""

    def __init__(self, model: nn.Module, blocks: list[str], device: torch.device) -> None:
        self._model = model
        self._device = device
        self.blocks = [model.get_submodule(name) for name in blocks]
        self._outside = outside_modules(model, blocks)
        self._fixed = without_cache(model)
        # Any mask keeps attention off the flash kernel. Set this only for rows that are padded on
        # the right, and a model whose `ModelTraits.needs_mask` is false.
        self.omits_mask = False

    def call(self, activations: Activations) -> BlockCall:
        """Return the next block's arguments. The first call also fills `activations.entry`."""
        index = len(activations.outputs)
        calls: list[BlockCall] = []

        def catch(*args: Any, **kwargs: Any) -> None:
            calls.append(BlockCall(args, kwargs))
            raise Stop

        try:
            self._forward(activations, {self.blocks[index]: catch}, {})
        except Stop:
            return calls[0].restore(activations.shared)
        raise RunError(f"the model's forward did not call block {index} on this input")

    def run_block(self, activations: Activations, call: BlockCall) -> Activations:
        """Run the next block with the arguments in `call`, and return the state after it."""
        output = self.blocks[len(activations.outputs)](*call.args, **call.kwargs)
        return self.advance(activations, call, output)

    def advance(self, activations: Activations, call: BlockCall, output: Any) -> Activations:
        """Return the state after the block gave `output` for `call`."""
        earlier = activations.outputs
        if earlier and activations.keep < Keep.ALL_OUTPUTS:
            earlier = (*earlier[:-1], _without_values(earlier[-1]))
        entry = activations.entry
        if activations.keep < Keep.ENTRY_OUTPUTS:
            entry = _without_values(entry)
        added = {key: activations.shared.get(key, {}) | new for key, new in call.shared().items()}
        shared = activations.shared | added
        return replace(activations, outputs=(*earlier, output), entry=entry, shared=shared)

    def finish(self, activations: Activations, **more: Any) -> Any:
        """Return the model's output, once every block has run."""
        return self._forward(activations, {}, more)

    def resume(
        self, activations: Activations, forwards: dict[nn.Module, Callable[..., Any]]
    ) -> Any:
        """Return the model's output, and really run the later blocks unless in `forwards`."""
        return self._forward(activations, dict(forwards), {}, runs_blocks=True)

    def reviver(self) -> Callable[[Any], Any]:
        """Return a function from a kept output to what the model is given in its place."""

        @cache
        def blank(like: Omitted) -> Tensor:
            fill = torch.nan if like.dtype.is_floating_point else 0
            return torch.full(like.shape, fill, dtype=like.dtype, device=self._device)

        def again(value: Any) -> Any:  # a copy, since the model may change it in place
            if isinstance(value, Omitted):
                return blank(value)
            return tree_map_only(Omitted, blank, cloned(value))

        return again

    def _forward(
        self,
        activations: Activations,
        forwards: dict[nn.Module, Callable[..., Any]],
        more: dict[str, Any],
        runs_blocks: bool = False,
    ) -> Any:
        again = self.reviver()

        def earlier_block(index: int, /, *args: Any, **kwargs: Any) -> Any:
            if index == len(activations.outputs) - 1:
                BlockCall(args, kwargs).restore(activations.shared)
            return again(activations.outputs[index])

        def recorded(left: list[Any], real: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
            return again(left.pop(0)) if left else real(*args, **kw)

        def recording(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = real(*args, **kwargs)
            activations.entry.setdefault(name, []).append(cloned(output))
            return output

        for index in range(len(activations.outputs)):
            forwards.setdefault(self.blocks[index], partial(earlier_block, index))
        for name, module in self._outside.items():
            if name in activations.entry:
                forwards[module] = partial(recorded, list(activations.entry[name]), module.forward)
            elif not activations.outputs:
                forwards[module] = partial(recording, name, module.forward)
        inputs = {name: each for name, each in activations.inputs.items() if name not in MARKS}
        if omits := self.omits_mask and set(inputs) == {"input_ids", "attention_mask"}:
            inputs = {"input_ids": inputs["input_ids"]}
        with (
            overridden(forwards),
            _without_users_hooks([] if runs_blocks else self.blocks),
            _unpacked_rows() if omits else nullcontext(),
        ):
            return self._model(**{**self._fixed, **inputs, **more})


@contextmanager
def overridden(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Replace these modules' forwards, and with them their offload hooks, for a while."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous in before.items():
            if previous is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = previous


@contextmanager
def swapped(values: dict[Any, Tensor]) -> Iterator[None]:
    """Give these parameters other values for a while."""
    before = {parameter: parameter.data for parameter in values}
    for parameter, value in values.items():
        parameter.data = value
    try:
        yield
    finally:
        for parameter, value in before.items():
            parameter.data = value


def first_tensor(value: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def cloned(value: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, value)


def without_cache(model: nn.Module) -> dict[str, bool]:
    """Return the arguments that turn off the key-value cache, and router logits from training."""
    parameters = inspect.signature(type(model).forward).parameters.values()
    takes = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
    off = {"use_cache": False} if takes else {}
    config: Any = getattr(model, "config", None)
    if takes and config and getattr(config.get_text_config(), "output_router_logits", False):
        off["output_router_logits"] = False
    return off


def outside_modules(model: nn.Module, blocks: list[str], prefix: str = "") -> dict[str, nn.Module]:
    """Return the largest modules with weights that are neither blocks nor around them."""
    found: dict[str, nn.Module] = {}
    for leaf, child in model.named_children():
        name = prefix + leaf
        if name in blocks or next(child.parameters(), None) is None:
            continue
        around = any(block.startswith(f"{name}.") for block in blocks)
        if around or isinstance(child, nn.ModuleList | nn.ModuleDict):
            found |= outside_modules(child, blocks, f"{name}.")
        else:
            found[name] = child
    return found


def is_by_token(x: Tensor, batch: int, length: int) -> bool:
    """Return whether `x` is laid out as `[batch, length, ...]` or `[batch * length, width]`.

    Dimensions of size 1 change no row's place, so they may be anywhere: latent attention gives
    `[batch, 1, length, width]`.
    """
    leading = _without_units(x.shape[:-1])
    tokens = _without_units((batch, length))
    return leading[: len(tokens)] == tokens or leading == [batch * length]


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return the rows of `x`, as `[rows, width]`, at the tokens where the mask is true."""
    if mask is not None:
        if not is_by_token(x, *mask.shape):
            raise ValueError(f"{tuple(x.shape)} is not laid out by the tokens {tuple(mask.shape)}")
        x = x.reshape(mask.numel(), -1, x.shape[-1])[mask.reshape(-1)]
    return x.reshape(-1, x.shape[-1])


def for_rows(values: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """Spread a value for each token to a column with one for each of `real_tokens(x, mask)`."""
    repeats = x.shape[:-1].numel() // values.numel()
    return real_tokens(values[..., None, None].expand(-1, -1, repeats, 1), mask)


def _without_units(sizes: Iterable[int]) -> list[int]:
    return [size for size in sizes if size != 1]


def _without_values(value: Any) -> Any:
    return tree_map_only(Tensor, lambda x: Omitted(tuple(x.shape), x.dtype), value)


@contextmanager
def _without_users_hooks(blocks: list[nn.Module]) -> Iterator[None]:
    """Suspend users' hooks on the blocks, which would act twice: no block runs in a replay.

    transformers' own hooks stay, as they collect the hidden states.
    """
    tables: list[dict[int, Any]] = []
    for block in blocks:
        tables += filter(None, (block._forward_pre_hooks, block._forward_hooks))
    before = [dict(table) for table in tables]
    for table in tables:
        for key, hook in list(table.items()):
            if not getattr(hook, "__module__", "").startswith("transformers."):
                del table[key]
    try:
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            added = {key: hook for key, hook in table.items() if key not in hooks}
            table.clear()
            table.update(hooks | added)


@contextmanager
def _unpacked_rows() -> Iterator[None]:
    """Tell transformers that each row is one sequence, on this thread.

    Given no attention mask, it searches the positions for sequences that are packed into one row.
    On a GPU the host then waits for all queued work, in every replay.
    """
    _wrap_search()
    token = _is_unpacked.set(True)
    try:
        yield
    finally:
        _is_unpacked.reset(token)


@cache
def _wrap_search() -> None:
    """Patch transformers' search for good. It differs only for calls inside `_unpacked_rows`."""
    if (search := getattr(masking_utils, _SEARCH, None)) is None:
        return  # a release that searches elsewhere gives the same results

    @wraps(search)
    def unless_unpacked(*args: Any, **kwargs: Any) -> Any:
        return None if _is_unpacked.get() else search(*args, **kwargs)

    setattr(masking_utils, _SEARCH, unless_unpacked)
