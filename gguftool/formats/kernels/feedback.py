"""Error feedback's inner loop: round a few columns in turn, each one making up for the errors of those before."""

from __future__ import annotations

from numpy import float32

from gguftool.core import Floats
from gguftool.formats.kernels.jit import kernel
from gguftool.formats.kernels.lanes import LANES, clamp, fma, load, rint, splat, store, where
from gguftool.formats.kernels.rounding import LEVELS, nearest_entry


@kernel
def round_in_turn(
    weights: Floats,
    targets: Floats,
    shares: Floats,
    scales: Floats,
    offsets: Floats,
    anchors: Floats,
    limits: tuple[float32, float32],
    table: Floats,
    tile: Floats,
    rounded: Floats,
) -> None:
    """Fill `rounded` with the storable value nearest to each target, once the earlier columns' errors are added.

    The matrices are transposed, (columns, rows), so that sixteen rows make the lanes. `shares[i, j]` is how much of
    column i's error column j takes on. An anchor that is not NaN is rounded in place of its target. `offsets` and
    `anchors` may be empty.
    """
    columns, rows = weights.shape
    for row in range(0, rows, LANES):
        for column in range(columns):
            store(tile, column * LANES, load(targets, column * rows + row))
        for column in range(columns):
            at = column * rows + row
            target, scale = load(tile, column * LANES), load(scales, at)
            offset = load(offsets, at) if offsets.size else splat(0)
            if anchors.size:
                anchor = load(anchors, at)
                target = where(anchor == anchor, anchor, target)
            position = where(scale == 0, 0, (target - offset) / scale)
            if table.size:
                level = nearest_entry(position, table, LEVELS)
            else:
                level = rint(clamp(position, limits[0], limits[1]))
            value = fma(level, scale, offset)
            store(rounded, at, value)
            error = load(weights, at) - value
            for later in range(column + 1, columns):
                store(tile, later * LANES, fma(error, shares[column, later], load(tile, later * LANES)))
