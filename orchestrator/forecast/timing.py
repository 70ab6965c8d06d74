"""The cost model: operations over rates and bytes over links, in the order of each schedule."""

from dataclasses import dataclass
from functools import cache

from orchestrator.forecast.activations import copies_of_a_token, expert_columns
from orchestrator.forecast.hardware import DISK_BYTES_PER_S, Hardware, Rates, rates_of
from orchestrator.forecast.workload import BlockWorkload, Workload, one_expert
from workers.steps.solving import MIN_ROWS

START_S = {"alone": 6.0, "ray": 12.0}
_NEAR_BEST = 1.1
_MOST_WORKERS = 1024


@dataclass(frozen=True)
class _Cost:
    """Seconds of one worker doing all of a block."""

    forward: float
    statistics: float
    serial: float  # what a solver needs however few rows it has
    stages: list[tuple[float, int]]  # the rest, and among how many it can be shared
    experts: float
    statistics_bytes: int

    def solving(self, workers: int, experts: int) -> float:
        shared = sum(seconds / min(workers, most) for seconds, most in self.stages)
        return self.serial + shared + self.experts / min(workers, max(experts, 1))


class Timing:
    def __init__(self, workload: Workload, hardware: Hardware) -> None:
        self._workload, self._hardware = workload, hardware
        self._rates = rates_of(hardware.device, hardware.threads)
        self._cost = cache(lambda block: _cost_of(workload, block, self._rates))

    def seconds(self, workers: int) -> float:
        workload = self._workload
        across = workers > self._hardware.per_node
        link = min(self._rates.local_bytes, self._hardware.link if across else float("inf"))
        blocks = (self._pipeline if workload.schedule == "pipeline" else self._sequential)(
            workers, link
        )
        written = sum(block.output_bytes for block in workload.blocks) + workload.rest_bytes
        export = (workload.rest_bytes + written) / DISK_BYTES_PER_S  # copying, and reading all back
        return START_S["alone" if workers == 1 else "ray"] + blocks + export

    def useful_workers(self) -> int:
        """The fewest that come within a tenth of the best time that any number would."""
        counts = sorted({round(1.2**step) for step in range(39)} | {2**n for n in range(11)})
        times = {count: self.seconds(count) for count in counts if count <= _MOST_WORKERS}
        return min(count for count in times if times[count] <= _NEAR_BEST * min(times.values()))

    def network_bytes(self, workers: int) -> int:
        """Between workers. Reading the source and returning shards may add their sizes."""
        workload, blocks = self._workload, self._workload.blocks
        if workers == 1:
            return 0
        if workload.schedule == "pipeline":
            return (len(blocks) - 1) * workload.tokens * workload.hidden * workload.itemsize
        spread = sum(block.dense * (workload.itemsize + 1) for block in blocks) * (workers - 1)
        sums = sum(self._cost(block).statistics_bytes for block in blocks) * workers
        return int(spread + sums + sum(self._routed_bytes(block, workers) for block in blocks))

    def _pipeline(self, workers: int, link: float) -> float:
        workload, count = self._workload, max(len(self._workload.batches), 1)
        sending = workload.tokens * workload.hidden * workload.itemsize / link * (workers > 1)
        free, first, last = [0.0] * workers, 0.0, 0.0
        for index, block in enumerate(workload.blocks):
            cost, rank = self._cost(block), index % workers
            observing = cost.forward + cost.statistics + sending
            loaded = block.source_bytes / DISK_BYTES_PER_S * (index // workers + 1)
            start = max(free[rank], first, loaded)
            first, last = (
                start + observing / count,
                max(start + observing, last + observing / count),
            )
            free[rank] = last + cost.solving(1, 1) + block.output_bytes / DISK_BYTES_PER_S
        return max(free)

    def _sequential(self, workers: int, link: float) -> float:
        workload, total = self._workload, 0.0
        share = -(-len(workload.batches) // workers) / len(workload.batches)
        for block in workload.blocks:
            cost, experts = self._cost(block), sum(spec.count for spec in block.experts)
            sent = 2 * cost.statistics_bytes + self._routed_bytes(block, workers) / workers
            busy = (2 * cost.forward + cost.statistics) * share + cost.solving(workers, experts)
            busy += (sent + block.dense * workload.itemsize) / link * (workers > 1)
            dense = block.dense * workload.source_itemsize
            loading = (dense + (block.source_bytes - dense) / workers) / DISK_BYTES_PER_S
            total += max(busy, loading)  # the next block comes meanwhile
        return total

    def _routed_bytes(self, block: BlockWorkload, workers: int) -> float:
        workload = self._workload
        copies = (
            expert_columns(workload)
            * copies_of_a_token(workload, workers)
            * (workers - 1)
            / workers
        )
        return len(block.experts) * workload.tokens * workload.hidden * workload.itemsize * copies


def _cost_of(workload: Workload, block: BlockWorkload, rates: Rates) -> _Cost:
    tokens, drifts = workload.tokens, workload.variants - 1
    attention = sum(rows * length * length for rows, length in workload.batches) * workload.hidden
    active = block.dense + sum(one_expert(spec) * workload.top_k for spec in block.experts)

    def sums(rows: int, columns: int) -> float:
        return columns * (columns + 2 * drifts * min(rows, columns))

    def serial(columns: int, together: int = 1) -> float:
        return (columns**3 / 3 / rates.solver + columns / rates.columns / together) * bool(tokens)

    def by_rows(rows: int, columns: int) -> float:
        if not tokens:
            return rows * columns / rates.searched / 4
        return rows * columns * ((3 + 4 * drifts) * columns / rates.solver + 1 / rates.searched)

    matrices = [(spec, spec.shape(leaf)) for spec in block.experts for leaf in spec.leaves]
    gathered = sum(sums(*stage) for stage in block.stages)
    gathered += sum(sums(*shape) * workload.top_k for _, shape in matrices)
    return _Cost(
        forward=(2 * active * tokens + 2 * attention) / rates.products,
        statistics=gathered * tokens / rates.products,
        serial=sum(serial(columns) for _, columns in block.stages),
        stages=[(by_rows(m, n), max(1, m // MIN_ROWS)) for m, n in block.stages],
        experts=sum(spec.count * (serial(n, 8) + by_rows(m, n)) for spec, (m, n) in matrices),
        statistics_bytes=sum(int(2 * sums(*stage)) for stage in block.stages),
    )
