"""Nomic Embed v2, from Nomic's dense BERT: it has biases, no gates, and experts in every nth layer."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import nn


def adapt(whole: Any) -> None:
    config = whole.config
    hidden, width = config.hidden_size, config.intermediate_size
    for index, layer in enumerate(whole.layers):
        for letter in "qkvo":
            setattr(layer.self_attn, f"{letter}_proj", nn.Linear(hidden, hidden))
        if index % config.moe_every_n_layers == 1:
            layer.mlp = _Mixture(config)
        else:
            steps = OrderedDict(fc1=nn.Linear(hidden, width), act_fn=nn.GELU(), down_proj=nn.Linear(width, hidden))
            layer.mlp = nn.Sequential(steps)


class _Mixture(nn.Module):
    """As in llama.cpp, no bias follows the experts."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.used = config.moe_top_k
        self.router = nn.Sequential(OrderedDict(layer=nn.Linear(config.hidden_size, config.num_experts, bias=False)))
        self.experts: nn.Module = nn.ModuleDict({"act_fn": nn.GELU()})

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        inputs = hidden.flatten(0, -2)
        shares, chosen = self.router(inputs).softmax(1).topk(self.used)
        outputs: torch.Tensor = self.experts(inputs, chosen, shares)
        return outputs.view_as(hidden)
