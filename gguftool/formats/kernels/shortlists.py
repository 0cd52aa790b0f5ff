"""For each region of space, the few codewords worth trying there.

Rounding each weight of a run to the nearest value that the grid uses gives a cell: one of 3⁸ or 8⁴. Most cells hold
no codeword, and which one is best depends on the importance and the scale, so a cell lists all the nearest ones.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguftool.formats.codebook import Grid
from gguftool.formats.kernels.codewords import book_of
from gguftool.formats.kernels.lanes import LANES

_CELLS_AT_ONCE = 128


class Shortlists(NamedTuple):
    codewords: NDArray[np.uint16]
    """(cells, length). A cell's number has a digit for each weight's level, the first weight's highest."""
    points: NDArray[np.int8]
    """Those codewords, flat, in tiles: a coordinate of 16 codewords, then their next coordinate."""
    sections: int
    """A list has this many equal sections, and all the runs of a group must choose from the same one."""
    levels: int
    lowest: np.float32
    spacing: np.float32


@cache
def shortlists_of(grid: Grid, length: int) -> Shortlists:
    points = book_of(grid).points
    count, run = points.shape
    levels = np.array([-8, 0, 8], np.float32) if grid.signs == "none" else np.unique(points)
    centres = levels[np.indices((len(levels),) * run).reshape(run, -1).T]
    sections = 2 if grid.shift_per_group else 1
    share = max(length // sections, LANES)
    lists = []
    for some in np.array_split(centres, len(centres) // _CELLS_AT_ONCE):
        # Whole numbers throughout, and no two keys alike: the lists are the same on every machine.
        distances = np.square(points).sum(axis=1) - 2 * some @ points.T
        keys = distances.astype(np.int32) * count + np.arange(count, dtype=np.int32)
        nearest = np.partition(keys.reshape(len(some), sections, -1), share - 1)[..., :share]
        lists.append(np.sort(nearest).reshape(len(some), -1) % count)
    index = np.concatenate(lists).astype(np.uint16)
    tiles = points.astype(np.int8)[index].reshape(-1, LANES, run).swapaxes(1, 2).reshape(-1)
    return Shortlists(index, tiles, sections, len(levels), levels[0], np.ptp(levels) / np.float32(len(levels) - 1))
