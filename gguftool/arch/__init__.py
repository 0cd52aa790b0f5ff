"""Between transformers' names, row orders and side files and llama.cpp's, in both directions. Nothing is written.

`mapping` does the work. It loads the tables and the tokenizer libraries, so it is imported only when needed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gguftool.core import Model


@dataclass(frozen=True)
class Conversion:
    model: Model
    notes: tuple[str, ...] = ()
    """What was left out, and where the other runtime will differ."""
    origins: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """For a checkpoint's tensor, the GGUF's that it comes from, and which of that one's matrices it is."""
