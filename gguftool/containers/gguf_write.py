"""Lay a model out as GGUF version 3."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from pathlib import Path

from gguftool.containers.gguf_header import ALIGNMENT_KEY, MAGIC, alignment_of, padded
from gguftool.containers.output import OutputFile, Placement
from gguftool.core import Model, Tensor
from gguftool.errors import GGUFToolError
from gguftool.metadata import Value, pack_string


def gguf_files(model: Model, path: Path) -> list[OutputFile]:
    """The files for a model in its stored form (see `gguf_records.stored_form`)."""
    return [_gguf_file(model.tensors, model.metadata, path)]


def _gguf_file(tensors: Mapping[str, Tensor], metadata: Mapping[str, Value], path: Path) -> OutputFile:
    alignment = alignment_of(metadata.get(ALIGNMENT_KEY))
    head = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        head += [pack_string(key), struct.pack("<I", value.type), value.raw]
    offsets, end = {}, 0
    for name, tensor in tensors.items():
        if tensor.codec.ggml_id is None:
            raise GGUFToolError(f"{name}: GGUF has no type that holds {tensor.codec}")
        rank = len(tensor.shape)
        head += [pack_string(name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.codec.ggml_id, end)]
        offsets[name] = end
        end += padded(tensor.nbytes, alignment)
    header = b"".join(head)
    start = padded(len(header), alignment)
    placements = [Placement(name, tensor, start + offsets[name]) for name, tensor in tensors.items()]
    return OutputFile(path, header, start + end, placements)
