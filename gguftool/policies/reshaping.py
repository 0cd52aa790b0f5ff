"""Changes to the model itself, made before a policy sees it: --override-kv and --prune-layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gguftool.core import Model
from gguftool.errors import GGUFToolError, about, lookup
from gguftool.metadata import STRUCT_CODES, Value, ValueType
from gguftool.policies.tensors import LAYER, layer_of

_KINDS = {"int": ValueType.U32, "float": ValueType.F32, "bool": ValueType.BOOL, "str": ValueType.STRING}
_INTEGERS = {kind for kind in ValueType if kind.name[0] in "UI"}


def parse_overrides(texts: Sequence[str], model: Model) -> dict[str, Value]:
    """Read each KEY=TYPE:VALUE. An integer keeps the width that its key has, since llama.cpp insists on it."""
    overrides = {}
    for text in texts:
        key, _, typed = text.partition("=")
        kind_name, colon, written = typed.partition(":")
        key = key.strip()
        with about(f"--override-kv {text}"):
            if not key or not colon:
                raise GGUFToolError("write it as KEY=TYPE:VALUE, with the type int, float, bool or str")
            if key.startswith("split."):
                raise GGUFToolError("the split keys are set by the writer. Use --split-max-size or --keep-split")
            overrides[key] = _value(lookup("type", kind_name, _KINDS), written, model.metadata.get(key))
    return overrides


def _value(kind: ValueType, written: str, old: Value | None) -> Value:
    if kind is ValueType.STRING:
        return Value.of(kind, written)
    if kind is ValueType.BOOL:
        return Value.of(kind, lookup("bool", written, {"true": True, "false": False}))
    try:
        number = float(written) if kind is ValueType.F32 else int(written)
    except ValueError:
        raise GGUFToolError(f"{written!r} is not {'a' if kind is ValueType.F32 else 'a whole'} number") from None
    if kind is ValueType.U32 and old and old.type in _INTEGERS:
        kind = old.type
    elif kind is ValueType.U32 and number < 0:
        kind = ValueType.I32
    return Value.of(kind, number)


def prune(model: Model, layers: Sequence[int]) -> tuple[Model, dict[str, str]]:
    """The model without those layers and with the rest renumbered, and each remaining tensor's former name."""
    if not layers:
        return model, {name: name for name in model.tensors}
    present = {layer for name in model.tensors if (layer := layer_of(name)) is not None}
    if absent := sorted(set(layers) - present):
        span = f"its layers are {min(present)} to {max(present)}" if present else "it has no blk.N tensors"
        raise GGUFToolError(f"--prune-layers: the model has no layer {absent[0]}; {span}")
    if present <= set(layers):
        raise GGUFToolError("--prune-layers would remove every layer")

    def remaining(count: int) -> int:
        """How many of the first `count` layers stay."""
        return count - sum(layer < count for layer in set(layers))

    former = {}
    for name in model.tensors:
        layer = layer_of(name)
        if layer not in layers:
            former[name if layer is None else LAYER.sub(f"blk.{remaining(layer)}.", name, count=1)] = name

    prefix, depth = f"{model.get('general.architecture')}.", model.get("{arch}.block_count")
    metadata = dict(model.metadata)
    for key, value in model.metadata.items():
        if key in (f"{prefix}block_count", f"{prefix}leading_dense_block_count") and value.type in _INTEGERS:
            metadata[key] = Value.of(value.type, remaining(value.data))
        elif key.startswith(prefix) and value.item_type in STRUCT_CODES and value.count == depth and _per_layer(key):
            items = [item for layer, item in enumerate(value.data) if layer not in layers]
            metadata[key] = Value.array(value.item_type, items)
    return replace(model, tensors={new: model.tensors[old] for new, old in former.items()}, metadata=metadata), former


def _per_layer(key: str) -> bool:
    """Whether an array as long as the model is deep has an item for each layer, rather than that length by chance."""
    return not key.endswith("dimension_sections")
