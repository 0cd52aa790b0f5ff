"""Open whatever the user names as an input."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

from gguftool.containers.gguf_read import read_gguf
from gguftool.containers.gguf_records import interpreted
from gguftool.core import Model

PathLike: TypeAlias = str | os.PathLike[str]


def locate(source: PathLike) -> Path:
    """The local file or folder that an input names."""
    return Path(source)


def open_stored(source: PathLike) -> Model:
    """The model exactly as its files hold it: for hashing, editing and splitting."""
    return read_gguf(locate(source))


def open_model(source: PathLike) -> Model:
    """The model as it is meant: global scales folded into their weights, grids read as their own codecs."""
    return interpreted(open_stored(source))
