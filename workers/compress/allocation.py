"""Choosing one option for each layer, for the least total loss within a total size."""

import numpy as np

_LEVELS = 1 << 15  # into which the spare size is divided


def allocate(sizes: list[list[float]], losses: list[list[float]], budget: float) -> list[int]:
    """Choose each layer's option. They are in order of size, and the first must fit the budget."""
    spare = budget - sum(options[0] for options in sizes)
    if spare <= 0:
        return [0] * len(sizes)
    # A knapsack over sizes that are rounded up, so that the budget is never passed.
    costs = [np.ceil((np.array(each) - each[0]) / spare * _LEVELS).astype(int) for each in sizes]
    least = np.zeros(_LEVELS + 1)
    picks = []
    for cost, loss in zip(costs, losses, strict=True):
        totals = np.full((len(cost), _LEVELS + 1), np.inf)
        for option in np.flatnonzero(cost <= _LEVELS):
            totals[option, cost[option] :] = least[: _LEVELS + 1 - cost[option]] + loss[option]
        picks.append(totals.argmin(0).astype(np.int8))
        least = totals.min(0)
    chosen = []
    room = _LEVELS
    for cost, pick in zip(costs[::-1], picks[::-1], strict=True):
        chosen.append(int(pick[room]))
        room -= cost[chosen[-1]]
    chosen.reverse()
    # What that rounding left unused may still pay for a step up.
    while True:
        left = budget - sum(options[at] for options, at in zip(sizes, chosen, strict=True))
        gains = [
            (losses[layer][at] - losses[layer][at + 1], layer)
            for layer, at in enumerate(chosen)
            if at + 1 < len(sizes[layer]) and sizes[layer][at + 1] - sizes[layer][at] <= left
        ]
        if not gains or max(gains)[0] < 0:
            return chosen
        chosen[max(gains)[1]] += 1
