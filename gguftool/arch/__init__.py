"""Between transformers' names, row orders and side files and llama.cpp's, in both directions. Nothing is written."""

from gguftool.arch.mapping import Conversion, architecture_of, to_checkpoint, to_gguf

__all__ = ["Conversion", "architecture_of", "to_checkpoint", "to_gguf"]
