"""What a run did, module by module, and what of that deserves a warning."""

from collections import defaultdict
from collections.abc import Iterable

from workers.errors import RunError, some
from workers.passes.results import NO_FACTORS, NO_SIGNAL, NO_TOKENS, ModuleRecord

STARVED_SHARE = 0.25  # tokens per column below which an expert is mostly calibrated on others'


def require_few_fallbacks(modules: list[ModuleRecord], total: int, allowed: float) -> None:
    failed = [module.name for module in modules if module.fallback == NO_FACTORS]
    if len(failed) > allowed * total:
        raise RunError(
            f"GPTQ failed on {len(failed)} of {total} matrices, more than max_fallbacks "
            f"({allowed:.0%}) allows: {NO_FACTORS} for {some(failed)}"
        )
    # Some models have a branch that is switched off, but not most of their matrices.
    idle = [module.name for module in modules if module.fallback == NO_SIGNAL]
    if len(idle) > max(allowed, 0.5) * total:
        raise RunError(
            f"GPTQ failed on {len(idle)} of {total} matrices, whose input was always zero: "
            f"{some(idle)}. Check the model and the data"
        )


def tokens_per_expert(modules: Iterable[ModuleRecord]) -> dict[str, list[int]]:
    layers: dict[str, dict[int, int]] = defaultdict(dict)
    for module in modules:
        if module.expert is not None:
            layers[module.name.rsplit(".", 2)[0]][module.expert] = module.tokens
    return {name: [tokens[at] for at in sorted(tokens)] for name, tokens in layers.items()}


def warnings_about(modules: list[ModuleRecord], damping: float) -> list[str]:
    found = []
    for reason in (NO_TOKENS, NO_SIGNAL, NO_FACTORS):
        if names := [module.name for module in modules if module.fallback == reason]:
            found.append(f"rounded plainly, as {reason}: {some(names)}")
    if raised := [m.name for m in modules if m.damping is not None and m.damping > damping]:
        found.append(f"damping was raised for {some(raised)}")
    starved = {
        module.name.rpartition(".")[0]: module.tokens
        for module in modules
        if module.expert is not None and module.method == "gptq"
        if module.tokens < STARVED_SHARE * module.shape[1]
    }
    if starved:
        worst = [f"{name} ({starved[name]})" for name in sorted(starved, key=starved.__getitem__)]
        found.append(
            f"{len(starved)} experts are starved of tokens and borrowed their block's statistics; "
            f"more varied data would help: {some(worst, 3)}"
        )
    return found
