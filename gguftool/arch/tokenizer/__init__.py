"""Tokenizers, between a checkpoint's side files and GGUF metadata. They do not depend on the architecture."""
