"""Llama 4. transformers gives every token to every expert, scaled by a score that is 0 for all but a few."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch


def adapt(whole: Any) -> None:
    for block in whole.modules():
        if hasattr(block, "experts") and hasattr(block, "router"):
            block.forward = partial(_sparsely, block)


def _sparsely(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = hidden.flatten(0, -2)
    scores, logits = block.router(inputs)
    shares, chosen = scores.topk(block.top_k)
    return block.shared_expert(inputs) + block.experts(inputs, chosen, shares, scales_inputs=True), logits
