"""How many kernels a GPU worker launches for a block, which bounds its speed if they are small.

The loops are counted as the workers run them. The constants are read off the rehearsal's profile,
and a test compares the totals with its counts.
"""

import torch

from orchestrator.forecast.workload import BlockWorkload, Workload
from workers.compress import cholesky
from workers.compress.guided import ROW_BLOCKS
from workers.compress.hessian import strips
from workers.compress.kernels import fused
from workers.compress.products import TOKENS_AT_ONCE
from workers.compress.solver import WEIGHTS_AT_ONCE
from workers.runtime.budget import Budget
from workers.steps.solving import is_factored_by_panels

_PER_STAGE = 16  # of a forward, from one stage's input to the next one's
_PER_INPUT = 36  # to round a micro-batch's or a chunk's input to a stage
_PER_CHUNK = 24  # of an expert's tokens, in one variant: gathering, running and adding them
_PER_EXPERT = 70  # to describe, pack and write its matrices
_PER_MATRIX = 150  # around its solve: checks, packing, transfers and writing
_PER_STRIP = 20  # of a Hessian, to unpack it, reorder it and correct the weights by it
_PER_PANEL = 2  # of columns: one product and one kernel.
_PER_ROUNDING = 150  # of some rows: the scale search, the loss and the gains
_PER_TILE = 26  # of guided rounding, to move a block of its rows by the earlier ones' errors
_PER_CORNER = 8  # of a panel of the factorization, on its owner


def block_launches(
    workload: Workload, block: BlockWorkload, budget: Budget, workers: int, by_stages: bool
) -> int:
    """For one of `workers` who share the block. `by_stages`, each stage runs it from the start."""
    batches = _parts(len(workload.batches), workers)
    stages = len(block.stages) + len(block.experts)
    passed = stages * (stages + 1) // 2 if by_stages else stages
    products = _parts(workload.batch_tokens, TOKENS_AT_ONCE) * sum(
        _strips(columns) for _, columns in block.stages
    )
    observing = batches * workload.variants * (_PER_STAGE * passed + products)
    rounding_inputs = _PER_INPUT * block.rounds_inputs
    observing += batches * len(block.stages) * rounding_inputs
    roundings = ROW_BLOCKS if block.tiles else 1
    solving = sum(_solving(workload, block, *each, workers, roundings) for each in block.stages)
    solving += _parts(len(block.tiles), workers) * ROW_BLOCKS * _PER_TILE
    for spec in block.experts:
        owned = _parts(spec.count, workers)
        shapes = [spec.shape(leaf) for leaf in spec.leaves]
        chunks = _parts(workload.tokens * workload.top_k // spec.count, TOKENS_AT_ONCE)
        each = _PER_CHUNK + sum(_strips(columns) for _, columns in shapes)
        solving += owned * (_PER_EXPERT + chunks * (workload.variants * each + rounding_inputs))
        solves = _parts(owned, spec.batch_size(budget, torch.device("cuda")))
        solving += solves * sum(_solving(workload, block, *shape, 1, 1) for shape in shapes)
    return observing + solving


def _solving(
    workload: Workload, block: BlockWorkload, rows: int, columns: int, workers: int, roundings: int
) -> int:
    """A matrix, or a batch of them. Guided rounding takes its rows in several `roundings`."""
    if not workload.batches or not workload.factors_hessians:
        return _PER_MATRIX
    sharing = workers if is_factored_by_panels(rows, columns, workers) else 1
    corners = _parts(columns, cholesky.PANEL)
    factoring = 2 * corners + corners * (_PER_CORNER + corners // 2) // sharing
    roundings = max(roundings, _parts(rows // workers * columns, WEIGHTS_AT_ONCE))
    rounding = block.column_passes * (_parts(columns, fused.PANEL) * _PER_PANEL + _PER_ROUNDING)
    return _PER_MATRIX + _PER_STRIP * _strips(columns) + factoring + roundings * rounding


def _strips(columns: int) -> int:
    return len(list(strips(columns, torch.device("cuda"))))


def _parts(count: int, size: int) -> int:
    return -(-count // size)
