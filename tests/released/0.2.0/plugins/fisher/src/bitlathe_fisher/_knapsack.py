"""The multiple-choice knapsack, by dynamic programming."""

import math
from collections.abc import Sequence

import torch

_MOST_CELLS = 2**17


def cheapest(menus: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """Pick one (size, loss) from each menu, for the least total loss within `budget`.

    It is exact if the sizes have a large common divisor. Otherwise they are rounded up to cells,
    which can leave a cell for each menu unused.
    """
    floors = [min(size for size, _ in menu) for menu in menus]
    extras = [[size - floor for size, _ in menu] for menu, floor in zip(menus, floors, strict=True)]
    room = min(budget - sum(floors), sum(map(max, extras)))
    cell = math.gcd(*(extra for own in extras for extra in own)) or 1
    cell *= max(1, math.ceil(room / cell / _MOST_CELLS))
    widths = [[math.ceil(extra / cell) for extra in own] for own in extras]
    fits_all = room == sum(map(max, extras))
    cells = sum(map(max, widths)) if fits_all else room // cell

    # best[n] is the least loss of the menus so far in at most n cells.
    best, picks = torch.zeros(cells + 1, dtype=torch.float64), []
    for menu, own in zip(menus, widths, strict=True):
        totals = torch.full((len(menu), cells + 1), math.inf, dtype=torch.float64)
        for total, width, (_, loss) in zip(totals, own, menu, strict=True):
            if width <= cells:
                total[width:] = best[: cells + 1 - width] + loss
        best, pick = totals.min(0)
        picks.append(pick.short())
    chosen = []
    for pick, own in zip(reversed(picks), reversed(widths), strict=True):
        chosen.append(int(pick[cells]))
        cells -= own[chosen[-1]]
    return chosen[::-1]
