"""What a lone packed file says of itself: its tensors' names in order and, if it came from one, the GGUF's metadata."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguftool.containers.gguf_header import parse_header
from gguftool.containers.gguf_write import gguf_files
from gguftool.containers.json_text import json_bytes, parse_object
from gguftool.containers.packed import GGUF_METADATA_KEY, TENSORS_KEY
from gguftool.containers.packed.nvfp4 import RECIPROCALS_KEY
from gguftool.core import Model
from gguftool.errors import GGUFToolError, about
from gguftool.metadata import Value, ValueType


def record(model: Model, element_types: Mapping[str, str], path: Path) -> dict[str, Value]:
    """The safetensors metadata. Each name maps to its element type in the OpenVINO layout, or else to null."""
    texts = {TENSORS_KEY: json_bytes({name: element_types.get(name) for name in model.tensors}, indent=None).decode()}
    kept = {key: value for key, value in model.metadata.items() if model.naming != "gguf" or key == RECIPROCALS_KEY}
    if model.naming == "gguf":
        typed = {key: value for key, value in model.metadata.items() if key not in kept}
        texts[GGUF_METADATA_KEY] = base64.b64encode(gguf_files(Model({}, typed), path)[0].header).decode()
    return kept | {key: Value.of(ValueType.STRING, text) for key, text in texts.items()}


def recorded_tensors(stored: Model) -> dict[str, Any]:
    with about(TENSORS_KEY):
        return parse_object(stored.get(TENSORS_KEY, "{}"))


def as_recorded(model: Model) -> Model:
    """The unpacked model as it was before it was packed, if it has a record."""
    # A packed tensor comes back as STEM.weight, even if its name had no such ending.
    recorded = recorded_tensors(model)
    sources = {name: name if name in model.tensors else f"{name}.weight" for name in recorded}
    tensors = {name: model.tensors[source] for name, source in sources.items() if source in model.tensors}
    taken = set(sources.values())
    tensors |= {name: tensor for name, tensor in model.tensors.items() if name not in taken}
    metadata = {key: value for key, value in model.metadata.items() if key not in (TENSORS_KEY, GGUF_METADATA_KEY)}
    if GGUF_METADATA_KEY not in model.metadata:
        return replace(model, tensors=tensors, metadata=metadata)
    with about(GGUF_METADATA_KEY):
        try:
            header = base64.b64decode(model.get(GGUF_METADATA_KEY))
        except ValueError:
            raise GGUFToolError("not base64") from None
        typed = parse_header(io.BytesIO(header), len(header)).metadata
    typed |= {key: value for key, value in metadata.items() if key == RECIPROCALS_KEY}
    return Model(tensors, typed, sources=model.sources)
