"""Which of a model's folds a recipe smooths, and which caches it quantizes."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from compressed_tensors.utils import get_num_kv_heads
from torch import Tensor, nn

from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.schemes import cache_scheme_of, smoothing_of
from orchestrator.planning.targets import matches
from orchestrator.recipe import Recipe
from workers.compress.packing import input_grid_of
from workers.errors import InputError, some
from workers.model.caches import attention_stems, through_cache
from workers.model.experts import folds_inside
from workers.model.folds import find_folds
from workers.model.replay import without_cache
from workers.model.targets import BlockPlan, Cache, Fold
from workers.model.twin import probe_input, running


def with_caches(model_info: ModelInfo, recipe: Recipe, blocks: list[BlockPlan]) -> list[BlockPlan]:
    if (scheme := cache_scheme_of(recipe)) is None:
        return blocks
    model = model_info.model
    stems = [
        attention_stems(model.get_submodule(b.name), b.name, model_info.layout) for b in blocks
    ]
    seen = _cached_heads(model, [name for each in stems for name in each])
    if not seen:
        raise InputError(f"{type(model).__name__} has no key-value cache that loaders quantize")
    heads = None
    if scheme.strategy == "attn_head":
        heads = get_num_kv_heads(model.config.get_text_config(decoder=True))
        if seen != {heads}:
            raise InputError(
                f"the config has {heads} key-value heads, but the caches have {sorted(seen)}, so "
                "they cannot have a scale for each; use kv_cache: fp8"
            )
    inputs = input_grid_of(scheme, recipe.kv_observer or recipe.observer or "minmax")
    cache = partial(Cache, dtype=model_info.checkpoint.dtype, inputs=inputs, heads=heads)
    return [
        replace(block, caches=tuple(cache(name, stem) for name, stem in each.items()))
        for block, each in zip(blocks, stems, strict=True)
    ]


def _cached_heads(twin: nn.Module, names: list[str]) -> set[int]:
    seen = set()

    def see(_: str, states: Tensor) -> Tensor:
        seen.add(states.shape[1])
        return states

    with running(twin), ExitStack() as stack:
        for name in names:
            stack.enter_context(through_cache(twin.get_submodule(name), see))
        try:
            twin(**probe_input(twin), **without_cache(twin))
        except (AttributeError, TypeError, IndexError, RuntimeError) as error:
            raise InputError(
                f"{type(twin).__name__} uses its key-value cache for more than storing keys and "
                f"values, so it cannot be quantized: {error!r}"
            ) from None
    return seen


def with_folds(model_info: ModelInfo, recipe: Recipe, blocks: list[BlockPlan]) -> list[BlockPlan]:
    if (settings := smoothing_of(recipe)) is None:
        return blocks
    choice = _Choice(model_info, recipe, any(block.solvers for block in blocks))
    found = find_folds(model_info.model, model_info.traits)
    choice.refuse_idle_patterns([fold for folds in found for fold in folds], blocks)
    smoothed = [
        replace(
            block,
            smoothing=settings,
            folds=tuple(fold for fold in folds if choice.wants(fold, block)),
            smoothed_experts=tuple(choice.experts(block)),
        )
        for block, folds in zip(blocks, found, strict=True)
    ]
    if not any(block.folds or block.smoothed_experts for block in smoothed):
        raise InputError(
            f"nothing can be smoothed: in {type(model_info.model).__name__}, no norm or projection "
            "that the recipe allows feeds only layers that can take its factors back"
        )
    return smoothed


class _Choice:
    def __init__(self, model_info: ModelInfo, recipe: Recipe, compresses: bool) -> None:
        self._model_info, self._layout, self._compresses = model_info, model_info.layout, compresses
        self._mappings, self._ignore = recipe.smoothing_mappings, recipe.smoothing_ignore or ()
        self._needs_grid = recipe.smoothing_method == "awq"
        self._shared = {name for names in model_info.layout.ties for name in names}

    def wants(self, fold: Fold, block: BlockPlan) -> bool:
        # A cache's scales are found before smoothing, which must then leave its contents alone.
        cached = any(fold.source.startswith(f"{cache.name}.") for cache in block.caches)
        helps = any(self._is_helped(name, block) for name in fold.readers)
        changed = (fold.source, *fold.readers)
        return (
            helps
            and not cached
            and all(self._can_change(name, block) for name in changed)
            and self._is_asked(fold.source, fold.readers)
        )

    def experts(self, block: BlockPlan) -> Iterator[str]:
        for spec in block.experts:
            module = self._model_info.model.get_submodule(spec.name)
            asked = self._is_asked(f"{spec.name}.0.up_proj", (f"{spec.name}.0.down_proj",))
            if asked and self._is_helped(spec.name, block) and folds_inside(spec, module):
                yield spec.name

    def refuse_idle_patterns(self, folds: list[Fold], blocks: list[BlockPlan]) -> None:
        names = [name for name, _ in self._model_info.model.named_modules() if name]
        inner = [f"{spec.name}.0" for block in blocks for spec in block.experts]
        pairs = [(fold.source, fold.readers) for fold in folds]
        pairs += [(f"{name}.up_proj", (f"{name}.down_proj",)) for name in inner]
        for pattern in self._ignore:
            if not self._match([pattern], *names, *(n for s, r in pairs for n in (s, *r))):
                raise InputError(f"the smoothing_ignore pattern {pattern!r} matches no module")
        for mapping in self._mappings or ():
            fed = [n for source, into in pairs if self._match(mapping.source, source) for n in into]
            if not fed:
                known = dict.fromkeys(source.rpartition(".")[2] for source, _ in pairs)
                raise InputError(
                    f"the smoothing mapping {some(mapping.source)} matches no layer whose factors "
                    f"can be folded with the block's output unchanged; these can: {some(known, 8)}"
                )
            fed += [f"{name}.0.{leaf}" for name in fed for leaf in ("gate_proj", "up_proj")]
            if unfed := [p for p in mapping.into if not self._match([p], *fed)]:
                raise InputError(
                    f"in a smoothing mapping, {some(mapping.source)} does not feed {some(unfed)}; "
                    f"it feeds {some(fed, 3)}"
                )

    def _is_helped(self, name: str, block: BlockPlan) -> bool:
        solver = block.solvers.get(name)
        if self._needs_grid:
            return solver is not None and solver.grid is not None
        return solver is not None or not self._compresses

    def _is_asked(self, source: str, readers: tuple[str, ...]) -> bool:
        mapped = not self._mappings or any(self._match(m.source, source) for m in self._mappings)
        return mapped and not self._match(self._ignore, source, *readers)

    def _can_change(self, name: str, block: BlockPlan) -> bool:
        """Whether the export writes this module's tensors for this block alone."""
        if f"{name}.weight" not in self._layout.shapes:
            return name in block.solvers  # experts, whose matrices only the solver rewrites
        own = [n for n in (f"{name}.weight", f"{name}.bias") if n in self._layout.shapes]
        return all(self._layout.key_of(each) and each not in self._shared for each in own)

    def _match(self, patterns: tuple[str, ...] | list[str], *names: str) -> bool:
        keys = (self._layout.key_of(f"{name}.weight") for name in names)
        every = [*names, *(key.removesuffix(".weight") for key in keys if key)]
        every += [_as_mixtral(name) for name in names if ".0." in name]
        return any(matches(pattern, name) for pattern in patterns for name in every)


def _as_mixtral(name: str) -> str:
    parent, _, leaf = name.rpartition(".")
    renamed = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.get(leaf, leaf)
    return f"{parent}.{renamed}" if parent.endswith("experts.0") else name
