"""Inspect, convert and requantize model weights. Each command is a function here."""

from importlib import import_module
from typing import TYPE_CHECKING

from gguftool.errors import GGUFToolError

if TYPE_CHECKING:
    from gguftool.api.types import list_types as list_types

# Loaded on first use, so that a command pays only for its own imports.
_MODULES = {
    "check": "check",
    "convert": "convert",
    "dequant": "dequant",
    "diff": "diff",
    "edit": "edit",
    "eval": "eval",
    "hash": "hash",
    "imatrix": "imatrix",
    "inspect": "inspect",
    "list_policies": "policies",
    "list_types": "types",
    "merge": "split",
    "repack_nvfp4": "repack",
    "requant": "requant",
    "split": "split",
    "verify": "verify",
}

__all__ = ["GGUFToolError"]
__all__ += _MODULES


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'gguftool' has no attribute {name!r}")
    return getattr(import_module(f"gguftool.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
