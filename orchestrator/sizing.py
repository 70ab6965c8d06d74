"""Whether a job fits its workers, and the size of its micro-batch."""

from collections.abc import Callable

from orchestrator.cluster.crew import Crew
from orchestrator.data.batches import default_batch_tokens
from orchestrator.data.samples import Inputs
from orchestrator.forecast.census import of_crew
from orchestrator.forecast.load import Load, load_of, shapes_of
from orchestrator.forecast.needs import Needs
from orchestrator.plan import Plan
from workers.errors import InputError
from workers.passes.results import Task
from workers.passes.sizing import SizingPass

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
        crew: Crew,
        plan: Plan,
        task: Task,
        schedule: str,
        batches: Callable[[int], list[Inputs]],
    ) -> None:
        """`batches` gives the job's micro-batches for a number of tokens."""
        self._crew, self._plan, self._task = crew, plan, task
        self._schedule, self._batches = schedule, batches

    def require_fit(self, tokens: int) -> list[str]:
        """Refuses what cannot fit, and returns the warnings about what barely does."""
        needs = self._needs(self._load(self._batches(tokens)))
        if problems := needs.problems():
            raise InputError("; and ".join(problems))
        return needs.cautions()

    def batch_tokens(self) -> int:
        """A power of two, so that a little more or less free memory does not change it."""
        crew = self._crew
        if not is_measured(crew.device) or not (rows := self._batches(1)):
            return default_batch_tokens(crew.device)
        load, longest = self._load(rows), max(rows, key=lambda row: row["input_ids"].numel())
        spare = min(each.device for each in crew.budgets) - self._needs(load).memory.device
        kinds = [(block.dense, len(block.experts)) for block in load.blocks[:_FIRST_BLOCKS]]
        crew.call(0, "assign", SizingPass, self._task.model)
        each = crew.call(0, "act", "bytes_per_token", longest, 1 + max(map(kinds.index, kinds)))
        tokens = int(spare / (_HEADROOM * load.streams * max(each, 1)))
        return min(1 << (max(tokens, 1).bit_length() - 1), MOST_TOKENS)

    def _load(self, batches: list[Inputs]) -> Load:
        task, shapes = self._task, shapes_of(batches)
        return load_of(self._plan, self._schedule, task.correction, task.model.dtype, shapes)

    def _needs(self, load: Load) -> Needs:
        return Needs(load, of_crew(self._crew), on_ray=self._crew.size > 1)
