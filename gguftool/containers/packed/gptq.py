"""GPTQ. Everything is transposed, and packed from the lowest bits up.

qweight I32 [K·bits/32, N] | qzeros I32 [groups, N·bits/32] | scales [groups, N] | g_idx [K], each column's group
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from gguftool.containers.packed.columns import ColumnReader
from gguftool.containers.packed.integers import IntegerWeight, put_integers
from gguftool.containers.packed.parts import SCALE_TYPES, Stored, plain_codec
from gguftool.core import Parts
from gguftool.errors import GGUFToolError
from gguftool.formats.bitfields import unpack_bits
from gguftool.formats.grids import CODES, SCALES, ZEROS

_FORMATS = {"gptq": 1, "gptq_v2": 0}
"""What each adds to a stored zero point."""


def read_gptq(stored: Stored, config: Mapping[str, Any]) -> None:
    given = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    if (name := str(given or "gptq").lower()) not in _FORMATS:
        raise GGUFToolError(f"its GPTQ weights are in the {name} format; gguftool reads {' and '.join(_FORMATS)}")
    weight = partial(_weight, stored, ColumnReader(), _FORMATS[name], stated_group_size(config))
    put_integers(stored, [weight(stem) for stem in stored.stems(".qweight")])


def stated_group_size(config: Mapping[str, Any]) -> int | None:
    size = config.get("group_size")
    return size if isinstance(size, int) and size > 0 else None


def _weight(stored: Stored, reader: ColumnReader, addend: int, group_size: int | None, stem: str) -> IntegerWeight:
    words, zeros = (stored.matrix(f"{stem}.{part}", ["i32"]) for part in ("qweight", "qzeros"))
    rows, groups = words.shape[-1], zeros.rows
    scales = stored.matrix(f"{stem}.scales", SCALE_TYPES, (groups, rows))
    # A config can give single layers other widths, so the shapes decide.
    bits = 32 * zeros.shape[-1] // rows
    if bits not in range(2, 9) or len(words.shape) != 2 or 32 * words.rows % bits:
        raise GGUFToolError(f"{stem}: qweight {list(words.shape)} and qzeros {list(zeros.shape)} are not GPTQ's shapes")
    columns = 32 * words.rows // bits
    index = stored.take(f"{stem}.g_idx", ["i32", "i64"], (columns,)) if f"{stem}.g_idx" in stored.left else None

    def read_codes(lo: int, hi: int) -> Parts:
        return {CODES: unpack_bits(reader.columns(words, lo, hi).view(np.uint8), bits, columns)}

    def read_groups(lo: int, hi: int) -> Parts:
        # A run of 32 zero points fills whole words at any width.
        first, last = lo // 32, -(-hi // 32)
        packed = reader.columns(zeros, first * bits, min(last * bits, zeros.width)).T.copy().view(np.uint8)
        points = unpack_bits(packed, bits, hi - 32 * first)[:, lo - 32 * first :].T.copy()
        # The first format stores z - 1, and so a zero point of 0 as all ones.
        return {SCALES: reader.columns(scales, lo, hi), ZEROS: (points + addend) & ((1 << bits) - 1)}

    layout = (rows, columns), bits, groups, plain_codec(scales), True
    return IntegerWeight(f"{stem}.qweight", f"{stem}.weight", *layout, read_codes, read_groups, group_size, index)
