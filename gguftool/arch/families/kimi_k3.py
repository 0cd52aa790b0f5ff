"""Kimi K3: Kimi Linear with gated attention, experts in a narrower space, and attention over earlier layers' outputs.

transformers has no class for it. The names are those of Moonshot's own code, whose text model is a `kimi_linear`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gguftool.arch.families import decoder, deepseek, kimi_linear
from gguftool.arch.families.kimi_linear import EXPERT_MATRICES, EXPERTS, KIMI_LINEAR, LINEAR
from gguftool.arch.rows import Row, Rows, module, parameter, under
from gguftool.arch.settings import BOOL, F32, Config, Key, checked, value
from gguftool.arch.tokenizer.vocabulary import Vocabulary
from gguftool.arch.transforms import NEGATIVE_EXP, View, cast, each
from gguftool.core import DATA, Model, Parts, Tensor
from gguftool.core.errors import GGUFToolError
from gguftool.core.messages import Detail
from gguftool.core.metadata import Value
from gguftool.formats import plain
from gguftool.tensors import views

_BOUND = "kda.gate_lower_bound"
_DECAYS, _NO_TEMPLATE = "_a_log_length", "_lacks_chat_template"


def _multiplied(tensors: Sequence[Tensor]) -> list[Tensor]:
    norm, projection = (views.reshape(cast(tensor), (tensor.size,)) for tensor in tensors)

    def read(lo: int, hi: int) -> Parts:
        return {DATA: (norm.values(lo, hi) * projection.values(lo, hi)).view(np.uint8)}

    return [Tensor(norm.shape, plain.F32, read)]


def _factored(tensors: Sequence[Tensor]) -> list[Tensor]:
    size = tensors[0].size
    return [views.constant(np.ones(size, np.float32), plain.F32), views.reshape(cast(tensors[0]), (1, size))]


def _residual_score(config: Config, checkpoint: str, gguf: str) -> Row:
    """Only the product of a norm and a projection counts. It comes back as the projection, under a norm of ones."""
    names, hidden = (f"{checkpoint}_res_norm.weight", f"{checkpoint}_res_proj.weight"), config["hidden_size"]
    view = View(_multiplied, _factored, resizes=True)
    return Row(names, (f"{gguf}_res_score.weight",), (), view, shapes=((hidden,), (1, hidden)))


def _delta_attention(config: Config) -> Rows:
    heads = config["linear_num_heads"]
    unpadded = each(lambda decays: views.take(decays, np.arange(heads), (heads,)), lambda decays: decays)
    yield from kimi_linear.delta_attention(config)
    yield from parameter("A_log", "ssm_a", config.get(_DECAYS, heads), view=NEGATIVE_EXP.then(unpadded))
    yield from module("g_proj", "ssm_g", heads * config["linear_head_dim"], config["hidden_size"])


def _experts(config: Config) -> Rows:
    hidden, latent = config["hidden_size"], config["routed_expert_hidden_size"]
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    _, *narrow = decoder.routed_experts({"hidden_size": latent}, count, width, EXPERTS, EXPERT_MATRICES)
    yield from module(f"{EXPERTS}.gate", "ffn_gate_inp", count, hidden)
    yield from parameter(f"{EXPERTS}.gate.e_score_correction_bias", "exp_probs_b.bias", count)
    yield from module(f"{EXPERTS}.routed_expert_down_proj", "ffn_routed_down", latent, hidden)
    yield from narrow
    if config["latent_moe_use_norm"]:
        yield from module(f"{EXPERTS}.routed_expert_norm", "ffn_routed_norm", latent)
    yield from module(f"{EXPERTS}.routed_expert_up_proj", "ffn_routed_up", hidden, latent)
    yield from decoder.shared_expert(config, f"{EXPERTS}.shared_experts", config["n_shared_experts"] * width)


def _layer(config: Config, index: int) -> Rows:
    yield from decoder.pre_norms(config)
    yield _residual_score(config, "self_attention", "attn")
    yield _residual_score(config, "mlp", "ffn")
    if config["layer_types"][index] == LINEAR:
        yield from under("self_attn.", "", _delta_attention(config))
    else:
        yield from deepseek.latent_attention(config)
        if config["mla_use_output_gate"]:
            values = config["num_attention_heads"] * config["v_head_dim"]
            yield from module("self_attn.g_proj", "attn_gate", values, config["hidden_size"])
    yield from decoder.feed_forward(config) if index < config["first_k_dense_replace"] else _experts(config)


def _prepare(model: Model, config: Config, vocabulary: Vocabulary) -> Config:
    """The published A_log has 128 entries for 96 heads. The runtimes read the first 96."""
    heads = config["linear_num_heads"]
    lengths = (tensor.size for name, tensor in model.tensors.items() if name.endswith(".A_log"))
    return {_DECAYS: max(heads, next(lengths, heads)), _NO_TEMPLATE: not vocabulary.chat_templates}


def _caveats(config: Config) -> Iterator[str]:
    yield from KIMI_LINEAR.caveats(config)
    if config.get(_DECAYS, 0) > (heads := config["linear_num_heads"]):
        yield Detail(f"A_log is padded to {config[_DECAYS]} entries. Those after its {heads} heads are left out.")
    if config.get(_NO_TEMPLATE):
        yield (
            "The GGUF has no chat template, as Moonshot publishes this format only as Python code. "
            "To chat, give llama.cpp its own with --chat-template-file models/templates/Kimi-K3.jinja."
        )


def _more_metadata(config: Config) -> dict[str, Value]:
    metadata, bound = dict(KIMI_LINEAR.more_metadata(config)), config.get("gate_lower_bound")
    if bound is None:
        return metadata
    if not isinstance(bound, int | float) or bound >= 0:
        raise GGUFToolError("gate_lower_bound must be a negative number")
    return metadata | {_BOUND: value(F32, -checked("-gate_lower_bound", -bound, F32))}


def _more_config(model: Model) -> Config:
    def has(stem: str) -> bool:
        return any(name.endswith(f".{stem}.weight") for name in model.tensors)

    config = {**KIMI_LINEAR.more_config(model), "gate_lower_bound": model.get(f"{{arch}}.{_BOUND}")}
    return config | {"mla_use_output_gate": has("attn_gate"), "latent_moe_use_norm": has("ffn_routed_norm")}


KIMI_K3 = replace(
    KIMI_LINEAR,
    gguf="kimi-k3",
    selects=lambda model, config: config.get("hidden_act") == "situ",
    keys=(
        *KIMI_LINEAR.keys,
        Key("routed_expert_hidden_size", "expert_latent_length"),
        Key("attn_res_block_size", "attn_res.block_size"),
        Key("activation_situ_beta", "activation.situ_beta", F32, lambda config: 1.0),
        Key("activation_situ_linear_beta", "activation.situ_linear_beta", F32),
        Key("mla_use_output_gate", None, BOOL, lambda config: False),
        Key("latent_moe_use_norm", None, BOOL, lambda config: False),
    ),
    assumes=kimi_linear.assuming({"hidden_act": "situ", "use_full_rank_gate": True}),
    prepare=_prepare,
    caveats=_caveats,
    more_metadata=_more_metadata,
    more_config=_more_config,
    layer=_layer,
    outside_layers=lambda config: (*decoder.final_norm(config), _residual_score(config, "model.output_attn", "output")),
)
