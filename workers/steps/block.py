"""A block while it is being compressed: what its steps share."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from torch import Tensor

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.model.local import LocalModel
from workers.model.replay import BlockCall
from workers.model.targets import BlockPlan
from workers.protocol import BlockResult, Task
from workers.steps.changes import Changes
from workers.steps.finite import require_finite_block
from workers.steps.guide import Guide
from workers.steps.matrices import Matrices
from workers.steps.pooling import pool_small_shards
from workers.steps.solved import Solved
from workers.steps.solving import GroupSolver
from workers.steps.writer import BlockWriter


@dataclass(eq=False, repr=False)
class BlockState:
    """The block's weights are on the device, and stay as they are: steps record `changes`.

    If its steps go `in_order`, each observes the block with the changes of those before it.
    Otherwise all observe the original, and only tuning runs the result.
    """

    context: WorkerContext
    group: Group
    task: Task
    model: LocalModel
    plan: BlockPlan
    in_order: bool
    before_cut: bool = False  # a later segment will not see this block's error

    def __post_init__(self) -> None:
        self.device = self.context.device
        self.phase = self.context.timeline.phase
        self.module = self.model.blocks[self.plan.index]
        self.banks = self.model.banks[self.plan.index]
        self.matrices = Matrices(self.model, self.plan, self.task.solver)
        self.smoother = self.matrices.smoother
        self.changes = Changes(self.model.module)
        self.guide = Guide(self.context, self.task, self.plan.index)
        # A new one for each block, so that who solves what does not depend on where a run began.
        self.solver = GroupSolver(self.group, self.task, self.guide)
        # One rank writes the results that every rank has.
        self.is_owner = self.plan.index % self.group.size == self.group.rank
        part = "" if self.is_owner else f"-worker{self.group.rank}"
        self.writer = BlockWriter(self.task, self.plan, self.context, part)
        self.tensors: dict[str, Tensor] = {}  # changed or new ones that no solver writes, by key
        self.untuned: list[Solved] = []  # they are written once they have been tuned
        # The block's arguments for one micro-batch. Rank 0 has one if there is any data.
        self.sample_call: Callable[[], BlockCall] | None = None
        with self.phase("load"):
            require_finite_block(self.model, self.plan.index)

    @property
    def runs_changed(self) -> bool:
        """Whether anything runs the block with its `changes`."""
        return self.in_order or self.task.tune_steps > 0

    def use(self, solved: Solved) -> None:
        """Make the block's later forwards use this rounded projection."""
        if self.runs_changed:
            weight = solved.solution.quantized.dense()
            self.changes.set_rounded(solved.name, weight, solved.rounding)

    def write(self, solved: Solved) -> None:
        if self.is_owner:
            self.writer.add(solved)

    def finish(self) -> Future[BlockResult]:
        """This worker's result, once its shards are on disk."""
        if self.is_owner:
            self.writer.copy_rest(self.model.checkpoint, self.tensors)
        if self.plan.experts and self.group.size > 1:
            with self.phase("write"):
                pool_small_shards(self.group, self.writer.shards, self.plan.index % self.group.size)
        return self.writer.finish()
