"""Choosing what to smooth.

A smoothing mapping divides one layer's output channels by factors, and multiplies the columns of
the layers that read it by the same factors.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.plan.targets import UnmatchedPatterns, matches
from orchestrator.recipe import Recipe
from orchestrator.source.model_info import ModelInfo
from workers.compress.smoothing import SmoothingSettings
from workers.errors import InputError, some
from workers.model.experts import folds_inside
from workers.model.smoothing_mappings import find_mappings
from workers.model.targets import BlockPlan, SmoothingMapping
from workers.steps.step import StepPlan


def with_smoothing(
    model_info: ModelInfo,
    recipe: Recipe,
    blocks: list[BlockPlan],
    steps: list[StepPlan],
    unmatched: UnmatchedPatterns,
) -> list[BlockPlan]:
    """Give each block the smoothing mappings that the recipe allows. Refuse if there is none."""
    if recipe.smoothing_method is None:
        return blocks
    given: dict[str, Any] = {
        "method": recipe.smoothing_method,
        "strength": recipe.smoothing_strength,
        "steps": recipe.smoothing_steps,
        "duo_scaling": recipe.duo_scaling,
    }
    settings = SmoothingSettings(**{key: each for key, each in given.items() if each is not None})
    allowed = _MappingFilter(model_info, recipe, steps, any(block.solvers for block in blocks))
    found = find_mappings(model_info.model, model_info.traits)
    allowed.check_patterns([each for mappings in found for each in mappings], blocks, unmatched)
    smoothed = [
        replace(
            block,
            smoothing=settings,
            mappings=tuple(mapping for mapping in mappings if allowed.wants(mapping, block)),
            smoothed_experts=tuple(allowed.experts(block)),
        )
        for block, mappings in zip(blocks, found, strict=True)
    ]
    if not any(block.mappings or block.smoothed_experts for block in smoothed):
        raise InputError(
            f"nothing can be smoothed: in {type(model_info.model).__name__}, no norm or projection "
            "that the recipe allows feeds only layers that can take its factors back"
        )
    return smoothed


@dataclass
class _MappingFilter:
    """Decides which of a model's smoothing mappings a recipe uses."""

    model_info: ModelInfo
    recipe: Recipe
    steps: list[StepPlan]
    compresses: bool  # whether any matrix is quantized or pruned

    def wants(self, mapping: SmoothingMapping, block: BlockPlan) -> bool:
        helps = any(self._benefits(name, block) for name in mapping.readers)
        changed = (mapping.source, *mapping.readers)
        return (
            helps
            and not any(step.depends_on(mapping.source) for step in self.steps)
            and all(self._can_change(name, block) for name in changed)
            and self._is_asked(mapping.source, mapping.readers)
        )

    def experts(self, block: BlockPlan) -> Iterator[str]:
        """Yield the block's modules of experts in which each expert is smoothed by itself."""
        for spec in block.experts:
            module = self.model_info.model.get_submodule(spec.name)
            asked = self._is_asked(f"{spec.name}.0.up_proj", (f"{spec.name}.0.down_proj",))
            if asked and self._benefits(spec.name, block) and folds_inside(spec, module):
                yield spec.name

    def check_patterns(
        self,
        mappings: list[SmoothingMapping],
        blocks: list[BlockPlan],
        unmatched: UnmatchedPatterns,
    ) -> None:
        """Refuse the recipe's smoothing patterns that match no layer that can be smoothed."""
        names = [name for name, _ in self.model_info.model.named_modules() if name]
        inner = [f"{spec.name}.0" for block in blocks for spec in block.experts]
        pairs = [(mapping.source, mapping.readers) for mapping in mappings]
        pairs += [(f"{name}.up_proj", (f"{name}.down_proj",)) for name in inner]
        for pattern in self.recipe.smoothing_ignore or ():
            if not self._match([pattern], *names, *(n for s, r in pairs for n in (s, *r))):
                unmatched.add("smoothing_ignore", pattern, names)
        for wanted in self.recipe.smoothing_mappings or ():
            fed = [n for source, into in pairs if self._match(wanted.source, source) for n in into]
            if not fed:
                known = dict.fromkeys(source.rpartition(".")[2] for source, _ in pairs)
                raise InputError(
                    f"the smoothing mapping {some(wanted.source)} matches no layer whose factors "
                    f"can be folded with the block's output unchanged; these can: {some(known, 8)}"
                )
            fed += [f"{name}.0.{leaf}" for name in fed for leaf in ("gate_proj", "up_proj")]
            if unfed := [p for p in wanted.into if not self._match([p], *fed)]:
                raise InputError(
                    f"in a smoothing mapping, {some(wanted.source)} does not feed {some(unfed)}; "
                    f"it feeds {some(fed, 3)}"
                )

    def _benefits(self, name: str, block: BlockPlan) -> bool:
        solver = block.solvers.get(name)
        if self.recipe.smoothing_method == "awq":
            return solver is not None and solver.grid is not None
        return solver is not None or not self.compresses

    def _is_asked(self, source: str, readers: tuple[str, ...]) -> bool:
        listed = self.recipe.smoothing_mappings
        mapped = not listed or any(self._match(each.source, source) for each in listed)
        return mapped and not self._match(self.recipe.smoothing_ignore or (), source, *readers)

    def _can_change(self, name: str, block: BlockPlan) -> bool:
        """Say whether the export writes this module's tensors for this block alone."""
        layout = self.model_info.layout
        if f"{name}.weight" not in layout.shapes:
            return name in block.solvers  # experts, whose matrices only the solver rewrites
        own = [n for n in (f"{name}.weight", f"{name}.bias") if n in layout.shapes]
        return all(layout.key_of(each) and not any(each in t for t in layout.ties) for each in own)

    def _match(self, patterns: tuple[str, ...] | list[str], *names: str) -> bool:
        """Match patterns against modules' names in memory, in the checkpoint and in Mixtral."""
        keys = (self.model_info.layout.key_of(f"{name}.weight") for name in names)
        every = [*names, *(key.removesuffix(".weight") for key in keys if key)]
        every += [_as_mixtral(name) for name in names if ".0." in name]
        return any(matches(pattern, name) for pattern in patterns for name in every)


def _as_mixtral(name: str) -> str:
    parent, _, leaf = name.rpartition(".")
    renamed = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.get(leaf, leaf)
    return f"{parent}.{renamed}" if parent.endswith("experts.0") else name
