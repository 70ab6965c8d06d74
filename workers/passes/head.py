"""Rounding the language-model head, which lies outside the blocks and so sees no data."""

from workers.comm.group import Group
from workers.compress.plain import round_without_data
from workers.compress.problem import Solution, SolverSettings
from workers.context import WorkerContext
from workers.model.targets import BlockPlan, Projection
from workers.protocol import BlockResult, Task
from workers.steps.finite import require_finite_weight
from workers.steps.writer import BlockWriter

_ROWS_AT_ONCE = 8192


class HeadPass:
    def __init__(self, context: WorkerContext, _: Group, task: Task) -> None:
        self._context = context
        self._task = task
        self._model = context.load(task.model)

    def round(self, head: Projection, settings: SolverSettings) -> BlockResult:
        """Its shard follows the last block's."""
        context = self._context
        grid = settings.grid
        weight = self._model.layout.read(f"{head.name}.weight")
        require_finite_weight(weight, f"{head.stem}.weight")
        parts = []
        with context.timeline.phase("solve"):
            for rows in weight.split(len(weight) if grid and grid.spans_rows else _ROWS_AT_ONCE):
                parts += round_without_data(rows.to(context.device), settings, head.dtype)
        place = BlockPlan(len(self._model.blocks), head.name, (head,), (), (), ())
        writer = BlockWriter(self._task, place, context)
        writer.add(head.stem, Solution.stack_rows(parts), 0, settings=settings)
        return writer.finish().result()
