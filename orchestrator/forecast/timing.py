"""What one block costs one worker: its operations and kernel launches, over the hardware's rates.

The loops are counted as the workers run them. The constants are read off the rehearsal's profile,
and a test compares the totals with its counts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from orchestrator.base.gpus import Rates
from orchestrator.forecast.workload import BlockWorkload, Workload
from workers.compress.hessian import PANEL, strips
from workers.compress.kernels import fused
from workers.compress.products import TOKENS_AT_ONCE
from workers.compress.solver import ROW_BLOCKS, WEIGHTS_AT_ONCE
from workers.runtime.device import Budget
from workers.steps.experts.solver import step_tokens
from workers.steps.solving import MIN_ROWS, is_factored_by_panels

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
_STEP_SHARE = 4  # a scale search costs so many of tuning's updates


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
    corners = _parts(columns, PANEL)
    factoring = 2 * corners + corners * (_PER_CORNER + corners // 2) // sharing
    roundings = max(roundings, _parts(rows // workers * columns, WEIGHTS_AT_ONCE))
    rounding = block.column_passes * (_parts(columns, fused.PANEL) * _PER_PANEL + _PER_ROUNDING)
    return _PER_MATRIX + _PER_STRIP * _strips(columns) + factoring + roundings * rounding


def _strips(columns: int) -> int:
    return len(list(strips(columns, torch.device("cuda"))))


def _parts(count: int, size: int) -> int:
    return -(-count // size)


class StageCost(NamedTuple):
    rows: int
    columns: int
    factoring: float
    by_rows: float


@dataclass(frozen=True)
class BlockCost:
    """In seconds, if one worker did all of it."""

    forward: float
    statistics: float
    serial: float  # what a solver needs however few rows it has
    stages: list[StageCost]
    experts: float
    preparing: float  # decoding the source, and trying factors to smooth by
    tuning: float  # of the projections; more workers only add rows to each step
    statistics_bytes: int

    def solving(self, workers: int, experts: int, on_one_node: bool = True) -> float:
        seconds = self.serial + self.preparing / workers
        for stage in self.stages:
            seconds += stage.by_rows / min(workers, max(1, stage.rows // MIN_ROWS))
            shared = on_one_node and is_factored_by_panels(stage.rows, stage.columns, workers)
            seconds += stage.factoring / (min(workers, stage.columns // PANEL) if shared else 1)
        return seconds + self.experts / min(workers, max(experts, 1))

    def factor_bytes(self, workers: int) -> int:
        """The triangles that each worker of a node gets, where they share the factorization."""
        shared = (s for s in self.stages if is_factored_by_panels(s.rows, s.columns, workers))
        return sum(2 * each.columns * (each.columns + PANEL) for each in shared if each.factoring)


def block_cost(workload: Workload, block: BlockWorkload, rates: Rates) -> BlockCost:
    tokens = workload.tokens
    drifts = workload.variants - 1
    attention = sum(rows * length * length for rows, length in workload.batches) * workload.hidden
    active = block.active_parameters(workload.top_k)
    parameters = block.dense + block.expert_parameters

    def sums(rows: int, columns: int) -> float:
        return columns * (columns + 2 * drifts * min(rows, columns))

    def factoring(columns: int) -> float:
        return columns**3 / 3 / rates.solver if tokens else 0

    def serial(columns: int, together: int = 1) -> float:
        return block.column_passes * columns / rates.columns / together if tokens else 0

    def by_rows(rows: int, columns: int) -> float:
        if not tokens:
            return rows * columns / rates.searched / 4
        products = 1 + 2 * block.column_passes + 4 * drifts
        return rows * columns * (products * columns / rates.solver + 1 / rates.searched)

    matrices = [(spec, spec.shape(leaf)) for spec in block.experts for leaf in spec.leaves]
    gathered = sum(sums(*stage) for stage in block.stages)
    gathered += sum(sums(*shape) * workload.top_k for _, shape in matrices)
    weighed = sum(m * n * n for m, n in block.stages) / rates.solver  # a trial's error, by Hessians
    trial = parameters / rates.searched / 4 + 2 * weighed
    decoding = parameters / rates.searched / 4 if workload.decodes else 0

    def tuning(weights: int, step_tokens: float) -> float:
        """A step is a forward, twice as much backward, and a few passes over the weights."""
        step = 6 * weights * step_tokens / rates.products + weights / rates.searched / _STEP_SHARE
        return workload.tune_steps * step

    tuned_experts = sum(
        spec.count
        * tuning(spec.expert_parameters, step_tokens(tokens * workload.top_k // spec.count))
        for spec in block.experts
    )
    return BlockCost(
        tuning=tuning(block.dense, workload.batch_tokens),
        preparing=decoding + workload.smoothing_trials * trial,
        forward=(2 * active * tokens + 2 * attention) / rates.products,
        statistics=gathered * tokens / rates.products,
        serial=sum(serial(columns) for _, columns in block.stages)
        * (ROW_BLOCKS if block.tiles else 1),
        stages=[StageCost(m, n, factoring(n), by_rows(m, n)) for m, n in block.stages],
        experts=tuned_experts
        + sum(
            spec.count * (factoring(n) + serial(n, 8) + by_rows(m, n)) for spec, (m, n) in matrices
        ),
        statistics_bytes=sum(int(2 * sums(*stage)) for stage in block.stages),
    )
