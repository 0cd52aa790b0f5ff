"""The vocabulary that every layer shares: Codec, Tensor, Model and Plan. Importing it loads no NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from gguftool.errors import GGUFToolError
from gguftool.metadata import Value

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
"""Row-major, as in NumPy: (experts, rows, columns). GGUF lists the same numbers in reverse."""
Floats: TypeAlias = "NDArray[np.float32]"
Bytes: TypeAlias = "NDArray[np.uint8]"
Parts: TypeAlias = "dict[str, NDArray[Any]]"
"""Encoded rows: named 2-D arrays, each with one row per weight row. Readers must not change them."""
Importance: TypeAlias = "Callable[[int], Floats]"
"""Gives a stacked matrix's column weights, at any scale. It is lazy because a large imatrix is a gigabyte."""

DATA = "data"
"""The part that holds a ggml type's blocks, or plain numbers, as uint8."""
LOSS = "loss"
"""A part that rides along with freshly encoded rows: float64 (squared error, squared norm). It is never stored."""

USUAL_FOOTPRINT = 16
"""Room for a few arrays of float32."""

_WIDEST_ROW = 1 << 22


class Effort(StrEnum):
    FAST = "fast"
    NORMAL = "normal"
    MAX = "max"


@dataclass(frozen=True, eq=False)
class Hints:
    """What an encoder is told beyond the rows in hand."""

    effort: Effort = Effort.NORMAL
    importance: Floats | None = None
    """One positive weight per column, averaging 1."""
    peak: float | None = None
    """The largest magnitude under one global scale, for a codec that `needs_peak`."""
    guessed: bool = False
    """Whether the importance is a guess rather than a measurement, and so worth less searching."""


class Codec:
    """A number format. It knows nothing of tensor names or files, and compares by class and name."""

    name: str
    kind: Literal["float", "integer", "quantized", "unknown"] = "quantized"
    block: int
    """Columns per block: a row's length must be a multiple of it."""
    block_bytes: int
    ggml_id: int | None = None
    """The type that GGUF stores it as; None if GGUF cannot hold it."""
    activation: str | None = None
    """The type that ggml's CPU backend converts activations to, to multiply them with this one."""
    can_decode = True
    can_encode = True
    needs_peak = False

    def fits(self, columns: int) -> bool:
        return columns % self.block == 0

    def nbytes(self, shape: Shape) -> int:
        """Bytes in a file, without padding."""
        return math.prod(shape) // self.block * self.block_bytes

    def packed_nbytes(self, shape: Shape) -> int:
        """Bytes with nothing stored twice: less than `nbytes` for a grid whose scale repeats in several blocks."""
        return self.nbytes(shape)

    def rows_of(self, shape: Shape) -> tuple[int, int]:
        """How a tensor is cut for reading: (rows, weights per row).

        A vector is a column of blocks, so that a bias takes the same row views as its matrix.
        So is a tensor with enormous rows, which bounds the memory that one row needs.
        """
        width = shape[-1] if len(shape) > 1 and 0 < shape[-1] <= _WIDEST_ROW else self.block
        return math.prod(shape) // width, width

    def decode(self, parts: Parts) -> Floats:
        raise GGUFToolError(f"gguftool cannot decode {self.name}")

    def encode(self, values: Floats, hints: Hints) -> Parts:
        """Encode finite, C-contiguous rows. A row's bytes do not depend on the rows beside it."""
        raise GGUFToolError(f"gguftool cannot encode {self.name}")

    def adopt(self, source: Codec) -> Callable[[Parts], Parts] | None:
        """A function that moves `source`'s codes and scales into this format, if it holds them all exactly."""
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and (type(other), other.name) == (type(self), self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Tensor:
    """A lazy tensor. `read(lo, hi)` gives those rows' parts, and may be called from any thread."""

    shape: Shape
    codec: Codec
    read: Callable[[int, int], Parts]
    origin: object = None
    """Tensors with one origin derive row for row from one `views.shared` tensor, and are written side by side."""
    footprint: float = field(default=USUAL_FOOTPRINT, kw_only=True)
    """Bytes of memory that each weight takes while it is read and written. A lighter tensor gets longer chunks."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.codec.nbytes(self.shape)

    @property
    def rows(self) -> int:
        return self.codec.rows_of(self.shape)[0]

    @property
    def width(self) -> int:
        return self.codec.rows_of(self.shape)[1]

    @property
    def matrices(self) -> int:
        """How many matrices are stacked in it: its experts."""
        return math.prod(self.shape[:-2])

    def values(self, lo: int, hi: int) -> Floats:
        return self.codec.decode(self.read(lo, hi))


@dataclass(frozen=True, eq=False)
class Model:
    """Ordered tensors with what describes them."""

    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, Value] = field(default_factory=dict)
    files: Mapping[str, bytes | Path] = field(default_factory=dict)
    """A checkpoint's side files by name: config.json, the tokenizer's."""
    naming: Literal["gguf", "checkpoint"] = "gguf"
    """Whose tensor names and row orders it follows: llama.cpp's or transformers'."""
    sources: tuple[Path, ...] = ()
    """The files that it reads from, which no output may replace."""

    def get(self, key: str, default: Any = None) -> Any:
        """A metadata value, decoded. `{arch}` in the key stands for the model's architecture."""
        if "{arch}" in key:
            key = key.replace("{arch}", str(self.get("general.architecture")))
        return self.metadata[key].data if key in self.metadata else default


@dataclass(frozen=True, eq=False)
class Step:
    """What becomes of one tensor, and why."""

    codec: Codec
    reason: str
    importance: Importance | None = None
    peak_group: str | None = None
    """Tensors that name the same group share one global scale."""
    guessed: bool = False
    """Whether the importance was guessed from the weights. Fast effort does without a guess."""
    then: Codec | None = None
    """A codec that the codes and scales move into afterwards, for a container that cannot hold `codec`."""

    @property
    def final_codec(self) -> Codec:
        return self.then or self.codec


@dataclass(frozen=True, eq=False)
class Plan:
    """A model, with the metadata it will be saved with, and a step for each of its tensors."""

    model: Model
    steps: Mapping[str, Step]
    notes: tuple[str, ...] = ()
    """Sentences for the user about the plan as a whole."""
