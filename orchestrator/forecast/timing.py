"""What one block costs one worker: its operations over the hardware's rates."""

from dataclasses import dataclass

from orchestrator.forecast.hardware import Rates
from orchestrator.forecast.workload import BlockWorkload, Workload
from workers.steps.solving import MIN_ROWS


@dataclass(frozen=True)
class BlockCost:
    """In seconds, if one worker did all of it."""

    forward: float
    statistics: float
    serial: float  # what a solver needs however few rows it has
    stages: list[tuple[float, int]]  # the rest, and among how many it can be shared
    experts: float
    preparing: float  # decoding the source, and trying factors to smooth by
    statistics_bytes: int

    def solving(self, workers: int, experts: int) -> float:
        shared = sum(seconds / min(workers, most) for seconds, most in self.stages)
        experts_seconds = self.experts / min(workers, max(experts, 1))
        return self.serial + shared + experts_seconds + self.preparing / workers


def block_cost(workload: Workload, block: BlockWorkload, rates: Rates) -> BlockCost:
    tokens = workload.tokens
    drifts = workload.variants - 1
    attention = sum(rows * length * length for rows, length in workload.batches) * workload.hidden
    active = block.active_parameters(workload.top_k)
    parameters = block.dense + block.expert_parameters

    def sums(rows: int, columns: int) -> float:
        return columns * (columns + 2 * drifts * min(rows, columns))

    def serial(columns: int, together: int = 1) -> float:
        return columns**3 / 3 / rates.solver + columns / rates.columns / together if tokens else 0

    def by_rows(rows: int, columns: int) -> float:
        if not tokens:
            return rows * columns / rates.searched / 4
        return rows * columns * ((3 + 4 * drifts) * columns / rates.solver + 1 / rates.searched)

    matrices = [(spec, spec.shape(leaf)) for spec in block.experts for leaf in spec.leaves]
    gathered = sum(sums(*stage) for stage in block.stages)
    gathered += sum(sums(*shape) * workload.top_k for _, shape in matrices)
    weighed = sum(m * n * n for m, n in block.stages) / rates.solver  # a trial's error, by Hessians
    trial = parameters / rates.searched / 4 + 2 * weighed
    decoding = parameters / rates.searched / 4 if workload.decodes else 0
    return BlockCost(
        preparing=decoding + workload.smoothing_trials * trial,
        forward=(2 * active * tokens + 2 * attention) / rates.products,
        statistics=gathered * tokens / rates.products,
        serial=sum(serial(columns) for _, columns in block.stages),
        stages=[(by_rows(m, n), max(1, m // MIN_ROWS)) for m, n in block.stages],
        experts=sum(spec.count * (serial(n, 8) + by_rows(m, n)) for spec, (m, n) in matrices),
        statistics_bytes=sum(int(2 * sums(*stage)) for stage in block.stages),
    )
