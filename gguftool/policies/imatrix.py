"""Importance matrices, as llama-imatrix writes them: the mean squared activation that meets each column."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np

from gguftool.containers.gguf_header import MAGIC
from gguftool.containers.gguf_read import read_gguf
from gguftool.core import Floats, Model, Step, Tensor
from gguftool.errors import GGUFToolError, about
from gguftool.metadata import Value, ValueType, to_text
from gguftool.policies.policy import PolicyOptions
from gguftool.policies.tensors import EMBEDDINGS, OUTPUT, counted, listing

_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclass(frozen=True, eq=False)
class Imatrix:
    path: Path
    entries: Mapping[str, Floats]
    """For each weight, a number per column, one expert after another."""
    dataset: str = ""
    chunks: int = 0

    def metadata(self) -> dict[str, Value]:
        """The keys that llama-quantize adds, with bare file names so that the output depends on no folder."""
        values: dict[str, str | int] = {
            "file": self.path.name,
            "dataset": PureWindowsPath(self.dataset).name,
            "entries_count": len(self.entries),
            "chunks_count": self.chunks,
        }
        return {
            f"quantize.imatrix.{key}": Value.of(ValueType.STRING if isinstance(value, str) else ValueType.U32, value)
            for key, value in values.items()
            if value
        }


def read_imatrix(path: Path) -> Imatrix:
    with about(path), path.open("rb") as file:
        legacy = None if file.read(4) == MAGIC else _read_dat(path, file)
    return legacy or _read_gguf(path)


def _read_gguf(path: Path) -> Imatrix:
    model = read_gguf(path)
    names = [name.removesuffix(_SUMS) for name in model.tensors if name.endswith(_SUMS)]
    if not names:
        raise GGUFToolError(f"{path} is a GGUF file but not an imatrix. llama-imatrix makes one")
    entries = {}
    for name in names:
        sums, counts = model.tensors[name + _SUMS], model.tensors.get(name + _COUNTS)
        if counts is None or not counts.size or not sums.size or sums.size % counts.size:
            raise GGUFToolError(f"{path}: the sums for {name} have no matching counts")
        tokens = _whole(counts).reshape(-1, 1)
        by_expert = _whole(sums).reshape(len(tokens), -1)
        # An expert that no token reached has even weights.
        entries[name] = np.divide(by_expert, tokens, out=np.ones_like(by_expert), where=tokens > 0).reshape(-1)
    return Imatrix(path, entries, (model.get("imatrix.datasets") or [""])[0], model.get("imatrix.chunk_count", 0))


def _whole(tensor: Tensor) -> Floats:
    return tensor.values(0, tensor.rows)


def _read_dat(path: Path, file: BinaryIO) -> Imatrix:
    """i32 entries; each a name, i32 calls, and f32 sums; then, optionally, i32 chunks and the dataset's name."""
    size = path.stat().st_size

    def take(length: int) -> bytes:
        if not 0 <= length <= size - file.tell():
            raise GGUFToolError("not an imatrix, or cut short. llama-imatrix makes one")
        return file.read(length)

    def number() -> int:
        return int(struct.unpack("<i", take(4))[0])

    file.seek(0)
    entries = {}
    for _ in range(number()):
        name, calls = to_text(take(number())), number()
        entries[name] = np.frombuffer(take(4 * number()), "<f4") / np.float32(max(calls, 1))
        if not name:
            break
    if not entries or "" in entries:
        raise GGUFToolError("not an imatrix, or an empty one. llama-imatrix makes one")
    if file.tell() == size:
        return Imatrix(path, entries)
    chunks = max(0, number())
    return Imatrix(path, entries, to_text(take(number())), chunks)


def selected(imatrix: Imatrix, options: PolicyOptions) -> Imatrix:
    """The entries that --include-weights or --exclude-weights leaves. Both match any part of a name."""
    parts = [*options.include_weights, *options.exclude_weights]
    for part in parts:
        if not any(part in name for name in imatrix.entries):
            raise GGUFToolError(f"no entry of {imatrix.path} has {part!r} in its name")
    including = bool(options.include_weights)
    entries = {name: row for name, row in imatrix.entries.items() if any(part in name for part in parts) == including}
    return replace(imatrix, entries=entries)


def weighted(
    model: Model, steps: Mapping[str, Step], imatrix: Imatrix, former_names: Mapping[str, str]
) -> tuple[dict[str, Step], list[str]]:
    """The steps with their importance, and a note on how many have one."""
    encoded = [
        n for n, step in steps.items() if step.codec.kind == "quantized" and step.codec != model.tensors[n].codec
    ]
    covered = {}
    for name in encoded:
        tensor, entry = model.tensors[name], imatrix.entries.get(former_names[name])
        needed = tensor.matrices * tensor.shape[-1]
        # Like llama-quantize, pass over an embedding's entry if it is of no use.
        if entry is None or (name in EMBEDDINGS and entry.size != needed):
            continue
        with about(f"{imatrix.path}: the entry for {former_names[name]}"):
            if entry.size != needed:
                raise GGUFToolError(f"it has {entry.size} values, not {needed}. It was made for another model")
            if not (np.isfinite(entry) & (entry >= 0)).all():
                raise GGUFToolError("it holds NaN, infinity or a negative number. --exclude-weights leaves it out")
        covered[name] = replace(steps[name], importance=entry.reshape(tensor.matrices, -1))
    if imatrix.entries and imatrix.entries.keys().isdisjoint(former_names.values()):
        raise GGUFToolError(f"{imatrix.path} names none of the model's tensors. It was made for another model")
    note = f"The imatrix covers {len(covered)} of the {counted(encoded)} to quantize."
    if lacking := [name for name in encoded if name not in covered]:
        usual = " (as is usual)" if set(lacking) <= {OUTPUT, *EMBEDDINGS} else ""
        note += f" It lacks {listing(lacking)}{usual}."
    return {**steps, **covered}, [note]
