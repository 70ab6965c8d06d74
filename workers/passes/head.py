"""Rounding the language-model head, which lies outside the blocks and so sees no data."""

from workers.compress.solver import Solution, SolverSettings, solve_plainly
from workers.compress.whole import decide
from workers.model.targets import BlockPlan, Projection
from workers.passes.results import BlockResult, BlockWriter, Task, require_finite_weight
from workers.worker import Worker

_ROWS_AT_ONCE = 8192


class HeadPass:
    def __init__(self, worker: Worker, task: Task) -> None:
        self._worker, self._task, self._model = worker, task, worker.load(task.model)

    def round(self, head: Projection, settings: SolverSettings) -> BlockResult:
        """Its shard follows the last block's."""
        worker, grid = self._worker, settings.grid
        weight = self._model.layout.read(f"{head.name}.weight")
        require_finite_weight(weight, f"{head.stem}.weight")
        parts = []
        with worker.timeline.phase("solve"):
            for rows in weight.split(len(weight) if grid and grid.spans_rows else _ROWS_AT_ONCE):
                rows = rows.to(worker.device)
                given = decide(rows, [slice(None)], settings, head.dtype, None)
                parts.append(solve_plainly(rows, settings, head.dtype, given))
        place = BlockPlan(len(self._model.blocks), head.name, (head,), (), (), ())
        writer = BlockWriter(self._task, place, worker)
        writer.add(head.stem, Solution.stack_rows(parts), 0, settings=settings)
        return writer.finish()
