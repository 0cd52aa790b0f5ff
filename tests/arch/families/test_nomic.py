"""Nomic's own spellings, and its model with experts, for which transformers has no class."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import gguftool
from gguftool.containers.source import open_model
from tests.arch.families.test_embedders import outline, there_and_back
from tests.support import llama_current, peers
from tests.support.llama_runtime import PROMPT, llama_embedding, llama_tokens, relative_error
from tests.support.texts import network_outputs, write_text
from tests.support.tiny_transformers import GELU_TOLERANCE, edit_json, load_model, tiny_checkpoint, weights_of

HIDDEN, WIDTH, EXPERTS, USED = 128, 96, 4, 2
PUBLISHED = {
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "vocab_size": 384,
    "type_vocab_size": 2,
    "n_embd": HIDDEN,
    "n_inner": WIDTH,
    "n_head": 8,
    "n_layer": 2,
    "n_positions": 8192,
    "layer_norm_epsilon": 1e-2,
    "max_trained_positions": 1024,
    "rotary_emb_base": 300,
    "rotary_emb_fraction": 1.0,
    "prenorm": False,
    "rotary_scaling_factor": None,
    "activation_function": "swiglu",
    "qkv_proj_bias": False,
    "pad_token_id": 0,
}
WITH_EXPERTS = {
    "activation_function": "gelu",
    "qkv_proj_bias": True,
    "mlp_fc1_bias": True,
    "mlp_fc2_bias": True,
    "moe_every_n_layers": 2,
    "num_experts": EXPERTS,
    "moe_top_k": USED,
    "moe_normalize_expert_weights": False,
}


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path / "original", "nomic-bert")


def test_the_published_config_and_the_names_in_memory_convert_alike(folder, tmp_path):
    gguftool.convert(folder, tmp_path / "saved.gguf")
    weights = {name: tensor.numpy() for name, tensor in load_model(folder).state_dict().items()}
    assert "layers.0.self_attn.q_proj.weight" in weights
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(PUBLISHED))
    gguftool.convert(folder, tmp_path / "published.gguf")
    assert (tmp_path / "saved.gguf").read_bytes() == (tmp_path / "published.gguf").read_bytes()


@pytest.mark.parametrize("setting", [{"prenorm": True}, {"rotary_emb_fraction": 0.5}, {"rotary_emb_interleaved": True}])
def test_what_llama_cpp_cannot_be_told_is_refused(folder, setting):
    edit_json(folder / "config.json", **setting)
    with pytest.raises(gguftool.GGUFToolError, match=next(iter(setting))):
        outline(folder)


def test_experts(folder):
    """The reference is transformers' dense model with biases added, and its feed-forward blocks replaced."""
    torch, model, random = peers.module("torch"), load_model(folder), np.random.default_rng(0)
    shapes = {f"{n}.attn.{name}.bias": rows for n in (0, 1) for name, rows in (("Wqkv", 384), ("out_proj", HIDDEN))}
    shapes |= {"0.mlp.fc1.weight": (WIDTH, HIDDEN), "0.mlp.fc2.weight": (HIDDEN, WIDTH)}
    shapes |= {"0.mlp.fc1.bias": WIDTH, "0.mlp.fc2.bias": HIDDEN, "1.mlp.experts.bias": HIDDEN}
    shapes |= {f"1.mlp.experts.mlp.w{n}": (EXPERTS * WIDTH, HIDDEN) for n in (1, 2)}
    shapes |= {"1.mlp.router.layer.weight": (EXPERTS, HIDDEN)}
    added = {name: 0.1 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights = {
        name: array for name, array in weights_of(folder).items() if ".mlp." not in name and "pooler" not in name
    }
    weights |= {f"encoder.layers.{name}": array for name, array in added.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(PUBLISHED | WITH_EXPERTS))

    w, gelu = {name: torch.tensor(array) for name, array in added.items()}, torch.nn.functional.gelu
    for n, layer in enumerate(model.layers):
        for letter, bias in zip(
            "qkvo", (*w[f"{n}.attn.Wqkv.bias"].chunk(3), w[f"{n}.attn.out_proj.bias"]), strict=True
        ):
            getattr(layer.self_attn, f"{letter}_proj").bias = torch.nn.Parameter(bias, requires_grad=False)

    def dense(x):
        return gelu(x @ w["0.mlp.fc1.weight"].T + w["0.mlp.fc1.bias"]) @ w["0.mlp.fc2.weight"].T + w["0.mlp.fc2.bias"]

    def routed_without_bias(x):
        shares = (x @ w["1.mlp.router.layer.weight"].T).softmax(-1)
        shares *= shares >= shares.topk(USED).values[..., -1:]
        return (gelu(x @ w["1.mlp.experts.mlp.w1"].T) * shares.repeat_interleave(WIDTH, -1)) @ w["1.mlp.experts.mlp.w2"]

    model.layers[0].mlp.forward, model.layers[1].mlp.forward = dense, routed_without_bias
    path, back, notes = there_and_back(folder)
    expected = model(input_ids=torch.tensor([llama_tokens(path, PROMPT)]))[0][0].mean(0).numpy()
    assert relative_error(llama_embedding(path), expected) < GELU_TOLERANCE
    assert relative_error(llama_current.llama_embedding(path), expected) < GELU_TOLERANCE
    assert "leaves out the bias after its experts" in notes
    assert relative_error(network_outputs(path, llama_tokens(path, PROMPT)).mean(0), expected) < 1e-4
    np.testing.assert_equal(weights_of(back), weights)
    config = json.loads((back / "config.json").read_text())
    assert (PUBLISHED | WITH_EXPERTS | {"n_positions": 1024}).items() <= config.items()

    gguftool.requant(path, "q4_k_m", quantized := path.with_name("q4.gguf"))
    assert open_model(quantized).tensors["blk.1.ffn_down_exps.weight"].codec.block > 1
    assert relative_error(llama_embedding(quantized), expected) < 0.3
    assert not gguftool.check(quantized, "llama.cpp").findings

    text, calibrated = write_text(folder.with_name("text.txt"), words=1000), path.with_name("calibrated.gguf")
    (report,) = gguftool.requant(path, "q4_k_m", calibrated, calibrate=text, threads=1)
    assert "_exps" not in "".join(note for note in report.notes if "plain encoder" in note)
    assert relative_error(llama_embedding(calibrated), expected) < relative_error(llama_embedding(quantized), expected)
