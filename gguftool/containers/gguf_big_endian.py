"""Read big-endian GGUF: every number in the header is reversed, and so is each multi-byte field of a block."""

from __future__ import annotations

import struct
from dataclasses import replace

from gguftool.core import DATA, Parts, Tensor
from gguftool.errors import GGUFToolError
from gguftool.formats.blocks import BlockCodec
from gguftool.metadata import STRUCT_CODES, ValueType


def swap_value(raw: bytearray, kind: ValueType, count: int = 1, at: int = 0) -> int:
    """Turn well-formed big-endian values little-endian, in place. Return where they end."""
    if kind in STRUCT_CODES:
        width = struct.calcsize("<" + STRUCT_CODES[kind])
        end = at + count * width
        for byte in range(width // 2):
            low, high = slice(at + byte, end, width), slice(at + width - 1 - byte, end, width)
            raw[low], raw[high] = raw[high], raw[low]
        return end
    for _ in range(count):
        if kind is ValueType.STRING:
            (length,) = struct.unpack_from(">Q", raw, at)
            struct.pack_into("<Q", raw, at, length)
            at += 8 + length
        else:
            item_type, length = struct.unpack_from(">IQ", raw, at)
            struct.pack_into("<IQ", raw, at, item_type, length)
            at = swap_value(raw, ValueType(item_type), length, at + 12)
    return at


def swapped(tensor: Tensor) -> Tensor:
    """The little-endian tensor that a big-endian one stands for."""
    codec = tensor.codec

    def read(lo: int, hi: int) -> Parts:
        if not isinstance(codec, BlockCodec):
            raise GGUFToolError(f"the file is big-endian, and gguftool does not know which bytes of {codec} to swap")
        data = tensor.read(lo, hi)[DATA]
        return {DATA: data.view(codec.layout.dtype).byteswap().view("u1")}

    return replace(tensor, read=read)
