"""The JSON in safetensors headers and in a checkpoint's side files."""

import json
from typing import Any

from gguftool.errors import GGUFToolError


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GGUFToolError(f"not valid JSON: {error}") from None


def parse_object(text: str) -> dict[str, Any]:
    parsed = parse_json(text)
    if not isinstance(parsed, dict):
        raise GGUFToolError("not a JSON object")
    return parsed


def json_bytes(content: object, indent: int | None = 2) -> bytes:
    # A lone surrogate, which UTF-8 cannot hold, comes out as its JSON escape.
    text = json.dumps(content, indent=indent, ensure_ascii=False, separators=None if indent else (",", ":"))
    return text.encode("utf-8", "backslashreplace")
