"""Read the columns of matrices that are stored transposed, without reading all of a matrix for each chunk."""

from __future__ import annotations

import mmap
from collections import OrderedDict
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguftool import views
from gguftool.containers.packed.parts import numbers, plain_codec
from gguftool.core import Tensor

_WINDOW_BYTES = 16 << 20
_CACHE_BYTES = 40 << 20
_BAND_BYTES = 1 << 19


class ColumnReader:
    """Keeps the latest windows of columns, transposed. Chunks are worked on in order, so each is made once."""

    def __init__(self) -> None:
        self._windows: OrderedDict[tuple[Tensor, int], NDArray[Any]] = OrderedDict()
        self._lock = Lock()

    def __reduce__(self) -> tuple[type[ColumnReader], tuple[()]]:
        """Another process starts with no windows."""
        return ColumnReader, ()

    def columns(self, matrix: Tensor, lo: int, hi: int) -> NDArray[Any]:
        """Those columns, as rows."""
        span = -(-matrix.width // -(-matrix.nbytes // _WINDOW_BYTES))
        spans = views.by_matrix(lo, hi, span)
        pieces = [self._window(matrix, n * span, span)[left - n * span : right - n * span] for n, left, right in spans]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _window(self, matrix: Tensor, start: int, span: int) -> NDArray[Any]:
        with self._lock:
            if (matrix, start) not in self._windows:
                while sum(window.nbytes for window in self._windows.values()) > _CACHE_BYTES - _WINDOW_BYTES:
                    self._windows.popitem(last=False)
                self._windows[matrix, start] = _transposed(matrix, start, min(start + span, matrix.width))
            self._windows.move_to_end((matrix, start))
            return self._windows[matrix, start]


def _transposed(matrix: Tensor, lo: int, hi: int) -> NDArray[Any]:
    # malloc would keep a freed window for each thread that ever made one.
    memory = mmap.mmap(-1, matrix.codec.nbytes((hi - lo, matrix.rows)))
    window = np.frombuffer(memory, plain_codec(matrix).dtype).reshape(hi - lo, matrix.rows)
    step = max(16, _BAND_BYTES * matrix.rows // matrix.nbytes)
    for top in range(0, matrix.rows, step):
        bottom = min(top + step, matrix.rows)
        window[:, top:bottom] = numbers(matrix, top, bottom)[:, lo:hi].T
    return window
