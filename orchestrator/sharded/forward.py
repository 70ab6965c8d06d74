"""The driver's side of a forward and of `calibrate`: micro-batches that go round the owners."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from orchestrator.base.settings import Sampling, Schedule
from orchestrator.data.rows import select_rows
from orchestrator.data.samples import default_batch_tokens, micro_batches
from orchestrator.sharded.owners import Owners
from workers.errors import InputError
from workers.model.replay import without_cache
from workers.model.twin import probe_input, running
from workers.owner.role import Owner
from workers.runtime.call import Call

Inputs = dict[str, Any]
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "labels")
_IGNORED = -100  # a label that no loss counts
_UNSUPPORTED = ("use_cache", "past_key_values", "output_attentions", "output_router_logits")
_SMALLEST_SHARE = 8  # of the usual micro-batch; with fewer tokens a device would mostly wait
log = logging.getLogger("shardline")


class ShardedForward:
    """Runs a model's forward on its owners, cut by rows into micro-batches that overlap.

    A call is cut only if the twin shows that joining the parts' outputs gives the whole's.
    """

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._twin = owners.model_info.model
        self._shifts: dict[object, int | None] = {}  # for each kind of call so far

    def run(self, inputs: Inputs, batch_tokens: int | None) -> Any:
        if asked := [name for name in _UNSUPPORTED if inputs.get(name, False) is not False]:
            raise InputError(f"a sharded forward cannot give {' or '.join(asked)}")
        count = self._count_micro_batches(inputs, batch_tokens)
        shift = self._label_shift(inputs) if count > 1 else None
        if count > 1 and shift is None and batch_tokens is not None:
            raise InputError(
                f"batch_tokens cannot cut up this call of {type(self._twin).__name__}, "
                f"with {', '.join(inputs)}: its rows would not give the same when run apart"
            )
        parts = [inputs] if shift is None else _split(inputs, count)
        with self._owners.feeding(parts) as tag:
            outputs = self._owners.ask_all(Call(Owner.forward, tag, len(parts)))[self._owners.head]
        return outputs[0] if shift is None else _joined(shift, parts, outputs)

    def _count_micro_batches(self, inputs: Inputs, batch_tokens: int | None) -> int:
        text = inputs.get("input_ids", inputs.get("inputs_embeds"))
        if not isinstance(text, Tensor) or text.ndim < 2:
            return 1
        rows, length = text.shape[:2]
        if batch_tokens is not None:
            return -(-rows // max(1, batch_tokens // max(1, length)))
        pool = self._owners.pool
        usual = default_batch_tokens(pool.device)
        # The ring is full with one for each owner, and with two it fills and drains sooner.
        wanted = max(2 * pool.size, rows * length // usual)
        count = min(rows, wanted, rows * length * _SMALLEST_SHARE // usual)
        if count < 2 or pool.size == 1:
            return 1
        # The twin knows nothing of a user's hooks, which may well expect the whole batch.
        return 1 if any(self._owners.ask_all(Call(Owner.runs_users_code)).values()) else count

    def _label_shift(self, inputs: Inputs) -> int | None:
        """Return how many of a row's first labels the loss skips, or None if rows cannot be cut."""
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        flags = {name: each for name, each in inputs.items() if name not in tensors}
        if not all(isinstance(each, int) for each in flags.values()):
            return None
        shapes = {t.shape[:-1] if n == "inputs_embeds" else t.shape for n, t in tensors.items()}
        if tensors.keys() - _BY_TOKEN or len(shapes) != 1 or len(shapes.pop()) != 2:
            return None
        kind = (frozenset(tensors), frozenset(flags.items()))
        if kind not in self._shifts:
            self._shifts[kind] = _find_shift(self._twin, _probe(self._twin, tensors) | flags)
        return self._shifts[kind]


class CalibrationOptions(Sampling):
    schedule: Schedule = "sequential"
    pad: bool = False
    gradients: bool = False


def calibrate(
    owners: Owners, data: Any, fn: Callable[..., Any], options: CalibrationOptions
) -> list[Any]:
    """Take the rows through the blocks, and call `fn` on each block with its micro-batches."""
    info = owners.model_info
    name = type(info.model).__name__
    if options.assistant_only:
        raise InputError("assistant_only is for quantize and evaluate; fn sees whole rows")
    if options.pad and not info.traits.ignores_padding:
        raise InputError(f"padding may change what {name} gives for real tokens; leave out pad")
    if options.gradients and not info.model.can_generate():
        raise InputError(f"gradients start from a language-model head, and {name} has none")
    if options.gradients and (obstacle := info.backward_obstacle):
        raise InputError(
            f"gradients need a backward, and the blocks of {name} have none ({obstacle})"
        )
    samples = info.encode(select_rows(data, options), options.seq_len)
    for notice in samples.notices:
        log.warning(notice)
    tokens = options.batch_tokens or default_batch_tokens(owners.pool.device)
    batches = micro_batches(samples, tokens, options.pad, placed=options.gradients)
    is_pipeline = options.schedule == "pipeline"
    with owners.changing(fn), owners.feeding(batches) as tag:
        if options.gradients:
            owners.ask_all(Call(Owner.sweep, tag, len(batches), samples.tokens, options.seed))
        calls = [
            Call(Owner.calibrate, index, fn, tag, len(batches), is_pipeline, options.gradients)
            for index in range(len(owners.blocks))
        ]
        return owners.ask_in_turn(calls, at_once=owners.pool.size if is_pipeline else 1)


def _find_shift(twin: Any, probe: Inputs) -> int | None:
    """Return the one shift of labels with which the twin's rows, run apart, join to its output."""
    parts = _split(probe, 2)
    try:
        with running(twin), torch.random.fork_rng(devices=[]):
            whole, *outputs = (twin(**without_cache(twin) | each) for each in (probe, *parts))
        tried = (0, 1) if "labels" in probe else (0,)
        right = [each for each in tried if _close(_joined(each, parts, outputs), whole)]
    except Exception:  # whatever the model's own code raises; the real forward will say so
        return None
    return right[0] if len(right) == 1 else None


def _probe(twin: Any, given: dict[str, Tensor]) -> Inputs:
    """Return two rows for the twin with the same arguments, and very unlike numbers of labels."""
    probe = probe_input(twin)
    ids = probe["input_ids"]
    probe["token_type_ids"] = torch.zeros_like(ids)
    probe["labels"] = ids % 2
    probe["labels"][1, 2:] = _IGNORED
    if "inputs_embeds" in given:
        shape = (*ids.shape, given["inputs_embeds"].shape[-1])
        probe["inputs_embeds"] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return {name: probe[name] for name in given}


def _split(inputs: Inputs, count: int) -> list[Inputs]:
    cut = {n: each.tensor_split(count) for n, each in inputs.items() if isinstance(each, Tensor)}
    return [inputs | {name: parts[at] for name, parts in cut.items()} for at in range(count)]


def _joined(shift: int, parts: Sequence[Inputs], outputs: Sequence[Any]) -> Any:
    """Join the parts' outputs by rows. A scalar is a loss, so a mean over the labels that count."""
    counts = torch.tensor(
        [int((p["labels"][:, shift:] != _IGNORED).sum()) if "labels" in p else 1 for p in parts]
    )

    def join(*values: Any) -> Any:
        if not isinstance(values[0], Tensor):
            return values[0]
        if values[0].ndim:
            return torch.cat(values)
        losses = torch.stack(values).where(counts > 0, 0)
        return ((losses * counts).sum() / counts.sum()).to(values[0].dtype)

    return tree_map(join, *outputs)


def _close(joined: Any, whole: Any) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-4 if a.ndim else 0)
        for a, b in zip(tree_leaves(joined), tree_leaves(whole), strict=True)
        if isinstance(b, Tensor)
    )
