"""Choosing which weights stay in device or host memory, given its budget."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    """Weights that load together: a block, or one module outside any. Or a layer's experts."""

    name: str
    keys: tuple[str, ...]
    nbytes: int
    is_block: bool
    passing_bytes: int | None = None  # of experts, which load a few at a time

    @property
    def loaded_bytes(self) -> int:
        return self.nbytes if self.passing_bytes is None else self.passing_bytes


def transit_bytes(units: list[Unit]) -> int:
    """Room to run any of these units while the next is loading."""
    whole = sorted((unit.nbytes for unit in units if unit.passing_bytes is None), reverse=True)
    return sum(whole[:2]) + max((unit.passing_bytes or 0 for unit in units), default=0)


def choose_resident(units: list[Unit], budget: int) -> list[Unit]:
    """The units that stay, leaving room for the others to pass through.

    Modules outside the blocks come first, as a large embedding needs its room either way. Blocks
    are evenly spaced, so that each one that stays gives the loader time to catch up. Experts come
    last, as a token needs only a few of them.
    """

    def fits(staying: list[Unit]) -> bool:
        names = {unit.name for unit in staying}
        passing = [unit for unit in units if unit.name not in names]
        return sum(unit.nbytes for unit in staying) + transit_bytes(passing) <= budget

    if fits(units):
        return units
    kept: list[Unit] = []
    experts = [unit for unit in units if unit.passing_bytes is not None]
    loose = [unit for unit in units if not unit.is_block and unit.passing_bytes is None]
    for unit in sorted(loose, key=lambda unit: -unit.nbytes):
        if fits([*kept, unit]):
            kept.append(unit)
    for alike in ([unit for unit in units if unit.is_block], experts):
        for count in range(len(alike), 0, -1):
            spaced = [alike[index * len(alike) // count] for index in range(count)]
            if fits(kept + spaced):
                kept += spaced
                break
    return kept
