"""What an output's name decides: its container, and whose tensor names the model must have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from gguftool import arch, formats
from gguftool.api.source import PathLike
from gguftool.api.writing import Container, as_gguf
from gguftool.arch import Conversion
from gguftool.arch.rearrange import cast
from gguftool.containers import checkpoint_read, hub
from gguftool.containers.checkpoint_write import checkpoint_files, main_codec
from gguftool.containers.gguf_shards import whole_path
from gguftool.containers.safetensors_write import CARRIED_PREFIX, safetensors_files
from gguftool.containers.sizes import size_in_bytes
from gguftool.core import Codec, Model, Plan, Step, Tensor
from gguftool.errors import GGUFToolError, about
from gguftool.formats.plain import BF16, F16, F32, Plain
from gguftool.metadata import Value, ValueType
from gguftool.policies import POLICIES
from gguftool.run import Executor

OutputKind: TypeAlias = Literal["gguf", "safetensors", "folder"]

_OTHER_FORMATS = (".bin", ".ckpt", ".ggml", ".npy", ".npz", ".onnx", ".pt", ".pth", ".safetensor")
# For each dtype that GGUF lacks, the smallest of its types that holds every value.
_WIDER = {"bool": "i8", "u8": "i16", "u16": "i32", "u32": "i64", "f8_e4m3": "f16", "f8_e5m2": "f16", "f8_e8m0": "f32"}


def output_kind(path: Path) -> OutputKind:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise GGUFToolError(f"{path}: gguftool writes NAME.gguf, NAME.safetensors or a folder, not {suffix} files")
    return "gguf" if suffix == ".gguf" else "safetensors" if suffix == ".safetensors" else "folder"


def default_output(source: PathLike, ending: str) -> Path:
    """Beside the input, under its name and this ending. For a Hub address, in the current folder."""
    if hub.is_remote(source):
        address = hub.Address.parse(str(source))
        path, folder = Path(address.repo, address.file), Path()
    else:
        path = Path(source)
        path = path.resolve() if path.name in ("", "..") else path
        folder = path.parent
    name = whole_path(path).name
    if shard := checkpoint_read.SHARD_NAME.fullmatch(name):
        name = shard["stem"]
    elif name.lower().endswith((".gguf", ".safetensors", *_OTHER_FORMATS)):
        name = Path(name).stem
    return folder / f"{name}{ending}"


def container_for(path: Path, split_max_size: int | str | None = None) -> Container:
    kind, max_size = output_kind(path), size_in_bytes(split_max_size)
    if kind != "safetensors":
        return partial(as_gguf if kind == "gguf" else checkpoint_files, split_max_size=max_size)
    if max_size:
        raise GGUFToolError(f"{path} is one file. For safetensors in shards, give -o a folder")
    return safetensors_files


def named_for(kind: OutputKind, model: Model, *, raw: bool = False, pre_tokenizer: str | None = None) -> Conversion:
    """The model as that kind of output needs it. A lone safetensors file, like `raw`, keeps the input's names."""
    with about(model.sources[0].parent if model.files else model.sources[0]):
        if kind == "gguf" and model.naming == "checkpoint":
            named = _carried_to_gguf(model) if raw else arch.to_gguf(model, pre_tokenizer)
            return replace(named, model=labelled(named.model, named.model.tensors))
        if kind == "folder" and model.naming == "gguf" and not raw:
            return arch.to_checkpoint(model, pre_tokenizer)
    if pre_tokenizer:
        raise GGUFToolError("--pre-tokenizer applies only between a checkpoint and GGUF. In a GGUF, `edit` can set it")
    return Conversion(model)


def check_before_download(source: PathLike) -> None:
    """Refuse a Hub checkpoint that cannot become a GGUF from its config alone, and not after its weights."""
    if hub.is_remote(source) and isinstance(remote := hub.resolve(str(source)), hub.Remote):
        with about(source):
            if files := remote.config_file():
                arch.architecture_of(Model({}, files=files, naming="checkpoint"))


def _carried_to_gguf(model: Model) -> Conversion:
    tensors, widened = dict(model.tensors), set()
    for name, tensor in model.tensors.items():
        if isinstance(wider := formats.CODECS.get(_WIDER.get(tensor.codec.name, "")), Plain):
            tensors[name] = cast(tensor, wider)
            widened.add(f"GGUF has no {tensor.codec}: those tensors are stored as {wider}, which holds them exactly.")
    metadata = {CARRIED_PREFIX + key: value for key, value in model.metadata.items()}
    return Conversion(Model(tensors, metadata, sources=model.sources), tuple(sorted(widened)))


def labelled(model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """The model with the general.file_type that these tensors call for, if most of their weights are floats."""
    codec = main_codec(tensors.values())
    if codec not in (F32, F16, BF16):
        return model
    file_type = POLICIES[str(codec)].file_type
    assert file_type is not None
    return replace(model, metadata={**model.metadata, "general.file_type": Value.of(ValueType.U32, file_type)})


def narrowed(plan: Plan, codec: Codec | None) -> Plan:
    """A checkpoint usually has one dtype. What GGUF held in F32 takes that dtype again, if no value changes."""
    if codec not in (F16, BF16) or not isinstance(codec, Plain):
        return plan
    tensors, steps = dict(plan.model.tensors), dict(plan.steps)
    for name, tensor in plan.model.tensors.items():
        if tensor.codec == steps[name].codec == F32 and _survives(tensor, codec):
            tensors[name], steps[name] = cast(tensor, codec), Step(codec, "f32 in the input; no value changes")
    return replace(plan, model=replace(plan.model, tensors=tensors), steps=steps)


def _survives(tensor: Tensor, codec: Plain) -> bool:
    chunks = (tensor.values(lo, hi) for lo, hi in Executor(1).chunks(tensor))
    with np.errstate(over="ignore"):
        return all(np.array_equal(values.astype(codec.dtype).astype(np.float32), values) for values in chunks)
