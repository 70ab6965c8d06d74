"""Whether a job fits its workers, the size of its micro-batch, and its room for activations."""

from collections.abc import Callable

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.batches import default_batch_tokens
from orchestrator.data.samples import Inputs
from orchestrator.forecast.discovery import of_pool
from orchestrator.forecast.memory import Memory
from orchestrator.forecast.requirements import Requirements
from orchestrator.forecast.workload import Workload, shapes_of, workload_of
from orchestrator.planning.plan import Plan
from workers.errors import InputError
from workers.passes.sizing import SizingPass
from workers.protocol import Task

MOST_TOKENS = 16384  # more would be no faster, and a pipeline would take longer to fill
_FIRST_BLOCKS = 8
# Beside a forward, the device holds the inputs of statistics and more micro-batches in transit.
_HEADROOM = 2


def is_measured(device: str) -> bool:
    """On a CPU it is the caches, not the memory, that bound a useful micro-batch."""
    return device != "cpu"


class Sizing:
    def __init__(
        self,
        pool: WorkerPool,
        plan: Plan,
        task: Task,
        schedule: str,
        batches: Callable[[int], list[Inputs]],
    ) -> None:
        """`batches` gives the job's micro-batches for a number of tokens."""
        self._pool, self._plan, self._task = pool, plan, task
        self._schedule, self._batches = schedule, batches

    def require_fit(self, tokens: int) -> list[str]:
        """Refuses what cannot fit, and returns the warnings about what barely does."""
        requirements = self._requirements(self._workload(self._batches(tokens)))
        if problems := requirements.problems():
            raise InputError("; and ".join(problems))
        return requirements.cautions()

    def measure(self) -> float:
        """The device's bytes for each token of a forward; 0 where that does not matter."""
        pool = self._pool
        if not is_measured(pool.device) or not (rows := self._batches(1)):
            return 0.0
        longest = max(rows, key=lambda row: row["input_ids"].numel())
        kinds = [(b.dense, len(b.experts)) for b in self._workload(rows).blocks[:_FIRST_BLOCKS]]
        pool.call(0, "assign", SizingPass, self._task.model)
        return pool.call(0, "act", "bytes_per_token", longest, 1 + max(map(kinds.index, kinds)))

    def batch_tokens(self, token_bytes: float) -> int:
        """A power of two, so that a little more or less free memory does not change it."""
        if not token_bytes:
            return default_batch_tokens(self._pool.device)
        workload = self._workload(self._batches(1))
        spare = self._requirements(workload).memory.device_room
        tokens = int(spare / (_HEADROOM * workload.variants * token_bytes))
        return min(1 << (max(tokens, 1).bit_length() - 1), MOST_TOKENS)

    def memory(self, tokens: int, token_bytes: float) -> Memory:
        workload = self._workload(self._batches(tokens))
        forward = _HEADROOM * token_bytes * workload.batch_tokens  # the variants run one at a time
        return self._requirements(workload, int(forward)).memory

    def _workload(self, batches: list[Inputs]) -> Workload:
        task, shapes = self._task, shapes_of(batches)
        return workload_of(self._plan, self._schedule, task.correction, task.model.dtype, shapes)

    def _requirements(self, workload: Workload, forward: int = 0) -> Requirements:
        return Requirements(workload, of_pool(self._pool), self._pool.size > 1, forward)
