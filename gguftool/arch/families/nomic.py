"""Nomic's embedders: BERT with rope, either with a gated feed-forward block or with experts in every nth layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gguftool.arch.families import bert
from gguftool.arch.rope import Rope
from gguftool.arch.rows import Row, Rows, module, parameter
from gguftool.arch.settings import F32, MOST_LAYERS, Config, Key, checked_list
from gguftool.arch.table import Architecture
from gguftool.arch.tokenizer.vocabulary import Vocabulary
from gguftool.arch.transforms import TRANSPOSED, View, cast, reshaped, split, zeros
from gguftool.core import Model, Tensor
from gguftool.core.errors import GGUFToolError
from gguftool.core.metadata import Value
from gguftool.formats import plain
from gguftool.tensors import views

# transformers' names for the sizes, and those of Nomic's own code, which is all that runs the model with experts.
_SIZES = (
    Key("num_hidden_layers", "block_count", aliases=("n_layer",)),
    Key("max_position_embeddings", "context_length", aliases=("max_trained_positions",)),
    Key("hidden_size", "embedding_length", aliases=("n_embd",)),
    Key("intermediate_size", "feed_forward_length", aliases=("n_inner",)),
    Key("num_attention_heads", "attention.head_count", aliases=("n_head",)),
    Key("layer_norm_eps", "attention.layer_norm_epsilon", F32, aliases=("layer_norm_epsilon",)),
)
_ASSUMED = {
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "is_decoder"), False),
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "scale_attn_weights": True,
}
_BIASES = "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"
_CODE = "nomic-ai/nomic-bert-2048--{}_hf_nomic_bert.NomicBert{}"
_LAYER, _EXPERT_BIAS = "encoder.layers.{}.", "mlp.experts.bias"
_KEPT_BIAS = "gguftool.expert_bias.{}"
# As transformers holds them in memory, and as they are published.
_RENAMES = {
    r"^(nomic_)?bert\.": "",
    r"^layers\.": "encoder.layers.",
    r"^embeddings\.LayerNorm": "emb_ln",
    r"self_attn\.o_proj": "attn.out_proj",
    "up_proj": "fc11",
    "gate_proj": "fc12",
    "down_proj": "fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}


def _rope(config: Config) -> Config:
    found = {"rope_theta": config.get("rope_theta") or config.get("rotary_emb_base")}
    if (factor := config.get("rotary_scaling_factor")) and not config.get("rope_parameters"):
        found["rope_scaling"] = {"rope_type": "dynamic", "factor": factor}
    return found


def _assumes(config: Config, activation: str, biased: bool) -> Config:
    """Both spellings of the sizes must agree, and an exported config then has both."""
    both = {key.aliases[0]: config[key.config] for key in _SIZES if key.gguf != "context_length"}
    head = {"head_dim": config["hidden_size"] // config["num_attention_heads"]}
    return {**_ASSUMED, **both, **head, **dict.fromkeys(_BIASES, biased), "activation_function": activation}


def _config(model: Model) -> Config:
    context = model.get("{arch}.context_length")
    return {
        **bert.encoder_config(model),
        "n_positions": context,
        "max_trained_positions": context,
        "rotary_emb_base": model.get("{arch}.rope.freq_base", 10_000),
        "rotary_scaling_factor": model.get("{arch}.rope.scaling.dynamic_factor"),
    }


def _joined_attention(model: Model, config: Config) -> Model:
    tensors, hidden = dict(model.tensors), config["hidden_size"]
    for stem in (name.removesuffix("self_attn.q_proj.weight") for name in model.tensors):
        names = [f"{stem}self_attn.{letter}_proj.weight" for letter in "qkv"]
        if all(name in tensors and tensors[name].shape == (hidden, hidden) for name in names):
            joined = split(hidden, hidden, hidden).to_checkpoint([tensors.pop(name) for name in names])
            tensors[f"{stem}attn.Wqkv.weight"] = joined[0]
    return replace(model, tensors=tensors)


def _embeddings(config: Config) -> Rows:
    yield from bert.token_types(config)
    yield from module("emb_ln", "token_embd_norm", config["hidden_size"], bias=True)


def _attention_and_norms(config: Config) -> Rows:
    hidden, bias = config["hidden_size"], config["qkv_proj_bias"]
    yield from module("attn.Wqkv", "attn_qkv", 3 * hidden, hidden, bias=bias)
    yield from module("attn.out_proj", "attn_output", hidden, hidden, bias=bias)
    yield from module("norm1", "attn_output_norm", hidden, bias=True)
    yield from module("norm2", "layer_output_norm", hidden, bias=True)


def _gated_layer(config: Config, index: int) -> Rows:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    yield from _attention_and_norms(config)
    yield from module("mlp.fc11", "ffn_up", width, hidden)
    yield from module("mlp.fc12", "ffn_gate", width, hidden)
    yield from module("mlp.fc2", "ffn_down", hidden, width)


def _layer_among_experts(config: Config, index: int) -> Rows:
    hidden, width, count = config["hidden_size"], config["intermediate_size"], config["num_experts"]
    yield from _attention_and_norms(config)
    if index % config["moe_every_n_layers"] != 1:
        yield from module("mlp.fc1", "ffn_up", width, hidden, bias=True)
        yield from module("mlp.fc2", "ffn_down", hidden, width, bias=True)
        return
    flat = count * width, hidden
    stacked = reshaped(flat, (count, width, hidden))
    yield from module("mlp.router.layer", "ffn_gate_inp", count, hidden)
    yield from parameter("mlp.experts.mlp.w1", "ffn_up_exps.weight", *flat, view=stacked)
    yield from parameter("mlp.experts.mlp.w2", "ffn_down_exps.weight", *flat, view=stacked.then(TRANSPOSED))
    view = View(lambda _: [], lambda _: [_kept_bias(config, index)])
    yield Row((_EXPERT_BIAS,), (), (hidden,), view, optional=True)


def _read_biases(model: Model, config: Config, vocabulary: Vocabulary) -> Config:
    """llama.cpp refuses a tensor for the bias that follows the experts, so it is kept in the metadata."""
    layers = range(min(config["num_hidden_layers"], MOST_LAYERS))
    found = {index: model.tensors.get(_LAYER.format(index) + _EXPERT_BIAS) for index in layers}
    wide = {index: cast(bias) for index, bias in found.items() if bias and bias.shape == (config["hidden_size"],)}
    return {"_expert_biases": {index: bias.values(0, bias.rows).ravel().tolist() for index, bias in wide.items()}}


def _stored_biases(model: Model) -> Config:
    keys = {index: key for index in range(MOST_LAYERS) if (key := _KEPT_BIAS.format(index)) in model.metadata}
    return {"_expert_biases": {index: checked_list(key, model.get(key), F32) for index, key in keys.items()}}


def _kept_bias(config: Config, index: int) -> Tensor:
    if (bias := config["_expert_biases"].get(index)) is None:
        return zeros((config["hidden_size"],))
    if len(bias) != config["hidden_size"]:
        raise GGUFToolError(f"{_KEPT_BIAS.format(index)} must hold {config['hidden_size']} numbers")
    return views.constant(np.array(bias, np.float32), plain.F32)


def _bias_caveats(config: Config) -> Iterator[str]:
    if largest := max((abs(number) for bias in config["_expert_biases"].values() for number in bias), default=0):
        yield f"llama.cpp leaves out the bias after its experts (up to {largest:.2g}), so its embeddings differ."


NOMIC = Architecture(
    model_type="nomic_bert",
    class_name="NomicBertModel",
    gguf="nomic-bert",
    keys=(*_SIZES, Key("type_vocab_size", None)),
    defaults={"layer_norm_eps": 1e-12, "type_vocab_size": 2, "max_position_embeddings": 2048},
    normalize=_rope,
    assumes=lambda config: {**_assumes(config, "swiglu", biased=False), "hidden_act": "silu"},
    rope=Rope(theta=1000.0),
    more_metadata=bert.encoder_metadata,
    more_config=_config,
    outside_layers=_embeddings,
    layer=_gated_layer,
    layer_prefix=_LAYER,
    embedding="embeddings.word_embeddings",
    head=None,
    renames=_RENAMES,
    buffers=r"(pooler|cls)\..*|.*\.(inv_freq|position_ids|token_type_ids)",
    tidy=_joined_attention,
)
NOMIC_MOE = replace(
    NOMIC,
    gguf="nomic-bert-moe",
    selects=lambda model, config: bool(config.get("moe_every_n_layers")),
    keys=(
        *NOMIC.keys,
        Key("num_experts", "expert_count"),
        Key("moe_top_k", "expert_used_count"),
        Key("moe_every_n_layers", "moe_every_n_layers"),
    ),
    assumes=lambda config: {
        **_assumes(config, "gelu", biased=True),
        "moe_normalize_expert_weights": False,
        "expert_choice_router": False,
        "num_shared_experts": 0,
        "ffn_div": 1,
    },
    prepare=_read_biases,
    more_metadata=lambda config: {
        **bert.encoder_metadata(config),
        **{_KEPT_BIAS.format(index): Value.array(F32, bias) for index, bias in config["_expert_biases"].items()},
    },
    more_config=lambda model: {
        **_config(model),
        **_stored_biases(model),
        "auto_map": {
            "AutoConfig": _CODE.format("configuration", "Config"),
            "AutoModel": _CODE.format("modeling", "Model"),
        },
    },
    caveats=_bias_caveats,
    layer=_layer_among_experts,
)
