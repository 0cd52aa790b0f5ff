"""AWQ's GEMM format. Everything is transposed, and a word's nibbles hold rows 0, 2, 4, 6, 1, 3, 5 and 7 of eight.

qweight I32 [K, N/8] | qzeros I32 [groups, N/8] | scales [groups, N]
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gguftool.containers.packed.columns import ColumnReader
from gguftool.containers.packed.gptq import stated_group_size
from gguftool.containers.packed.integers import IntegerWeight, put_integers
from gguftool.containers.packed.parts import SCALE_TYPES, Stored, plain_codec
from gguftool.core import Bytes, Parts, Tensor
from gguftool.errors import GGUFToolError
from gguftool.formats.grids import CODES, SCALES, ZEROS
from gguftool.formats.packing import Packing, Slot

_ROW_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
_RUN = 32
# From a run of words to a run of codes for each of their eight rows.
_WORDS = Packing(
    8 * _RUN,
    4 * _RUN,
    lambda: (
        Slot(row * _RUN + word, 0, 4, 4 * word + nibble // 2, nibble % 2 * 4)
        for word in range(_RUN)
        for nibble, row in enumerate(_ROW_OF_NIBBLE)
    ),
)


def read_awq(stored: Stored, config: Mapping[str, Any]) -> None:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm" or (bits := config.get("bits", 4)) != 4:
        found = f"in the {version} format" if version != "gemm" else f"of {bits} bits"
        raise GGUFToolError(f"its AWQ weights are {found}; gguftool reads the 4-bit gemm format")
    reader = ColumnReader()
    put_integers(stored, [_weight(stored, reader, stated_group_size(config), s) for s in stored.stems(".qweight")])


def _weight(stored: Stored, reader: ColumnReader, group_size: int | None, stem: str) -> IntegerWeight:
    words = stored.matrix(f"{stem}.qweight", ["i32"])
    scales = stored.matrix(f"{stem}.scales", SCALE_TYPES)
    zeros = stored.matrix(f"{stem}.qzeros", ["i32"], (scales.rows, words.width))
    if len(words.shape) != 2 or scales.width != 8 * words.width:
        raise GGUFToolError(f"{stem}: qweight {list(words.shape)} and scales {list(scales.shape)} are not AWQ's shapes")

    def read_codes(lo: int, hi: int) -> Parts:
        return {CODES: _rows(reader, words, lo, hi)}

    def read_groups(lo: int, hi: int) -> Parts:
        return {SCALES: reader.columns(scales, lo, hi), ZEROS: _rows(reader, zeros, lo, hi)}

    layout = (scales.width, words.rows), 4, scales.rows, plain_codec(scales), True
    return IntegerWeight(f"{stem}.qweight", f"{stem}.weight", *layout, read_codes, read_groups, group_size)


def _rows(reader: ColumnReader, packed: Tensor, lo: int, hi: int) -> Bytes:
    words = reader.columns(packed, lo // 8, -(-hi // 8))
    if missing := -packed.rows % _RUN:
        words = np.pad(words, ((0, 0), (0, missing)))
    runs = _WORDS.unpack(words).view(f"V{_RUN}").reshape(len(words), -1, 8)
    rows = runs.swapaxes(1, 2).copy().view(np.uint8).reshape(8 * len(words), -1)
    return np.ascontiguousarray(rows[lo % 8 : lo % 8 + hi - lo, : packed.rows])
