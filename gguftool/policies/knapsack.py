"""Pick one option from each list, for the least total cost within a budget of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BUCKETS = 1 << 14


class Option(NamedTuple):
    nbytes: int
    cost: float


def cheapest(lists: Sequence[Sequence[Option]], least: int, most: int) -> list[int]:
    """The position of the pick in each list. The bytes add up to at most `most` and, if they can, at least `least`.

    The smallest options must fit. Totals are sorted into buckets, each of which keeps its cheapest, with its true size.
    """
    floors = [min(option.nbytes for option in options) for options in lists]
    unit = max(1, (most - sum(floors)) / _BUCKETS)
    # Each pick's bucket is rounded, so a total that fits may land a little past the last one.
    count = _BUCKETS + len(lists) + 1
    costs, sizes = np.full(count, np.inf), np.full(count, sum(floors), np.int64)
    costs[0] = 0
    trail = []
    for options, floor in zip(lists, floors, strict=True):
        new_costs, new_sizes, picks = np.full(count, np.inf), sizes.copy(), np.zeros(count, np.uint8)
        shifts = [max(option.nbytes > floor, round((option.nbytes - floor) / unit)) for option in options]
        for pick, (option, shift) in enumerate(zip(options, shifts, strict=True)):
            if shift < count:
                cost, size = costs[: count - shift] + option.cost, sizes[: count - shift] + (option.nbytes - floor)
                better = (cost < new_costs[shift:]) & (size <= most)
                for kept, found in ((new_costs, cost), (new_sizes, size), (picks, np.uint8(pick))):
                    np.copyto(kept[shift:], found, where=better)
        costs, sizes = new_costs, new_sizes
        trail.append((picks, shifts))

    near = np.where(sizes >= least, costs, np.inf)
    bucket, chosen = int((near if np.isfinite(near).any() else costs).argmin()), []
    for picks, shifts in reversed(trail):
        chosen.append(int(picks[bucket]))
        bucket -= shifts[chosen[-1]]
    return chosen[::-1]
