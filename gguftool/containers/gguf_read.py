"""Open a GGUF file, or all the shards of one, as it is stored."""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path

from gguftool import formats
from gguftool.containers.gguf_header import Header, parse_header
from gguftool.containers.stored import InputFile, truncated
from gguftool.core import Model, Tensor
from gguftool.errors import GGUFToolError, about

SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class Shard:
    """One file. Its header is whole; its data may be cut short."""

    file: InputFile
    header: Header
    tensors: dict[str, Tensor]

    @property
    def needed_size(self) -> int:
        ends = (entry.offset + self.tensors[entry.name].nbytes for entry in self.header.entries)
        return max((self.header.data_start + end for end in ends), default=0)


def shard_path(stem: Path, index: int, count: int) -> Path:
    return stem.with_name(f"{stem.name}-{index + 1:05}-of-{count:05}.gguf")


def read_shard(path: Path) -> Shard:
    file = InputFile.at(path)
    with about(path), path.open("rb") as stream:
        header = parse_header(stream, file.size)
        return Shard(file, header, _tensors(file, header))


def _tensors(file: InputFile, header: Header) -> dict[str, Tensor]:
    starts = sorted(entry.offset for entry in header.entries)
    tensors = {}
    for entry in header.entries:
        if entry.name in tensors:
            raise GGUFToolError(f"the tensor {entry.name} appears twice")
        codec = formats.by_ggml_id(entry.type_id)
        if codec is None:
            following = bisect_right(starts, entry.offset)
            end = starts[following] if following < len(starts) else file.size - header.data_start
            codec = formats.Opaque(entry.type_id, max(0, end - entry.offset))
        elif not codec.fits(columns := entry.shape[-1] if entry.shape else 1):
            raise GGUFToolError(f"{entry.name} has {columns} columns, but {codec} needs a multiple of {codec.block}")
        tensors[entry.name] = file.tensor(header.data_start + entry.offset, entry.shape, codec)
    return tensors


def read_shards(path: Path) -> list[Shard]:
    """The file at `path` or, if it is a shard, every shard of its model."""
    given = read_shard(path)
    count = given.header.metadata["split.count"].data if "split.count" in given.header.metadata else 1
    if not isinstance(count, int) or count <= 1:
        return [given]
    name = SHARD_NAME.fullmatch(path.name)
    if not name:
        raise GGUFToolError(f"{path} is one of {count} shards, but is not named like NAME-00001-of-{count:05}.gguf")
    paths = [shard_path(path.with_name(name["stem"]), index, count) for index in range(count)]
    if missing := [other.name for other in paths if not other.exists()]:
        raise GGUFToolError(f"{path}: this split model lacks {', '.join(missing)}")
    return [given if other == path else read_shard(other) for other in paths]


def merged(shards: list[Shard]) -> Model:
    """The shards as one model, without the keys that describe the split."""
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        if repeated := tensors.keys() & shard.tensors.keys():
            raise GGUFToolError(f"{shard.file.path}: {min(repeated)} is in an earlier shard too")
        tensors |= shard.tensors
    metadata = {key: value for key, value in shards[0].header.metadata.items() if key not in SPLIT_KEYS}
    return Model(tensors, metadata, sources=tuple(shard.file.path for shard in shards))


def read_gguf(path: Path) -> Model:
    """The whole model as it is stored: sidecars are tensors, and grids are the blocks that carry them."""
    shards = read_shards(path)
    for shard in shards:
        if shard.needed_size > shard.file.size:
            raise GGUFToolError(f"{shard.file.path}: {truncated(shard.needed_size, shard.file.size)}")
    return merged(shards)
