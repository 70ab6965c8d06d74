"""Whether a job fits its workers, the size of its micro-batch, and its room for activations."""

from dataclasses import replace

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.batches import micro_batches
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.discovery import of_pool
from orchestrator.forecast.memory import worker_memory
from orchestrator.forecast.requirements import Requirements
from orchestrator.forecast.workload import shapes_of
from orchestrator.run.preparation import PreparedJob
from orchestrator.run.snapshots import has_snapshots
from workers.errors import InputError, OutOfMemory, size
from workers.passes.sizing import SizingPass
from workers.protocol import Task

MOST_TOKENS = 16384  # more would be no faster, and a pipeline would take longer to fill
_FIRST_BLOCKS = 8
_LEAST_TUNING_BATCHES = 8  # as some are held out whole
# Beside a forward, the device holds the inputs of statistics and more micro-batches in transit.
_HEADROOM = 2
_WORTH_MOVING = 0.05  # of the device budget


def is_measured(device: str) -> bool:
    """On a CPU it is the caches, not the memory, that bound a useful micro-batch."""
    return device != "cpu"


class Sizing:
    """It lasts for a whole run, as each attempt that runs out of memory lowers the sizes."""

    def __init__(self, prepared: PreparedJob, pool: WorkerPool) -> None:
        self._prepared = prepared
        self._pool = pool
        self.batch_tokens = 0  # chosen once the device is known
        self._token_bytes = 0.0  # that a forward takes there
        self._on_device = 0.0  # bytes of activations that are expected to stay there
        self._most_on_device = float("inf")

    def fit(self, task: Task) -> Task:
        """The task with its room for activations. Refuses a job that cannot fit."""
        self._task = task
        if not self.batch_tokens:
            self._choose_batch_tokens()
        costs = self._costs(self.batch_tokens)
        # The two variants run one at a time.
        forward = int(_HEADROOM * self._token_bytes * costs.workload.batch_tokens)
        memory = worker_memory(costs, forward)
        room = min(memory.device_room, self._most_on_device)
        self._on_device = min(room, memory.activations.device)
        return replace(task, device_activations=int(room))

    def batches(self, tokens: int | None = None) -> list[Inputs]:
        prepared = self._prepared
        if prepared.samples is None or not prepared.plan.recipe.calibrator:
            return []
        tokens = tokens or self.batch_tokens
        # A run that began without padding keeps its micro-batches, and so its snapshots.
        placed = bool(prepared.plan.recipe.guided)
        unpadded = micro_batches(prepared.samples, tokens, False, placed)
        if not prepared.plan.pads or has_snapshots(prepared.destination, self._task, unpadded):
            return unpadded
        return micro_batches(prepared.samples, tokens, True, placed)

    def shrink(self, error: OutOfMemory) -> str:
        """Make the next attempt need less memory, and say how.

        Activations leave the device first, as that changes no result and loses no snapshot.
        """
        if self._on_device and self._on_device > _WORTH_MOVING * self._pool.budgets[0].device:
            self._most_on_device = self._on_device / 2
            return f"only {size(self._most_on_device)} of activations stay on the device"
        several = [rows * length for rows, length in shapes_of(self.batches()) if rows > 1]
        if not several:
            raise OutOfMemory(
                f"{error}\nThe micro-batch is down to one row. Use a smaller --device-memory, so "
                "that less is prefetched, a shorter --seq-len, or a larger device"
            ) from None
        self.batch_tokens = max(several) // 2
        return f"micro-batches are cut to {self.batch_tokens} tokens"

    def _choose_batch_tokens(self) -> None:
        earlier = self._prepared.journal.conditions
        chosen = self._prepared.job.batch_tokens or earlier.get("batch_tokens")
        tokens = chosen or self._prepared.plan.batch_tokens(self._pool.device)
        requirements = Requirements(self._costs(tokens))
        if problems := requirements.problems():
            raise InputError("; and ".join(problems))
        self._prepared.progress.notice(*requirements.cautions())
        self._token_bytes = self._measure()
        if self._token_bytes and not chosen:
            tokens = self._fitting_tokens()
        if not chosen and (samples := self._prepared.samples):
            tokens = self._prepared.schedule.batch_tokens(tokens, samples.tokens, self._pool.nodes)
        if self._prepared.plan.recipe.tune and (samples := self._prepared.samples):
            tokens = min(tokens, max(1, samples.tokens // _LEAST_TUNING_BATCHES))
        self.batch_tokens = tokens

    def _fitting_tokens(self) -> int:
        """A power of two, so that a little more or less free memory does not change it.

        Forwards and solves take turns, so a forward has the solver's memory for free. Beyond
        that, it may take one pass's share of the room for activations.
        """

        def spare(tokens: int) -> int:
            forward = int(_HEADROOM * self._token_bytes * tokens)
            return worker_memory(costs, forward).device_spare

        costs = self._costs(1)
        kept = spare(0) * (1 - 1 / self._passes(costs.workload.variants))
        tokens = MOST_TOKENS
        while tokens > 1 and spare(tokens) <= kept:
            tokens //= 2
        return tokens

    def _passes(self, variants: int) -> int:
        """How many forwards' worth of memory a micro-batch takes. A backward keeps its graph."""
        recipe = self._prepared.plan.recipe
        return 2 if recipe.guided or recipe.tune or recipe.target_bits else variants

    def _measure(self) -> float:
        """The device's bytes for each token of a forward; 0 where that does not matter."""
        if not is_measured(self._pool.device) or not (rows := self.batches(1)):
            return 0.0
        longest = max(rows, key=lambda row: row["input_ids"].numel())
        kinds = [(b.dense, len(b.experts)) for b in self._costs(1).workload.blocks[:_FIRST_BLOCKS]]
        role = self._pool.assign(SizingPass, rank=0)(self._task.model)
        return role.call(0, SizingPass.bytes_per_token, longest, 1 + max(map(kinds.index, kinds)))

    def _costs(self, tokens: int) -> CostModel:
        shapes = shapes_of(self.batches(tokens))
        schedule = self._prepared.schedule
        workload = schedule.workload(self._prepared.plan, self._task.model.dtype, shapes)
        return schedule.costs(workload, of_pool(self._pool))
