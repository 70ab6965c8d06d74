"""The driver's side of a forward and of `calibrate`: micro-batches that go round the owners."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from orchestrator.base.settings import Sampling
from orchestrator.data.rows import select_rows
from orchestrator.data.samples import default_batch_tokens, micro_batches
from orchestrator.sharded.owners import Owners
from orchestrator.source.model_info import ModelInfo
from workers.errors import InputError
from workers.model.replay import without_cache
from workers.model.twin import probe_input, running
from workers.owner.role import CalibrateJob, Owner
from workers.runtime.call import Call

Inputs = dict[str, Any]
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "labels")
_IGNORED = -100  # a label that no loss counts
_UNSUPPORTED = ("use_cache", "past_key_values", "output_attentions", "output_router_logits")
_SMALLEST_SHARE = 8  # of the usual micro-batch; with fewer tokens a device would mostly wait
log = logging.getLogger("shardline")


class Splitter:
    """The twin shows, for each kind of call, whether rows are independent and come first."""

    def __init__(self, twin: Any) -> None:
        self._twin = twin
        self._shifts: dict[object, int | None] = {}

    def joiner(self, inputs: Inputs) -> Callable[[Sequence[Inputs], Sequence[Any]], Any] | None:
        """What joins the outputs for parts of these inputs; None if they must run whole."""
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        flags = {name: each for name, each in inputs.items() if name not in tensors}
        if not all(isinstance(each, int) for each in flags.values()):
            return None
        shapes = {t.shape[:-1] if n == "inputs_embeds" else t.shape for n, t in tensors.items()}
        if tensors.keys() - _BY_TOKEN or len(shapes) != 1 or len(shapes.pop()) != 2:
            return None
        kind = (frozenset(tensors), frozenset(flags.items()))
        if kind not in self._shifts:
            self._shifts[kind] = self._shift(_probe(self._twin, tensors) | flags)
        shift = self._shifts[kind]
        return None if shift is None else partial(_joined, shift)

    def _shift(self, probe: Inputs) -> int | None:
        """How many of a row's first labels the loss leaves out, if rows can be joined at all."""
        parts = split(probe, 2)
        try:
            with running(self._twin), torch.random.fork_rng(devices=[]):
                fixed = without_cache(self._twin)
                whole, *outputs = (self._twin(**fixed | each) for each in (probe, *parts))
            tried = (0, 1) if "labels" in probe else (0,)
            right = [each for each in tried if _close(_joined(each, parts, outputs), whole)]
        except Exception:  # whatever the model's own code raises; the real forward will say so
            return None
        return right[0] if len(right) == 1 else None


def shape_of(inputs: Inputs) -> tuple[int, int]:
    """Rows and tokens in a row; none if the inputs are not a batch of text."""
    main = inputs.get("input_ids", inputs.get("inputs_embeds"))
    return (main.shape[0], main.shape[1]) if isinstance(main, Tensor) and main.ndim > 1 else (0, 0)


def split(inputs: Inputs, count: int) -> list[Inputs]:
    cut = {n: each.tensor_split(count) for n, each in inputs.items() if isinstance(each, Tensor)}
    return [inputs | {name: parts[at] for name, parts in cut.items()} for at in range(count)]


def _joined(shift: int, parts: Sequence[Inputs], outputs: Sequence[Any]) -> Any:
    """A scalar is a loss, and so a mean over the labels that count."""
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


def _probe(twin: Any, given: dict[str, Tensor]) -> Inputs:
    """Two rows with the same arguments. They have very unlike numbers of labels."""
    probe = probe_input(twin)
    ids = probe["input_ids"]
    probe["token_type_ids"] = torch.zeros_like(ids)
    probe["labels"] = ids % 2
    probe["labels"][1, 2:] = _IGNORED
    if "inputs_embeds" in given:
        shape = (*ids.shape, given["inputs_embeds"].shape[-1])
        probe["inputs_embeds"] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return {name: probe[name] for name in given}


def _close(joined: Any, whole: Any) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-4 if a.ndim else 0)
        for a, b in zip(tree_leaves(joined), tree_leaves(whole), strict=True)
        if isinstance(b, Tensor)
    )


def forward(owners: Owners, splitter: Splitter, inputs: Inputs, batch_tokens: int | None) -> Any:
    if asked := [name for name in _UNSUPPORTED if inputs.get(name, False) is not False]:
        raise InputError(f"a sharded forward cannot give {' or '.join(asked)}")
    count = _micro_batches(owners, inputs, batch_tokens)
    join = splitter.joiner(inputs) if count > 1 else None
    if count > 1 and join is None and batch_tokens is not None:
        raise InputError(
            f"batch_tokens cannot cut up this call of {type(owners.model_info.model).__name__}, "
            f"with {', '.join(inputs)}: its rows would not give the same when run apart"
        )
    parts = [inputs] if join is None else split(inputs, count)
    with owners.feeding(parts) as tag:
        outputs = owners.ask_all(Call(Owner.forward, tag, len(parts)))[owners.head]
    return outputs[0] if join is None else join(parts, outputs)


def _micro_batches(owners: Owners, inputs: Inputs, batch_tokens: int | None) -> int:
    rows, length = shape_of(inputs)
    if batch_tokens is not None:
        return -(-rows // max(1, batch_tokens // max(1, length)))
    usual = default_batch_tokens(owners.pool.device)
    # The ring is full with one for each owner, and with two it fills and drains sooner.
    wanted = max(2 * owners.pool.size, rows * length // usual)
    count = min(rows, wanted, rows * length * _SMALLEST_SHARE // usual)
    if count < 2 or owners.pool.size == 1:
        return 1
    # The twin knows nothing of a user's hooks, which may well expect the whole batch.
    return 1 if any(owners.ask_all(Call(Owner.runs_users_code)).values()) else count


class CalibrationOptions(Sampling):
    schedule: Literal["sequential", "pipeline"] = "sequential"
    pad: bool = False
    gradients: bool = False


def calibrate(
    owners: Owners, data: Any, fn: Callable[..., Any], options: CalibrationOptions
) -> list[Any]:
    _refuse(owners.model_info, options)
    samples = owners.model_info.encode(select_rows(data, options), options.seq_len)
    for notice in samples.notices:
        log.warning(notice)
    tokens = options.batch_tokens or default_batch_tokens(owners.pool.device)
    batches = micro_batches(samples, tokens, options.pad, placed=options.gradients)
    with owners.changing(fn), owners.feeding(batches) as tag:
        if options.gradients:
            owners.ask_all(Call(Owner.sweep, tag, len(batches), samples.tokens, options.seed))
        job = CalibrateJob(
            tag=tag,
            batches=len(batches),
            is_pipeline=options.schedule == "pipeline",
            has_gradients=options.gradients,
        )
        calls = [Call(Owner.calibrate, index, fn, job) for index in range(len(owners.blocks))]
        return owners.ask_in_turn(calls, at_once=owners.pool.size if job.is_pipeline else 1)


def _refuse(model_info: ModelInfo, options: CalibrationOptions) -> None:
    name = type(model_info.model).__name__
    if options.assistant_only:
        raise InputError("assistant_only is for quantize and evaluate; fn sees whole rows")
    if options.pad and not model_info.traits.ignores_padding:
        raise InputError(f"padding may change what {name} gives for real tokens; leave out pad")
    if options.gradients and not model_info.model.can_generate():
        raise InputError(f"gradients start from a language-model head, and {name} has none")
    if options.gradients and (obstacle := model_info.backward_obstacle):
        raise InputError(
            f"gradients need a backward, and the blocks of {name} have none ({obstacle})"
        )
