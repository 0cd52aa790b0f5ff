"""Encode a matrix with error feedback (GPTQ), in any quantized codec.

Each block of columns first takes on the errors of the blocks before it; those products are most of the arithmetic, and
stay on the Hessian's device. The codec's own search then chooses the block's scales, for the weights as corrected, and
a kernel passes errors on within the block. At the highest effort, every block is then rounded a second time.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from gguftool.calibrate.hessian import Block, Hessian
from gguftool.core import DATA, Codec, Effort, Floats, Hints, Parts
from gguftool.formats import kernels
from gguftool.formats.codebook import CodebookCodec
from gguftool.formats.kernels.lanes import LANES
from gguftool.formats.quantizer import Scales
from gguftool.formats.scalar import ScalarCodec
from gguftool.tensors.recode import normalized

# Fewer rows than this take less time than handing them to a thread.
_ROWS_PER_THREAD = 64

Arrays: TypeAlias = list[NDArray[Any]]
"""Each has a row for each row of weights."""
RoundBlock: TypeAlias = Callable[[Block, slice, Floats], Arrays]
"""From a block, some rows and their targets, to the values that are stored and then whatever else packing needs."""


def encode_with_feedback(codec: Codec, values: Floats, hessian: Hessian, effort: Effort, threads: int) -> Parts:
    if isinstance(codec, ScalarCodec):
        return _scalar_parts(codec, values, hessian, effort, threads)

    def codewords(block: Block, rows: slice, targets: Floats) -> Arrays:
        assert isinstance(codec, CodebookCodec)
        turns = block.turns(codec.grid.group)
        parts = codec.encode(targets, Hints(searching, normalized(turns.costs)), turns)
        return [codec.decode(parts), parts[DATA]]

    def numbers(block: Block, rows: slice, targets: Floats) -> Arrays:
        """For a type without scales, whose range may end at the largest weight."""
        parts = codec.encode(targets.clip(-peak, peak), Hints(effort))
        return [codec.decode(parts), parts[DATA]]

    peak = kernels.measure.peak(values)
    # The longest search for codewords gains under 1%, which is less than a second round of the usual one does.
    searching = Effort.NORMAL if effort is Effort.MAX else effort
    round_block = codewords if isinstance(codec, CodebookCodec) else numbers
    return {DATA: _sweep(round_block, values, hessian, effort, threads)[1]}


def _sweep(round_block: RoundBlock, values: Floats, hessian: Hessian, effort: Effort, threads: int) -> Arrays:
    weights = torch.from_numpy(values).to(device := hessian.blocks[0].shares.device)
    errors, misses, found = torch.empty_like(weights), [], []
    height = max(_ROWS_PER_THREAD, -(-len(values) // (threads * LANES)) * LANES)
    first, *others = (slice(top, top + height) for top in range(0, len(values), height))

    def in_threads(block: Block, targets: Floats) -> Arrays:
        rest = [pool.submit(round_block, block, rows, targets[rows]) for rows in others]
        return _joined([round_block(block, first, targets[first]), *(each.result() for each in rest)], 0)

    with ThreadPoolExecutor(threads) as pool:
        for block in hessian.blocks:
            own = weights[:, block.columns]
            targets = torch.addmm(own, errors[:, : block.columns.start], block.shares.T)
            found.append(in_threads(block, targets.cpu().numpy()))
            rounded = torch.from_numpy(found[-1][0]).to(device)
            errors[:, block.columns] = own - rounded
            if effort is Effort.MAX:
                misses.append(targets - rounded)
        if misses:
            _revisit(in_threads, found, torch.cat(misses, 1, out=errors), hessian)
    return _joined(found, 1)


def _revisit(
    round_block: Callable[[Block, Floats], Arrays], found: list[Arrays], misses: torch.Tensor, hessian: Hessian
) -> None:
    """Round each block again, now that it can make up for the later ones too. Each row keeps the better result."""
    for block, arrays in zip(hessian.revisits, found, strict=True):
        onward, before = misses[:, block.columns.start :], torch.from_numpy(arrays[0]).clone()
        targets = before + (onward @ block.shares.T).cpu()
        again = round_block(block, targets.numpy())
        old, new = ((targets - each).double() for each in (before, torch.from_numpy(again[0])))
        better = ((old - new) @ block.metric.double() * (old + new)).sum(1).numpy() > 0
        for kept, other in zip(arrays, again, strict=True):
            kept[better] = other[better]
        onward += (before - torch.from_numpy(arrays[0])).to(misses.device) @ block.spread


def _joined(pieces: list[Arrays], axis: int) -> Arrays:
    return [np.concatenate(arrays, axis) for arrays in zip(*pieces, strict=True)]


def _scalar_parts(codec: ScalarCodec, values: Floats, hessian: Hessian, effort: Effort, threads: int) -> Parts:
    quantizer = codec.quantizer

    def choose(weights: Floats, costs: Floats) -> Arrays:
        """Scales, offsets, the two kinds of units, and anchors. What the type has none of has no columns."""
        scale, offset, units = quantizer.choose(weights, Hints(effort, normalized(costs)))
        anchors = _anchors(codec, weights) if quantizer.pinned else None
        found = scale, offset, *((None, None) if units is None else units), anchors
        return [weights[:, :0].copy() if each is None else each.reshape(len(weights), -1) for each in found]

    # A scale for a whole row must be settled before any of the row is rounded.
    row_wide = None if quantizer.group else choose(values, hessian.costs())

    def round_block(block: Block, rows: slice, targets: Floats) -> Arrays:
        turns = block.turns(1)
        *scales, anchors = [each[rows] for each in row_wide] if row_wide else choose(targets, turns.costs)
        anchors = np.ascontiguousarray(anchors[:, block.columns]) if row_wide else anchors
        rounded = kernels.feedback.rounded(quantizer, targets, scales[0], scales[1], anchors, turns)
        return [rounded, *scales]

    rounded, *chosen = _sweep(round_block, values, hessian, effort, threads)
    scale, offset, *units = (each.ravel() for each in (row_wide[:-1] if row_wide else chosen))
    scales = Scales(scale, offset if offset.size else None, np.stack(units) if units[0].size else None)
    return codec.pack(quantizer.round(rounded, scales), scales)


def _anchors(codec: ScalarCodec, values: Floats) -> Floats:
    """Each group's extreme weights, and NaN elsewhere. They get no feedback, so the extreme codes stay in use."""
    groups = values.reshape(-1, codec.quantizer.group or values.shape[1])
    anchors, each = np.full_like(groups, np.nan), np.arange(len(groups))
    two_ends = min(codec.quantizer.levels) == 0
    for extreme in (groups.argmin(1), groups.argmax(1)) if two_ends else (abs(groups).argmax(1),):
        anchors[each, extreme] = groups[each, extreme]
    return anchors
