"""Choosing which weights stay in device or host memory, given its budget."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    """Weights that load together: a block, or one module outside any."""

    name: str
    keys: tuple[str, ...]
    nbytes: int
    is_block: bool


def transit_bytes(units: list[Unit]) -> int:
    """Room to run any of these units while the next is loading."""
    return sum(sorted((unit.nbytes for unit in units), reverse=True)[:2])


def choose_resident(units: list[Unit], budget: int) -> list[Unit]:
    """The units that stay, leaving room for the others to pass through.

    Modules outside the blocks come first, as a large embedding needs its room either way. Blocks
    are evenly spaced, so that each one that stays gives the loader time to catch up.
    """

    def fits(staying: list[Unit]) -> bool:
        names = {unit.name for unit in staying}
        passing = [unit for unit in units if unit.name not in names]
        return sum(unit.nbytes for unit in staying) + transit_bytes(passing) <= budget

    if fits(units):
        return units
    kept: list[Unit] = []
    for unit in sorted((u for u in units if not u.is_block), key=lambda u: -u.nbytes):
        if fits([*kept, unit]):
            kept.append(unit)
    blocks = [unit for unit in units if unit.is_block]
    for count in range(len(blocks), 0, -1):
        spaced = [blocks[index * len(blocks) // count] for index in range(count)]
        if fits(kept + spaced):
            return kept + spaced
    return kept
