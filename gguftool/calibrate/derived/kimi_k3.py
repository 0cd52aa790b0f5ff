"""Kimi K3, from Kimi Linear.

Every few layers it sets its residual stream aside and starts another, and each sublayer reads a weighted mean of them
all. So between layers the hidden states are (chunks, length, streams, columns), and the last stream is the open one.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn


def adapt(whole: Any) -> None:
    config, body = whole.config, whole.model
    for index, layer in enumerate(body.layers):
        layer.forward = partial(_layer, layer, index % config.attn_res_block_size == 0)
        for stem in ("self_attention", "mlp"):
            _add_scorer(layer, stem, config)
        if hasattr(layer.self_attn, "forget_gate"):
            _adapt_delta_attention(layer.self_attn, config)
        elif config.mla_use_output_gate:
            attention = layer.self_attn
            attention.g_proj = nn.Linear(config.hidden_size, attention.o_proj.in_features, bias=False)
            attention.forward = partial(_gated_attention, attention, attention.forward)
        if hasattr(layer.mlp, "experts"):
            _adapt_experts(layer.mlp, config)
        dense = getattr(layer.mlp, "shared_experts", layer.mlp)
        dense.forward = partial(_feed_forward, dense, config)
    _add_scorer(body, "output_attn", config)
    body.norm.register_forward_pre_hook(lambda _, given: _mixed(body, "output_attn", given[0]))


def _add_scorer(owner: nn.Module, stem: str, config: Any) -> None:
    owner.add_module(f"{stem}_res_norm", nn.RMSNorm(config.hidden_size, config.rms_norm_eps))
    owner.add_module(f"{stem}_res_proj", nn.Linear(config.hidden_size, 1, bias=False))


def _mixed(owner: nn.Module, stem: str, streams: torch.Tensor) -> torch.Tensor:
    scores: torch.Tensor = owner.get_submodule(f"{stem}_res_proj")(owner.get_submodule(f"{stem}_res_norm")(streams))
    return (scores.softmax(2) * streams).sum(2)


def _layer(layer: Any, opens_stream: bool, streams: torch.Tensor, **keywords: Any) -> torch.Tensor:
    def added(streams: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([streams[:, :, :-1], streams[:, :, -1:] + outputs[:, :, None]], 2)

    streams = streams[:, :, None] if streams.dim() == 3 else streams
    attended = layer.self_attn(layer.input_layernorm(_mixed(layer, "self_attention", streams)), **keywords)
    attended = attended[0] if isinstance(attended, tuple) else attended
    streams = torch.cat([streams, attended[:, :, None]], 2) if opens_stream else added(streams, attended)
    return added(streams, layer.mlp(layer.post_attention_layernorm(_mixed(layer, "mlp", streams))))


def _adapt_delta_attention(attention: Any, config: Any) -> None:
    """The output gate has full rank, and the decay may have a bound."""
    attention.g_proj = nn.Linear(config.hidden_size, attention.qkv_dim, bias=False)
    attention.g_a_proj, attention.g_b_proj = nn.Identity(), nn.Identity()
    attention.g_b_proj.forward = lambda inputs: attention.g_proj(inputs)
    if bound := config.linear_attn_config.get("gate_lower_bound"):
        attention.forget_gate.forward = partial(_bounded_decay, attention.forget_gate, bound)


def _bounded_decay(gate: Any, bound: float, inputs: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = (gate.f_b_proj(gate.f_a_proj(inputs)) + gate.dt_bias).unflatten(2, (-1, gate.head_dim))
    return bound * torch.sigmoid(logits * gate.A_log.exp())


def _gated_attention(attention: Any, forward: Any, inputs: torch.Tensor, **keywords: Any) -> Any:
    gate = attention.g_proj(inputs).sigmoid()
    with attention.o_proj.register_forward_pre_hook(lambda _, given: given[0] * gate):
        return forward(inputs, **keywords)


def _situ(config: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """SwiGLU with a soft cap on each factor."""

    def capped(values: torch.Tensor, cap: float) -> torch.Tensor:
        return cap * (values / cap).tanh() if cap > 0 else values

    return capped(gate, config.activation_situ_beta) * gate.sigmoid() * capped(up, config.activation_situ_linear_beta)


def _feed_forward(block: Any, config: Any, inputs: torch.Tensor) -> Any:
    return block.down_proj(_situ(config, block.gate_proj(inputs), block.up_proj(inputs)))


def _adapt_experts(block: Any, config: Any) -> None:
    """They work in a narrower space than the router does."""
    hidden, latent = config.hidden_size, config.routed_expert_hidden_size
    block.routed_expert_down_proj = nn.Linear(hidden, latent, bias=False)
    block.routed_expert_norm = nn.RMSNorm(latent, config.rms_norm_eps) if config.latent_moe_use_norm else nn.Identity()
    block.routed_expert_up_proj = nn.Linear(latent, hidden, bias=False)
    block.experts._apply_gate = lambda both: _situ(config, *both.chunk(2, 1))
    block.forward = partial(_mixture, block)


def _mixture(block: Any, inputs: torch.Tensor) -> Any:
    _, shares, chosen = block.gate(inputs)
    routed = block.experts(block.routed_expert_down_proj(inputs).flatten(0, 1), chosen, shares)
    return block.routed_expert_up_proj(block.routed_expert_norm(routed)).view_as(inputs) + block.shared_experts(inputs)
