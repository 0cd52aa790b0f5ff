"""Small integers packed densely along a row, the first in the lowest bits, as every checkpoint format packs them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from gguftool.core import Bytes
from gguftool.formats.packing import Packing, Slot

_RUN = 64


@cache
def _packing(bits: int) -> Packing:
    def slots() -> Iterator[Slot]:
        for value in range(_RUN):
            byte, low = divmod(value * bits, 8)
            yield Slot(value, 0, min(bits, 8 - low), byte, low)
            if low + bits > 8:
                yield Slot(value, 8 - low, low + bits - 8, byte + 1, 0)

    return Packing(_RUN, _RUN * bits // 8, slots)


def _padded(rows: Bytes, multiple: int) -> Bytes:
    missing = -rows.shape[1] % multiple
    return np.pad(rows, ((0, 0), (0, missing))) if missing else np.ascontiguousarray(rows)


def unpack_bits(rows: Bytes, bits: int, count: int) -> Bytes:
    """The first `count` values of each row of bytes."""
    if bits != 8:
        packing = _packing(bits)
        rows = packing.unpack(_padded(rows, packing.block_bytes)).reshape(len(rows), -1)
    return np.ascontiguousarray(rows[:, :count])


def pack_bits(values: Bytes, bits: int, word_bytes: int = 1) -> Bytes:
    """Each row's values as bytes, filled with zeros to a whole word."""
    length = -(-values.shape[1] * bits // (8 * word_bytes)) * word_bytes
    if bits == 8:
        return _padded(values, word_bytes)
    whole = _padded(values, _RUN)
    rows = np.empty((len(whole), whole.shape[1] * bits // 8), np.uint8)
    _packing(bits).pack(whole, rows)
    return rows[:, :length]
