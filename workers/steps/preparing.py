"""The steps that come before any of a block's weights is rounded, in their order."""

from workers.steps.block import BlockState
from workers.steps.cache_scales import CacheScalesStep
from workers.steps.smoothing import SmoothingStep
from workers.steps.step import Step

PREPARING: tuple[type[Step], ...] = (CacheScalesStep, SmoothingStep)


def preparing_steps(block: BlockState) -> list[Step]:
    return [kind(block) for kind in PREPARING if kind.is_planned(block.plan)]
