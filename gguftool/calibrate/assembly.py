"""Build transformers' model for a GGUF, with modules that read the GGUF's tensors in place of its weights."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Chunk, Concatenate, WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from gguftool.arch import MappingOptions, roles
from gguftool.arch.mapping import architecture_of_gguf, to_checkpoint
from gguftool.arch.transforms import cast, split
from gguftool.calibrate.derived import DERIVED, Derivation
from gguftool.calibrate.matrices import SERIAL, Composition, Matrix, Tracer
from gguftool.calibrate.modules import Experts, Projection, Reader, look_up_lazily
from gguftool.containers.checkpoint.reader import CONFIG
from gguftool.core import Tensor
from gguftool.core.errors import GGUFToolError
from gguftool.core.messages import some_of
from gguftool.tensors import views

_TEXT_ONLY = MappingOptions(mmproj=False, mtp=False)
_WAY_OUT = "If llama-imatrix runs it, pass its result as --imatrix"


@dataclass(frozen=True)
class Assembly:
    whole: Any
    """With its head, and with the towers of a multimodal model, which have no weights."""
    body_path: str
    """The module that takes tokens to the last hidden states. Of an encoder and a decoder, it is the encoder."""
    layers: list[nn.Module]
    head: Matrix | None
    files: Mapping[str, bytes | Path]


def assemble(reader: Reader) -> Assembly:
    """The caller still has to supply the token embedding's rows."""
    model = reader.model
    architecture, table_config = architecture_of_gguf(model)
    if architecture.cannot_run:
        raise GGUFToolError(f"gguftool cannot run {architecture.gguf} on text, because {architecture.cannot_run}")
    checkpoint = to_checkpoint(model, _TEXT_ONLY).model
    derivation = DERIVED.get(architecture.gguf, Derivation())
    whole = _without_weights(json.loads(bytes(checkpoint.files[CONFIG])), derivation, reader.device)
    depth = table_config[architecture.key_for("block_count")]
    tracer = Tracer(model)
    weights, traced = (
        _as_loaded(each.tensors, whole) for each in (checkpoint, to_checkpoint(tracer.model, _TEXT_ONLY).model)
    )

    stack = _stack_of(whole, depth)
    body_path = stack
    while not isinstance(whole.get_submodule(body_path), transformers.PreTrainedModel):
        body_path = body_path.rpartition(".")[0]
    body, layers = whole.get_submodule(body_path), list(whole.get_submodule(stack))
    # A model that left out a matrix would run, and be another model.
    idle = "|".join(["^$", *(body._keys_to_ignore_on_load_unexpected or ())])
    absent = sorted(traced.keys() - whole.state_dict().keys())
    if unplaced := [name for name in absent if traced[name].codec == SERIAL and not re.search(idle, name)]:
        raise GGUFToolError(f"transformers' model of it has no place for {some_of(unplaced)}. {_WAY_OUT}")
    for index, layer in enumerate(layers):
        for block in [module for module in layer.modules() if hasattr(module, "experts")]:
            block.experts = Experts(reader, index, block.experts)

    predicts = architecture.head and model.get("{arch}.attention.causal") is not False
    head = Matrix(roles.head_of(model.tensors)) if predicts and not whole.config.is_encoder_decoder else None
    if head:
        whole.lm_head = Projection(reader, Composition({head: None}), model.tensors[head.name])
        if bias := weights.get("lm_head.bias"):
            whole.lm_head.bias = reader.read(bias).reshape(-1)
    # BERT's, which no embedding is made with.
    body.pooler = None
    for path, module in list(body.named_modules(prefix=body_path)):
        if module is not body.get_input_embeddings():
            _load(whole, path, reader, weights, traced, tracer)
    return Assembly(whole, body_path, layers, head, checkpoint.files)


def _without_weights(settings: dict[str, Any], derivation: Derivation, device: torch.device) -> Any:
    kind = getattr(transformers, settings["architectures"][0], None)
    if kind is None or settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise GGUFToolError(
            f"transformers {transformers.__version__} has no code for {settings['model_type']}, so gguftool cannot "
            f"run it on text. {_WAY_OUT}"
        )
    if settings.get("activation_function") == "gelu_new":
        settings["activation_function"] = "gelu_pytorch_tanh"  # the same function, in one step instead of eight
    settings |= {"use_cache": False, **derivation.settings}
    config = transformers.AutoConfig.for_model(**settings)
    # The fused attention knows no soft cap.
    attention = "eager" if settings.get("attn_logit_softcapping") else None
    with torch.device("meta"):
        whole = kind._from_config(config, dtype=torch.float32, attn_implementation=attention)
        derivation.adapt(whole)
    whole.eval().requires_grad_(False)
    _fill_buffers(whole, whole, device)
    return whole


def _fill_buffers(module: nn.Module, owner: Any, device: torch.device) -> None:
    """Rope's frequencies and the like, which the nearest model around a module knows how to compute."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    if buffers := {name: torch.empty_like(b, device=device) for name, b in module.named_buffers(recurse=False)}:
        module._buffers.update(buffers)
        owner._init_weights(module)
    for child in module.children():
        _fill_buffers(child, owner, device)


def _stack_of(whole: Any, depth: int) -> str:
    """The path of the list of layers."""
    text = (
        whole.get_encoder() if whole.config.is_encoder_decoder else getattr(whole.base_model, "language_model", whole)
    )
    lists = (module for module in text.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
    stack = next(layers for layers in lists if any(layers[0].children()))
    return str(next(path for path, module in whole.named_modules() if module is stack))


def _as_loaded(tensors: Mapping[str, Tensor], whole: Any) -> dict[str, Tensor]:
    """A checkpoint's tensors but for the experts, renamed, joined and split as transformers does on loading them."""
    conversions, own = get_model_conversion_mapping(whole), whole.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    loaded: dict[str, Tensor] = {}
    sources: dict[str, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, tensor in tensors.items():
        if ".experts." not in name:
            target, pattern = rename_source_key(name, renamings, converters, whole.base_model_prefix, own)
            if name in own and target not in own:
                loaded[name] = tensor
            elif pattern is None:
                loaded[target] = tensor
            else:
                sources[target].append((pattern, tensor))
    for target, parts in sources.items():
        converter = next(each for each in converters if parts[0][0] in each.source_patterns)
        (operation,), targets = converter.operations, converter.target_patterns
        assert isinstance(operation, Chunk | Concatenate) and operation.dim == 0
        pieces = [tensor for _, tensor in sorted(parts, key=lambda part: converter.source_patterns.index(part[0]))]
        joined = views.concat(pieces if len({piece.codec for piece in pieces}) == 1 else list(map(cast, pieces)))
        cut = split(*[joined.shape[0] // len(targets)] * len(targets)).to_gguf([joined]) if targets[1:] else [joined]
        loaded |= {target.replace(targets[0], other): part for other, part in zip(targets, cut, strict=True)}
    return loaded


def _load(
    whole: Any, path: str, reader: Reader, weights: Mapping[str, Tensor], traced: Mapping[str, Tensor], tracer: Tracer
) -> None:
    """Make a module read its matrix on demand. Whatever else it holds is small, and is loaded."""
    module, name = whole.get_submodule(path), f"{path}.weight".lstrip(".")
    held = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    groups = getattr(module, "n_groups", 1)
    is_linear = type(module) in (nn.Linear, Conv1D) or (isinstance(module, nn.Linear) and groups > 1)
    if name in weights and isinstance(module, nn.Embedding):
        look_up_lazily(module, partial(reader.rows_for, table=weights[name]), reader.device)
        del held["weight"]
    elif name in weights and is_linear and (made := tracer.composition(traced[name], isinstance(module, Conv1D))):
        whole.set_submodule(path, module := Projection(reader, made, weights[name], groups))
        del held["weight"]
    for kind, own in held.items():
        if tensor := weights.get(f"{path}.{kind}".lstrip(".")):
            values = reader.read(tensor).reshape(own.shape)
            setattr(module, kind, nn.Parameter(values, False) if isinstance(own, nn.Parameter) else values)
        elif own.is_meta:
            raise GGUFToolError(f"transformers needs {path}.{kind} to run it, which the GGUF lacks. {_WAY_OUT}")
