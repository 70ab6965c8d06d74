"""Rounding the matrices that a checkpoint holds for identity experts, which nothing reads."""

from dataclasses import replace

import torch

from workers.compress.plain import round_without_data
from workers.model.expert_layout import ExpertLayout
from workers.steps.block import BlockState
from workers.steps.solved import Solved


def round_unread(block: BlockState, layout: ExpertLayout) -> None:
    """transformers stacks them with the other experts' as it loads, so they need the same form."""
    spec = layout.spec
    settings = block.matrices.settings(spec.name)
    pruning = settings.pruning and replace(settings.pruning, method="magnitude")
    settings = replace(settings, method="rtn", search="none", unbias=False, pruning=pruning)
    rounding = settings.inputs.observed(None, layout.dtype) if settings.inputs else None
    for expert in layout.unread:
        stack = torch.empty(1, *spec.shape(spec.up), dtype=layout.dtype)
        layout.read_into(spec.up, range(expert, expert + 1), stack)
        weight = stack[0].to(block.device)
        pieces = layout.pieces(spec.up, expert)
        solution = round_without_data(weight, settings, layout.dtype, [p.rows for p in pieces])
        block.writer.add(Solved(spec.up, pieces, settings, solution, rounding))
