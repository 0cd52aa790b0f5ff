"""Parse a GGUF header.

    "GGUF" | u32 version | u64 tensors | u64 keys
    per key:    string key | u32 type | value
    per tensor: string name | u32 rank | u64 sizes, columns first | u32 type | u64 offset into the data
    padding to the alignment | data
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import BinaryIO

from gguftool.containers.stored import truncated
from gguftool.core import Shape
from gguftool.errors import GGUFToolError
from gguftool.metadata import ARRAY_HEAD, LENGTH, STRUCT_CODES, Value, ValueType, to_text

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
_READ_AHEAD = 1 << 20
_MAX_NESTING = 16


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: Shape
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Value]
    entries: list[TensorEntry]
    data_start: int


def alignment_of(value: Value | None) -> int:
    if value is None:
        return 32
    if value.type is not ValueType.U32 or value.data == 0:
        raise GGUFToolError(f"{ALIGNMENT_KEY} must be a u32 above 0")
    return int(value.data)


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def parse_header(file: BinaryIO, size: int) -> Header:
    """Read the header from the start of a file of `size` bytes."""
    cursor = _Cursor(file, size)
    if cursor.take(4) != MAGIC:
        raise GGUFToolError("not a GGUF file")
    version, tensor_count, key_count = cursor.numbers("IQQ")
    if version not in (2, 3):
        raise GGUFToolError(f"GGUF version {version} is not supported; gguftool reads versions 2 and 3")
    metadata: dict[str, Value] = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise GGUFToolError(f"the metadata key {key} appears twice")
        metadata[key] = cursor.value()
    entries = []
    for _ in range(tensor_count):
        name = cursor.string()
        *sizes, type_id, offset = cursor.numbers(f"{cursor.numbers('I')[0]}QIQ")
        entries.append(TensorEntry(name, tuple(reversed(sizes)), type_id, offset))
    return Header(version, metadata, entries, padded(cursor.at, alignment_of(metadata.get(ALIGNMENT_KEY))))


class _Cursor:
    """A position in the part of the file that has been read so far."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.size = file, size
        self.buffer = bytearray()
        self.at = 0

    def need(self, end: int) -> None:
        if end > self.size:
            raise GGUFToolError(truncated(end, self.size))
        if end > len(self.buffer):
            self.buffer += self.file.read(end - len(self.buffer) + _READ_AHEAD)

    def take(self, length: int) -> bytes:
        start, self.at = self.at, self.at + length
        self.need(self.at)
        return bytes(self.buffer[start : self.at])

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def string(self) -> str:
        return to_text(self.take(self.numbers("Q")[0]))

    def value(self) -> Value:
        kind = _value_type(self.numbers("I")[0])
        start = self.at
        self.skip(kind, 1, depth=0)
        self.need(self.at)
        return Value(kind, bytes(memoryview(self.buffer)[start : self.at]))

    def skip(self, kind: ValueType, count: int, depth: int) -> None:
        if kind is ValueType.STRING:
            self.skip_strings(count)
        elif kind is not ValueType.ARRAY:
            self.at += count * struct.calcsize(STRUCT_CODES[kind])
        elif depth == _MAX_NESTING:
            raise GGUFToolError(f"metadata arrays are nested more than {_MAX_NESTING} deep")
        else:
            for _ in range(count):
                item_type, length = ARRAY_HEAD.unpack(self.take(ARRAY_HEAD.size))
                self.skip(_value_type(item_type), length, depth + 1)

    def skip_strings(self, count: int) -> None:
        """Opening a file is mostly this loop, over the vocabulary; running off the buffer is what refills it."""
        at, buffer, length_at = self.at, self.buffer, LENGTH.unpack_from
        for _ in range(count):
            try:
                at += 8 + length_at(buffer, at)[0]
            except (struct.error, OverflowError):
                self.need(at + 8)
                at += 8 + length_at(buffer, at)[0]
        self.at = at


def _value_type(number: int) -> ValueType:
    try:
        return ValueType(number)
    except ValueError:
        raise GGUFToolError(f"the header is corrupt: {number} is not a metadata type") from None
