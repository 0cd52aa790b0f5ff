"""What a weight's name says about how vLLM and transformers hold it. The names are a checkpoint's or a GGUF's."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gguftool.containers.packed.parts import stem_of
from gguftool.core import Model, Tensor

HEAD = "lm_head"
_TABLES = re.compile(r"embed|_embd|token_types|(^|\.)(wte|wpe|shared)\.weight$")
# Routers are plain parameters, and GPT-2's layers are transposed convolutions.
_NOT_LINEAR = re.compile(r"\.(gate|router|ffn_gate_inp|attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.weight$")
_EXPERT = re.compile(r"(?P<layer>.*\.experts)\.\d+\.")
_FUSED = {
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
    r"\.w[13]\.": ".w13.",
    r"\.(q_a_proj|kv_a_proj_with_mqa)\.": ".fused_qkv_a_proj.",
}


def is_table(name: str) -> bool:
    return bool(_TABLES.search(name))


def is_linear(name: str, tensor: Tensor) -> bool:
    """Whether a checkpoint's tensor is the weight of a module that its runtimes can hold packed."""
    return len(tensor.shape) == 2 and name.endswith(".weight") and not (is_table(name) or _NOT_LINEAR.search(name))


def is_expert(name: str) -> bool:
    return bool(_EXPERT.match(name))


def fused_name(name: str) -> str:
    """The matrix that vLLM makes this one a part of."""
    for pattern, fused in _FUSED.items():
        name = re.sub(pattern, fused, name)
    return name


def scheme_group(name: str) -> str:
    """Weights with the same group need one scheme: those that are fused, and a layer's experts."""
    return expert["layer"] if (expert := _EXPERT.match(name)) else fused_name(name)


def targets(names: Iterable[str]) -> list[str]:
    """How a compressed-tensors config names these weights. Runtimes rename experts, so those go by their layer."""
    patterns = ((name, _EXPERT.match(name)) for name in names)
    return list(dict.fromkeys(rf"re:{re.escape(p['layer'])}\..*" if p else stem_of(name) for name, p in patterns))


def unpacked_modules(model: Model, packed: Iterable[str]) -> list[str]:
    """The weights that a runtime might expect to find packed. A tied head is one, though it is not stored."""
    taken = set(packed)
    matrices = [name for name, t in model.tensors.items() if len(t.shape) == 2 and name.endswith(".weight")]
    return [name for name in dict.fromkeys([f"{HEAD}.weight", *matrices]) if name not in taken and not is_table(name)]
