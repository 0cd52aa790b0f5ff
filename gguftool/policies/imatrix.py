"""Importance matrices, as llama-imatrix writes them: the mean squared activation that meets each column."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import SEEK_CUR
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from gguftool.arch import roles
from gguftool.containers.gguf.header import MAGIC
from gguftool.containers.gguf.reader import read_gguf
from gguftool.containers.input_file import InputFile
from gguftool.core import Floats, Model, Step, Tensor
from gguftool.core.errors import GGUFToolError, about
from gguftool.core.messages import Detail, counted, listing
from gguftool.core.metadata import Value, ValueType, to_text
from gguftool.formats.plain import F32
from gguftool.policies.policy import PolicyOptions
from gguftool.policies.sensitivity import INPUT_BLOCKS, Sensitivity, with_fisher
from gguftool.tensors import views

_SUMS, _COUNTS = ".in_sum2", ".counts"
# gguftool's own additions, which llama.cpp passes over: a `Sensitivity` of each matrix.
_COLUMNS, _ROWS, _INPUTS = ".fisher_columns", ".fisher_rows", ".fisher_inputs"

_LONGEST_NAME = 63


@dataclass(frozen=True, eq=False)
class Entry:
    """One weight's sums of squares, a number per column, one expert after another. They stay in the file."""

    sums: Tensor
    counts: Floats
    """What to divide by: one number for each expert, or one for all."""
    fisher: Tensor | None = None
    """The columns of its `Sensitivity`, if the file has them."""

    def row(self, columns: int, matrix: int) -> Floats:
        count = self.counts[matrix * columns * len(self.counts) // self.sums.size]
        sums = views.flat_values(self.sums, matrix * columns, (matrix + 1) * columns)
        # An expert that no token reached has even weights.
        means = sums / count if count > 0 else np.ones_like(sums)
        return with_fisher(means, views.flat_values(self.fisher, 0, columns)) if self.fisher else means


@dataclass(frozen=True, eq=False)
class Imatrix:
    path: Path
    entries: Mapping[str, Entry]
    dataset: str = ""
    chunks: int = 0
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """All that the file holds."""

    def metadata(self, options: PolicyOptions) -> dict[str, Value]:
        """The keys that llama-quantize adds, with bare file names so that the output depends on no folder."""
        values: dict[str, str | int] = {
            "file": self.path.name,
            "dataset": PureWindowsPath(self.dataset).name,
            "entries_count": sum(is_selected([name], options) for name in self.entries),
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
        raise GGUFToolError(f"{path} is a GGUF file but not an imatrix. `gguftool imatrix` makes one")
    entries = {}
    for name in names:
        sums, counts = model.tensors[name + _SUMS], model.tensors.get(name + _COUNTS)
        if counts is None or not counts.size or not sums.size or sums.size % counts.size:
            raise GGUFToolError(f"{path}: the sums for {name} have no matching counts")
        # That of stacked experts is a sum over them all, and suits none.
        fisher = each if (each := model.tensors.get(name + _COLUMNS)) and each.size == sums.size else None
        entries[name] = Entry(sums, counts.values(0, counts.rows).reshape(-1), fisher)
    match model.get("imatrix.datasets") or [""], model.get("imatrix.chunk_count", 0):
        case [str(dataset), *_], int(chunks):
            return Imatrix(path, entries, dataset, chunks, model.tensors)
    raise GGUFToolError(f"{path}: imatrix.datasets must be strings, and imatrix.chunk_count an integer")


def _read_dat(path: Path, file: BinaryIO) -> Imatrix:
    """i32 entries; each a name, i32 calls, and f32 sums; then, optionally, i32 chunks and the dataset's name."""
    stored = InputFile.at(path)

    def present(length: int) -> int:
        if not 0 <= length <= stored.size - file.tell():
            raise GGUFToolError("not an imatrix, or cut short. `gguftool imatrix` makes one")
        return length

    def take(length: int) -> bytes:
        return file.read(present(length))

    def number() -> int:
        return int(struct.unpack("<i", take(4))[0])

    file.seek(0)
    entries = {}
    for _ in range(number()):
        name, calls, count = to_text(take(number())), number(), number()
        entries[name] = Entry(stored.tensor(file.tell(), (count,), F32), np.array([max(calls, 1)], np.float32))
        file.seek(present(4 * count), SEEK_CUR)
        if not name:
            break
    if not entries or "" in entries:
        raise GGUFToolError("not an imatrix, or an empty one. `gguftool imatrix` makes one")
    if file.tell() == stored.size:
        return Imatrix(path, entries)
    chunks = max(0, number())
    return Imatrix(path, entries, to_text(take(number())), chunks)


def imatrix_model(
    sums: Mapping[str, tuple[NDArray[np.float64], NDArray[np.float64]]],
    dataset: str,
    chunks: int,
    chunk_size: int,
    sensitivities: Mapping[str, Sensitivity] | None = None,
) -> Model:
    """What an imatrix file holds. Each weight has its sums of squares and its counts, with a row for each expert."""
    tensors = {
        name + suffix: views.constant(array.astype(np.float32), F32)
        for name in sorted(sums)
        for suffix, array in zip((_SUMS, _COUNTS), sums[name], strict=True)
    }
    for name, sensitivity in sorted((sensitivities or {}).items()):
        for suffix, array in (
            (_COLUMNS, sensitivity.columns),
            (_ROWS, sensitivity.rows),
            (_INPUTS, sensitivity.inputs),
        ):
            # ggml refuses a whole file for one name that is too long.
            if array is not None and len(name + suffix) <= _LONGEST_NAME:
                tensors[name + suffix] = views.constant(array, F32)
    metadata = {
        "general.type": Value.of(ValueType.STRING, "imatrix"),
        "imatrix.datasets": Value.array(ValueType.STRING, [dataset]),
        "imatrix.chunk_count": Value.of(ValueType.U32, chunks),
        "imatrix.chunk_size": Value.of(ValueType.U32, chunk_size),
    }
    return Model(tensors, metadata)


def entries_for(imatrix: Imatrix, former_names: Mapping[str, str], options: PolicyOptions) -> dict[str, Entry]:
    """The entry for each tensor that has one, by its name after pruning. `former_names` gives its name before.

    A matrix without its own takes that of another with the same input, such as the same one fused with its neighbour.
    """
    by_input = {roles.parse(name).fused: name for name in imatrix.entries}
    # For each tensor: its own name in the model that was measured, and that of the entry which serves it.
    found = {
        name: (former, entry)
        for name, former in former_names.items()
        if (parsed := roles.parse(former)).ending == "weight" or former in imatrix.entries
        if (entry := former if former in imatrix.entries else by_input.get(parsed.fused))
    }
    if not found:
        raise GGUFToolError(f"{imatrix.path} names none of the model's tensors. It was made for another model")
    for part in (*options.include_weights, *options.exclude_weights):
        if not any(part in name for name in (*imatrix.entries, *(former for former, _ in found.values()))):
            raise GGUFToolError(f"no entry of {imatrix.path} has {part!r} in its name")
    return {name: imatrix.entries[names[1]] for name, names in found.items() if is_selected(names, options)}


def sensitivities_for(
    imatrix: Imatrix, model: Model, former_names: Mapping[str, str], options: PolicyOptions
) -> dict[str, Sensitivity]:
    """Those that `gguftool imatrix` has added, by the tensors' names after pruning."""

    def vector(name: str, size: int) -> Floats | None:
        if (tensor := imatrix.tensors.get(name)) is None:
            return None
        values = tensor.values(0, tensor.rows).reshape(-1)
        if len(values) != size or not (np.isfinite(values) & (values >= 0)).all():
            raise GGUFToolError(f"{imatrix.path}: {name} is damaged, or was made for another model")
        return values

    found = {}
    for name, former in former_names.items():
        tensor = model.tensors[name]
        if is_selected([former], options) and (columns := vector(former + _COLUMNS, tensor.width)) is not None:
            rows, inputs = vector(former + _ROWS, tensor.rows), vector(former + _INPUTS, len(INPUT_BLOCKS))
            found[name] = Sensitivity(columns, rows, inputs)
    return found


def is_selected(names: Sequence[str], options: PolicyOptions) -> bool:
    """Whether --include-weights or --exclude-weights leaves the entry. Both match any part of a name."""
    parts = (*options.include_weights, *options.exclude_weights)
    return any(part in name for part in parts for name in names) == bool(options.include_weights)


def with_importance(model: Model, steps: Mapping[str, Step], entries: Mapping[str, Entry]) -> dict[str, Step]:
    """The steps, with the imatrix's importance for each tensor that is quantized and has an entry."""
    weighted = dict(steps)
    for name, entry in entries.items():
        tensor = model.tensors[name]
        needed = tensor.matrices * tensor.columns
        # Like llama-quantize, pass over an embedding's entry if it is of no use.
        if not steps[name].quantizes(tensor) or (roles.role_of(name) in roles.EMBEDDINGS and entry.sums.size != needed):
            continue
        with about(f"the imatrix's entry for {name}"):
            if entry.sums.size != needed:
                raise GGUFToolError(f"it has {entry.sums.size} values, not {needed}. It was made for another model")
            stored = (each.values(0, each.rows) for each in (entry.sums, entry.fisher) if each)
            if not all((np.isfinite(values) & (values >= 0)).all() for values in stored):
                raise GGUFToolError("it holds NaN, infinity or a negative number. --exclude-weights leaves it out")
        weighted[name] = replace(steps[name], importance=partial(entry.row, tensor.columns))
    return weighted


def coverage(model: Model, steps: Mapping[str, Step], entries: Mapping[str, Entry]) -> str:
    encoded = [name for name, step in steps.items() if step.quantizes(model.tensors[name])]
    lacking = [name for name in encoded if name not in entries or steps[name].guessed or not steps[name].importance]
    note = f"The imatrix covers {len(encoded) - len(lacking)} of the {counted(encoded)} to quantize."
    if all(roles.parse(name).is_embedding_or_output for name in lacking):
        return Detail(note + f" It lacks {listing(lacking)} (as is usual)." * bool(lacking))
    return f"{note} It lacks {listing(lacking)}."
