"""Tensors whose bytes lie in a file."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from gguftool.core import DATA, Bytes, Codec, Parts, Shape, Tensor
from gguftool.errors import GGUFToolError, about


@dataclass(frozen=True)
class InputFile:
    """A file as it was when its header was read. Each read opens it anew, so threads share no position."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> InputFile:
        with about(path):
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise GGUFToolError("not a regular file")
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def read(self, offset: int, length: int) -> Bytes:
        import numpy as np

        data = np.empty(length, np.uint8)
        with about(self.path), self.path.open("rb") as file:
            file.seek(offset)
            got = file.readinto(data.data)
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise GGUFToolError("the file changed while it was being read")
            if got != length:
                raise GGUFToolError(truncated(offset + length, self.size))
        return data

    def tensor(self, offset: int, shape: Shape, codec: Codec) -> Tensor:
        row_bytes = codec.nbytes(shape) // max(1, codec.rows_of(shape)[0])

        def read(lo: int, hi: int) -> Parts:
            return {DATA: self.read(offset + lo * row_bytes, (hi - lo) * row_bytes).reshape(hi - lo, row_bytes)}

        return Tensor(shape, codec, read)


def truncated(needs: int, has: int) -> str:
    return f"truncated: needs {needs:,} bytes, has {has:,}. Download or copy it again"
