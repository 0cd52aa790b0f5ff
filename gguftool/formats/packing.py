"""Where the bits of small integers lie in a block. One description gives both the packer and the unpacker."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from gguftool.core import Bytes
from gguftool.formats import kernels

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from gguftool.formats.kernels.bits import Mover


class Slot(NamedTuple):
    """`bits` bits of a block's `value`-th value, from `value_bit` up, lie in its `byte`, from `byte_bit` up."""

    value: int
    value_bit: int
    bits: int
    byte: int
    byte_bit: int


def plane(first_byte: int, values: range, bits: int, span: int, value_bit: int = 0, byte_bit: int = 0) -> list[Slot]:
    """ggml's usual order: `span` values take the lowest bits of `span` bytes, the next `span` the bits above, and
    so on until those bytes are full. For 4 bits, a span of 1 is pairwise, and a span of 16 is Q4_0's two halves.
    """
    slots = []
    for position, index in enumerate(values):
        run, within = divmod(position, span)
        stripe, layer = divmod(run, 8 // bits)
        slots.append(Slot(index, value_bit, bits, first_byte + stripe * span + within, byte_bit + layer * bits))
    return slots


class Packing:
    """The slots of `count` unsigned values in each block of `block_bytes`. Values are stored XOR `flip`.

    The slots come from a function so that listing the types costs nothing.
    """

    def __init__(self, count: int, block_bytes: int, slots: Callable[[], Iterable[Slot]], flip: int = 0) -> None:
        self.count, self.block_bytes, self.slots, self.flip = count, block_bytes, slots, flip

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for another process leaves the compiled kernels behind."""
        return Packing, (self.count, self.block_bytes, self.slots, self.flip)

    @cached_property
    def _packer(self) -> Mover:
        moves = tuple((s.value, s.value_bit, s.byte, s.byte_bit, s.bits) for s in self.slots())
        return kernels.bits.mover(moves, self.count, self.block_bytes, self.flip, 0)

    @cached_property
    def _unpacker(self) -> Mover:
        moves = tuple((s.byte, s.byte_bit, s.value, s.value_bit, s.bits) for s in self.slots())
        return kernels.bits.mover(moves, self.block_bytes, self.count, 0, self.flip)

    def pack(self, values: Bytes, blocks: NDArray[Any]) -> None:
        """Overwrite the bytes of the (contiguous) blocks that hold these values, and no others."""
        assert values.size * self.block_bytes == blocks.nbytes * self.count and blocks.flags.c_contiguous
        self._packer(values.ravel(), blocks.ravel())

    def unpack(self, blocks: NDArray[Any]) -> Bytes:
        """The values as (blocks, count)."""
        import numpy as np

        values = np.empty((blocks.nbytes // self.block_bytes, self.count), np.uint8)
        self._unpacker(blocks.ravel(), values.ravel())
        return values
