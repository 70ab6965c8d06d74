"""What a sweep measures in one block."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

from workers.model.tokens import Masks

Found = TypeVar("Found")
See = Callable[[Tensor], None]  # takes the gradient at an output


class Meter(ABC, Generic[Found]):
    """It is asked in the forward, and answers with what is to see the gradient, if anything."""

    def __init__(self, projections: list[str]) -> None:
        self.projections = projections  # the modules whose products it is asked about

    def begin(self, masks: Masks) -> None:
        """A micro-batch's forward follows."""
        self.masks = masks

    @abstractmethod
    def product(self, name: str, x: Tensor, weight: Tensor) -> See | None:
        """A projection has been called."""

    def expert_product(
        self, name: str, expert: int, leaf: str, x: Tensor, weight: Tensor
    ) -> See | None:
        return None

    def experts_output(self, name: str, output: Tensor) -> See | None:
        return None

    def block_output(self) -> See | None:
        return None

    @abstractmethod
    def finish(self) -> Found:
        """After the last micro-batch."""
