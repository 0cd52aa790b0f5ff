"""Unpack words that hold four bits of each of eight rows."""

import numpy as np
from numpy.typing import NDArray

from gguftool.core import Bytes
from gguftool.formats.kernels.jit import kernel


@kernel
def to_rows(words: NDArray[np.uint32], shifts: NDArray[np.uint32], skipped: int, rows: Bytes) -> None:
    """Each row of words holds eight rows, whose nibbles lie at these shifts. The first `skipped` are left out."""
    for index in range(len(rows)):
        source, shift, row = words[(skipped + index) // 8], shifts[(skipped + index) % 8], rows[index]
        for column in range(len(row)):
            row[column] = np.uint32(source[column] >> shift) & 0xF
