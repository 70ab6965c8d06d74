"""What every step of compression offers a schedule."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from workers.compress.ranges import Needs
from workers.model.targets import BlockPlan
from workers.steps.block import BlockState
from workers.steps.committed import Committed
from workers.steps.observed import Observed


class Step(ABC):
    """One thing done to a block: what it must observe, and what it changes.

    The schedule runs the forwards, and gathers the statistics that `inputs` asks for. Then every
    worker of the block's group calls `apply`, which may use collectives.
    """

    sees_whole_forward = False  # else a forward may stop at the last input that is observed

    def __init__(self, block: BlockState) -> None:
        self.block = block

    @classmethod
    def is_planned(cls, plan: BlockPlan) -> bool:
        """For the steps that come before any solving: whether a block has this one."""
        return True

    @property
    def inputs(self) -> dict[str, Needs]:
        """The modules whose input must be observed, and which statistics of it."""
        return {}

    def watching(self, mask: Tensor | None) -> AbstractContextManager[None]:
        """Hooks of its own around one forward. `mask` is true at real tokens, if any is padding."""
        return nullcontext()

    @abstractmethod
    def apply(self, observed: Observed) -> None:
        """Decide, write the results, and record them in the block's `changes`."""

    @abstractmethod
    def restore(self, committed: Committed) -> None:
        """Record the same changes from a committed block's shards, with nothing observed."""
