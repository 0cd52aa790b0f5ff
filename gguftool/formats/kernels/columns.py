"""The arithmetic behind guessed importance. In NumPy it took longer than encoding a small matrix, and held the GIL."""

from __future__ import annotations

import math

import numpy as np
from numpy import float32, float64

from gguftool.core import Floats
from gguftool.formats.compact import Compact
from gguftool.formats.kernels.jit import kernel
from gguftool.formats.kernels.measure import Doubles
from gguftool.formats.kernels.strips import expand

GROUP = 32


def squares(source: Compact) -> Floats:
    """Each column's sum of squares."""
    sums = np.zeros(source.shape[1], float32)
    _add_squares(source, np.empty_like(sums), sums)
    return sums


@kernel
def _add_squares(source: Compact, row: Floats, sums: Floats) -> None:
    for index in range(source.rows):
        expand(source, index * len(row), row)
        for column in range(len(row)):
            sums[column] += row[column] * row[column]


@kernel
def raise_floor(weights: Floats, typical: float32, floors: Doubles, least_cosine: float, moments: Doubles) -> None:
    """Count the weights in units of `typical`, and add the first of the ascending floors at which their groups lie,
    by mean cosine, that close to even weights. `moments` is room for two numbers a group.
    """
    groups = len(weights) // GROUP
    for group in range(groups):
        total = energy = 0.0
        for at in range(group * GROUP, (group + 1) * GROUP):
            total, energy = total + weights[at], energy + float64(weights[at]) * weights[at]
        mean = total / GROUP / typical
        moments[2 * group], moments[2 * group + 1] = mean, energy / GROUP / typical / typical - mean * mean
    low, high = 0, len(floors) - 1
    while low < high:
        middle, cosines = (low + high) // 2, 0.0
        for group in range(groups):
            mean = moments[2 * group] + floors[middle]
            cosines += mean / math.sqrt(mean * mean + moments[2 * group + 1])
        low, high = (low, middle) if cosines >= least_cosine * groups else (middle + 1, high)
    for at in range(len(weights)):
        weights[at] = float64(weights[at]) / typical + floors[low]
