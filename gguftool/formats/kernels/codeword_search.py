"""One search for all the codebook types.

At scale s, codeword g leaves a run of weights x the error Σw·(x - s·g)² = Σwx² + s·(s·Σwg² - 2Σwxg). The last two sums
do not depend on s. So they are taken once for each shortlisted codeword, 16 codewords at a time; after that one
multiply-add tries a codeword at 16 scales. A block is searched twice: around a guess, for the scale that each
group would like; then, with the block's step chosen to suit those, at every scale that the type can store.
"""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from gguftool.core import Bytes, Effort, Floats, Hints
from gguftool.formats.codebook import BLOCK, Grid
from gguftool.formats.kernels import lanes
from gguftool.formats.kernels.codewords import SIGNED, Book, book_of, expand
from gguftool.formats.kernels.jit import helper, kernel, primitive
from gguftool.formats.kernels.lanes import LANES, Lanes, fma, lane, load, minimum, splat, store, total, where
from gguftool.formats.kernels.shortlists import Shortlists, shortlists_of

Indices: TypeAlias = NDArray[np.uint16]

_INFINITY = np.float32(np.inf)
_SMALLEST_HALF = np.float32(2.0**-24)
_TINY = np.float32(1e-12)
"""A floor, against a block's largest weight or importance, that keeps every divisor above zero."""
_RAMP = np.arange(LANES, dtype=np.float32)
# A guessed scale is tried at 0.6 to 1.65 times itself; narrower ranges left IQ3 up to 2% more error.
_STRETCHES = (0.6 * np.cumprod([1.0] + [1.07] * (LANES - 1))).astype(np.float32)
# The steps tried, against the one that gives the group with the largest scale the largest code.
_STEPS = np.float32(0.88) + np.float32(0.02) * _RAMP
_SHORTLIST_LENGTH = {Effort.FAST: 16, Effort.NORMAL: 32, Effort.MAX: 128}
# Errors count importance * sqrt(1 + _EMPHASIS * x² / mean x²). With GPT-2 in IQ2_XXS, a KL divergence of 1.19 at 0
# fell to 1.09 at 1, for 3 to 5% more squared error.
_EMPHASIS = np.float32(0.5)
# Least squares shrinks a block; this share of that is undone. At 0.15, 0.5 and 0.9, SmolLM2 in IQ2_S had a KL
# divergence of 1.01, 0.99 and 1.04. GPT-2 did best at the low end.
_RESTORED = np.float32(0.3)


class _Recipe(NamedTuple):
    signed: bool
    even: bool
    top_code: int
    unit: np.float32
    typical: np.float32
    """Σ|g|³ / Σg² over the grid. A group's first scale matches that figure of its own to this one."""
    survey: bool
    """Whether groups search for the scale they would like, or keep the guess."""
    try_every_step: bool


class _Work(NamedTuple):
    """One block's state. Its weights are divided by the largest of them."""

    x: Floats
    target: Floats
    """What the codewords should match: |x|, or x for a type without signs."""
    weight: Floats
    pull: Floats
    """weight * target."""
    decoded: Floats
    levels: Bytes
    cells: NDArray[np.uint32]
    flips: Floats
    """Per run: 1 if one of its weights must take the wrong sign."""
    squares: Floats
    """Σwg², for each run and shortlisted codeword."""
    dots: Floats
    """2Σwxg, likewise."""
    ideal: Floats
    """Per group: the scale that it would like."""
    stiffness: Floats
    """Per group: the error grows by this much times the square of a miss in its scale."""


@primitive(lanes.FLOATS)
def _load_signed_bytes(builder: Any, array: Any, at: Any) -> Any:
    whole = builder.load(lanes.vector_at(builder, array, at, ir.VectorType(ir.IntType(8), LANES)), align=1)
    return builder.sitofp(whole, lanes.FLOATS)


@primitive(lanes.FLOATS)
def _least(builder: Any, value: Any) -> Any:
    """The smallest lane, in every lane."""
    for half in (8, 4, 2, 1):
        value = minimum(builder, value, lanes.shuffle(builder, value, [i ^ half for i in range(LANES)]))
    return value


@helper
def _best(errors: Lanes, tags: Lanes) -> Any:
    """The tag of the lane with the least error; of several, the smallest. Even among NaNs it is one of the tags."""
    return lane(_least(where(errors > _least(errors), _INFINITY, tags)), 0)


@helper
def _peak(values: Floats) -> Any:
    peak = splat(0)
    for at in range(0, BLOCK, LANES):
        peak = lanes.maximum(peak, abs(load(values, at)))
    return -lane(_least(-peak), 0)


@helper
def _weigh(values: Floats, peak: Any, importance: Floats, book: Book, recipe: _Recipe, work: _Work) -> None:
    """Take in a block, and guess its groups' scales."""
    energy = splat(0)
    for at in range(0, BLOCK, LANES):
        x = load(values, at) / peak
        store(work.x, at, x)
        energy = fma(x, x, energy)
    emphasis = _EMPHASIS * np.float32(BLOCK) / total(energy)
    for group in range(BLOCK // book.group):
        mass = second = third = splat(0)
        for at in range(group * book.group, (group + 1) * book.group, LANES):
            x = load(work.x, at)
            target = abs(x) if recipe.signed else x
            weight = load(importance, at) * lanes.sqrt(fma(x * x, emphasis, 1))
            store(work.target, at, target)
            store(work.weight, at, weight)
            store(work.pull, at, weight * target)
            mass, second, third = mass + weight, second + weight * x * x, third + weight * x * x * abs(x)
        work.ideal[group] = max(total(third) / (total(second) + _TINY * _TINY) / recipe.typical, _TINY)
        work.stiffness[group] = total(mass)


@helper
def _mark_flips(book: Book, work: _Work) -> None:
    """Where 8 weights have an odd number of negatives, the run with the weakest of them gives up a sign."""
    for first in range(0, BLOCK, SIGNED):
        odd, left, right = False, _INFINITY, _INFINITY
        for at in range(first, first + SIGNED // 2):
            odd ^= (work.x[at] < 0) ^ (work.x[at + SIGNED // 2] < 0)
            left, right = min(left, work.pull[at]), min(right, work.pull[at + SIGNED // 2])
        if book.points.shape[1] == SIGNED:
            work.flips[first // SIGNED] = odd
        else:
            work.flips[first // 4], work.flips[first // 4 + 1] = odd & (left <= right), odd & (left > right)


@helper
def _sum_runs(size: int, lists: Shortlists, work: _Work) -> None:
    length = lists.codewords.shape[1]
    for run in range(BLOCK // size):
        cell = 0
        for j in range(size):
            cell = cell * lists.levels + work.levels[run * size + j]
        work.cells[run] = cell
    for run in range(BLOCK // size):
        for tile in range(0, length, LANES):
            square, dot, weakest = splat(0), splat(0), splat(_INFINITY)
            for j in range(size):
                point = _load_signed_bytes(lists.points, (work.cells[run] * length + tile) * size + j * LANES)
                pull = point * work.pull[run * size + j]
                square = fma(point * work.weight[run * size + j], point, square)
                dot, weakest = dot + pull, minimum(weakest, pull)
            store(work.squares, run * length + tile, square)
            store(work.dots, run * length + tile, 2 * (dot - 2 * work.flips[run] * weakest))


@helper
def _sum_shortlists(book: Book, lists: Shortlists, work: _Work) -> None:
    """Find each run's cell at its group's ideal scale, and take the two sums for the codewords listed there."""
    for group in range(BLOCK // book.group):
        per_level = np.float32(1) / (work.ideal[group] * lists.spacing)
        for at in range(group * book.group, (group + 1) * book.group, LANES):
            level = lanes.rint(load(work.target, at) * per_level - lists.lowest / lists.spacing)
            lanes.store_bytes(work.levels, at, lanes.clamp(level, 0, lists.levels - 1))
    # A constant size lets the inner loops unroll.
    if book.points.shape[1] == 4:
        _sum_runs(4, lists, work)
    else:
        _sum_runs(8, lists, work)


@helper
def _try(work: _Work, at: int, scales: Lanes) -> Lanes:
    return fma(scales, work.squares[np.uint64(at)], -work.dots[np.uint64(at)])


@helper
def _group_errors(first: int, runs: int, scales: Lanes, lists: Shortlists, work: _Work) -> tuple[Lanes, Lanes]:
    """At each scale: the least error, less Σwx², of `runs` runs; and where the section that gives it starts."""
    length = lists.codewords.shape[1]
    share = length // lists.sections
    lowest, starts = splat(_INFINITY), splat(0)
    for start in range(0, length, share):
        errors = splat(0)
        for run in range(first, first + runs):
            # Four chains, so that no comparison waits for the one before.
            a = b = c = d = splat(_INFINITY)
            for at in range(run * length + start, run * length + start + share, 4):
                a, b = minimum(a, _try(work, at, scales)), minimum(b, _try(work, at + 1, scales))
                c, d = minimum(c, _try(work, at + 2, scales)), minimum(d, _try(work, at + 3, scales))
            errors += minimum(minimum(a, b), minimum(c, d))
        starts, lowest = where(errors < lowest, start, starts), minimum(errors, lowest)
    return lowest * scales, starts


@helper
def _fit_group(group: int, runs: int, scales: Lanes, lists: Shortlists, work: _Work, index: Indices) -> int:
    """Choose a group's codewords, and return which of the scales they go with."""
    length = lists.codewords.shape[1]
    errors, starts = _group_errors(group * runs, runs, scales, lists, work)
    choice = int(_best(errors, load(_RAMP, 0)))
    scale, start = lane(scales, choice), int(lane(starts, choice))
    square = dot = np.float32(0)
    for run in range(group * runs, (group + 1) * runs):
        lowest, tiles = splat(_INFINITY), splat(start)
        for tile in range(start, start + length // lists.sections, LANES):
            errors = fma(scale, load(work.squares, run * length + tile), -load(work.dots, run * length + tile))
            tiles, lowest = where(errors < lowest, tile, tiles), minimum(errors, lowest)
        place = int(_best(lowest, tiles + load(_RAMP, 0)))
        index[run] = lists.codewords[work.cells[run], place]
        square, dot = square + work.squares[run * length + place], dot + work.dots[run * length + place]
    work.ideal[group], work.stiffness[group] = max(dot / (square + square), _TINY), square
    return choice


@helper
def _storable(step: Any, recipe: _Recipe) -> Lanes:
    return step * (2 * minimum(load(_RAMP, 0), recipe.top_code) + 1)


@helper
def _choose_step(peak: Any, book: Book, lists: Shortlists, recipe: _Recipe, work: _Work) -> Any:
    """The step whose odd multiples serve the groups best."""
    groups, runs = BLOCK // book.group, book.group // book.points.shape[1]
    largest = _TINY
    for group in range(groups):
        largest = max(largest, work.ideal[group])
    # Half precision is coarse near zero: there, only the steps that it has are tried.
    quantum = max(_SMALLEST_HALF * recipe.unit / peak, _TINY)
    steps = lanes.maximum(lanes.rint(load(_STEPS, 0) * largest / (2 * recipe.top_code + 1) / quantum), 1) * quantum
    errors = splat(0)
    for group in range(groups):
        if recipe.try_every_step:
            for trial in range(LANES):
                found, _ = _group_errors(group * runs, runs, _storable(lane(steps, trial), recipe), lists, work)
                errors += where(load(_RAMP, 0) == trial, _least(found), 0)
        else:
            code = lanes.clamp(lanes.rint((work.ideal[group] / steps - 1) * 0.5), 0, recipe.top_code)
            miss = (2 * code + 1) * steps - work.ideal[group]
            errors = fma(miss * miss, work.stiffness[group], errors)
    return _best(errors, steps)


@helper
def _choose_signs(book: Book, even: bool, work: _Work, index: Indices, signs: Bytes) -> None:
    size = book.points.shape[1]
    for byte in range(BLOCK // SIGNED):
        first, bits, odd = byte * SIGNED, 0, 0
        for j in range(SIGNED):
            negative = int(work.x[first + j] < 0)
            bits, odd = bits | negative << j, odd ^ negative
        if even:
            weakest, lowest = 0, _INFINITY
            for j in range(SIGNED):
                run, within = (byte, j) if size == SIGNED else (2 * byte + j // 4, j % 4)
                cost = work.pull[first + j] * book.points[index[run], within]
                weakest, lowest = j if cost < lowest else weakest, min(lowest, cost)
            bits ^= odd << weakest
        signs[byte] = bits


@helper
def _final_d(importance: Floats, work: _Work) -> Any:
    """The least-squares `d` for the chosen codes, enlarged a little."""
    xx = xy = yy = splat(0)
    for at in range(0, BLOCK, LANES):
        x, y, weight = load(work.x, at), load(work.decoded, at), load(importance, at)
        xx, xy, yy = fma(weight * x, x, xx), fma(weight * x, y, xy), fma(weight * y, y, yy)
    closest = total(xy) / total(yy)
    kept = closest * total(xy) / total(xx)
    return closest * (np.float32(1) + _RESTORED * (np.float32(1) / max(kept, np.float32(0.5)) - np.float32(1)))


@kernel
def _encode(
    values: Floats,
    importance: Floats,
    book: Book,
    lists: Shortlists,
    recipe: _Recipe,
    work: _Work,
    out: tuple[Floats, Indices, Bytes, Bytes],
) -> None:
    d, index, signs, codes = out
    groups, runs = BLOCK // book.group, book.group // book.points.shape[1]
    for block in range(len(values)):
        peak = _peak(values[block])
        if peak < _SMALLEST_HALF / 16:  # d would round to zero
            continue
        columns = importance[block % len(importance)]
        _weigh(values[block], peak, columns, book, recipe, work)
        if recipe.even:
            _mark_flips(book, work)
        # The two searches share one loop so that their code is compiled once.
        for final in range(0 if recipe.survey else 1, 2):
            _sum_shortlists(book, lists, work)
            step = _choose_step(peak, book, lists, recipe, work) if final else _TINY
            for group in range(groups):
                scales = _storable(step, recipe) if final else work.ideal[group] * load(_STRETCHES, 0)
                codes[block, group] = _fit_group(group, runs, scales, lists, work, index[block])
        if recipe.signed:
            _choose_signs(book, recipe.even, work, index[block], signs[block])
        expand(book, recipe.unit, index[block], signs[block], codes[block], work.decoded)
        d[block] = _final_d(columns, work) * peak


@cache
def _recipe(grid: Grid, effort: Effort) -> _Recipe:
    sizes = np.abs(book_of(grid).points).astype(np.int64)
    return _Recipe(
        signed=grid.signs != "none",
        even=grid.signs == "even",
        top_code=2**grid.scale_bits - 1,
        unit=np.float32(grid.unit),
        typical=np.float32((sizes**3).sum() / (sizes**2).sum()),
        survey=effort != Effort.FAST,
        try_every_step=effort == Effort.MAX,
    )


def _workspace(book: Book, lists: Shortlists) -> _Work:
    runs, groups = BLOCK // book.points.shape[1], BLOCK // book.group
    x, target, weight, pull, decoded = np.zeros((5, BLOCK), np.float32)
    levels, cells, flips = np.zeros(BLOCK, np.uint8), np.zeros(runs, np.uint32), np.zeros(runs, np.float32)
    squares, dots = np.zeros((2, runs * lists.codewords.shape[1]), np.float32)
    ideal, stiffness = np.zeros((2, groups), np.float32)
    return _Work(x, target, weight, pull, decoded, levels, cells, flips, squares, dots, ideal, stiffness)


def encode(grid: Grid, values: Floats, hints: Hints, plain: NDArray[Any]) -> None:
    """Fill zeroed plain records. A `d` too large for half precision becomes infinity."""
    book, lists = book_of(grid), shortlists_of(grid, _SHORTLIST_LENGTH[hints.effort])
    columns = np.ones((1, BLOCK), np.float32) if hints.importance is None else hints.importance.reshape(-1, BLOCK)
    importance = np.maximum(columns / columns.max(axis=1, keepdims=True), _TINY)
    d = np.zeros(len(plain), np.float32)
    out = d, plain["index"], plain["signs"], plain["scales"]
    recipe, work = _recipe(grid, hints.effort), _workspace(book, lists)
    _encode(values.reshape(-1, BLOCK), importance, book, lists, recipe, work, out)
    plain["d"] = d
