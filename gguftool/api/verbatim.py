"""Open a model's bytes without reading any meaning into them, for the commands that hash or copy it."""

from __future__ import annotations

from gguftool.containers.gguf_read import verbatim
from gguftool.containers.source import Headers, PathLike, open_headers
from gguftool.core import Model
from gguftool.errors import GGUFToolError


def verbatim_model(headers: Headers) -> Model:
    """As `open_stored` gives it, except that retired types keep their bytes."""
    if damage := headers.damage():
        raise GGUFToolError(damage)
    return verbatim(headers.gguf) if headers.gguf else headers.model()


def open_gguf(source: PathLike) -> Model:
    headers = open_headers(source)
    if not headers.gguf:
        raise GGUFToolError(f"{source} is not GGUF. Make one of it with `gguftool convert`")
    return verbatim_model(headers)
