"""Families that are run as a model of transformers' with some modules changed, mostly because it has none for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gguftool.calibrate.derived import kimi_k3, llama4, nomic_moe


class Derivation(NamedTuple):
    settings: Mapping[str, Any] = {}
    """What transformers' config gets in place of the checkpoint's."""
    adapt: Callable[[Any], None] = lambda whole: None
    """Changes the model before it has weights. New modules take the names that a checkpoint has for theirs."""


DERIVED = {
    "kimi-k3": Derivation({"hidden_act": "silu"}, kimi_k3.adapt),
    "llama4": Derivation({}, llama4.adapt),
    "nomic-bert-moe": Derivation({}, nomic_moe.adapt),
}
