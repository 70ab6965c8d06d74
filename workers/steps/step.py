"""What every step of compression offers a schedule, and what its plan offers the driver."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from workers.compress.ranges import Needs
from workers.model.tokens import Masks
from workers.runtime.tensor_info import TensorInfo
from workers.steps.block import BlockState
from workers.steps.committed import CommittedBlock
from workers.steps.observed import Observed


class Step(ABC):
    """One thing done to a block: what it must observe, and what it changes.

    The schedule runs the forwards, and gathers the statistics that `inputs` asks for. Then every
    worker of the block's group calls `apply`, which may use collectives.
    """

    sees_whole_forward = False  # else a forward may stop at the last input that is observed

    def __init__(self, block: BlockState) -> None:
        self.block = block

    @property
    def inputs(self) -> dict[str, Needs]:
        """The modules whose input must be observed, and which statistics of it."""
        return {}

    def watching(self, masks: Masks) -> AbstractContextManager[None]:
        """Hooks of its own around one forward."""
        return nullcontext()

    @abstractmethod
    def apply(self, observed: Observed) -> None:
        """Decide, write the results, and record them in the block's `changes`."""

    @abstractmethod
    def restore(self, committed: CommittedBlock) -> None:
        """Record the same changes from a committed block's shards, with nothing observed."""


class StepPlan(ABC):
    """What a step will do to a whole model. The driver makes it, and each worker gets a copy.

    Such steps come before a block's smoothing and rounding. `planning.steps` lists them.
    """

    setting: ClassVar[str]  # of the recipe, for messages

    @abstractmethod
    def steps_for(self, block: BlockState) -> list[Step]:
        """Make this block's steps, of which there may be none."""

    @property
    def config(self) -> dict[str, Any]:
        """Its entries in the export's `quantization_config`."""
        return {}

    @property
    def added_tensors(self) -> dict[str, TensorInfo]:
        """The tensors that it adds to the export, by their stored names."""
        return {}

    def depends_on(self, module: str) -> bool:
        """Whether its results would be wrong if smoothing then rescaled this module's output."""
        return False
