"""The driver's side of `ShardedModel.calibrate`."""

import logging
from collections.abc import Callable
from typing import Any, Literal

from orchestrator.base.settings import Sampling
from orchestrator.data.batches import default_batch_tokens, micro_batches
from orchestrator.data.rows import select_rows
from orchestrator.planning.model_info import ModelInfo
from orchestrator.sharded.owners import Owners
from workers.errors import InputError
from workers.owner.role import CalibrateJob, Owner
from workers.runtime.call import Call

log = logging.getLogger("shardline")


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
