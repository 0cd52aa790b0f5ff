"""Between transformers' names, row orders and side files and llama.cpp's, in both directions. Nothing is written."""

from gguftool.arch.mapping import Conversion, to_checkpoint, to_gguf

__all__ = ["Conversion", "to_checkpoint", "to_gguf"]
