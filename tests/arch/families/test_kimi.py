"""What the Kimi models have beyond the proof in test_families.py. K3 is proved here, as transformers lacks it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import gguftool
from gguftool.containers.source import open_model
from tests.arch.families.kimi_k2 import K2, VISION
from tests.arch.families.kimi_linear import LINEAR
from tests.support import llama_current, peers
from tests.support.llama_runtime import relative_error
from tests.support.packed_checkpoints import assert_same_values, compress, decompress, gguf_types, gguf_values, integers
from tests.support.texts import network_outputs, write_text
from tests.support.tiny_transformers import (
    edit_json,
    load_model,
    tiny_checkpoint,
    tiny_models,
    transformers_output,
    weights_of,
)


def convert(folder):
    report = gguftool.convert(folder, folder.with_suffix(".gguf"))
    return folder.with_suffix(".gguf"), report


def assert_same_files(path, other):
    assert_same_values(gguf_values(path), gguf_values(other))
    found, expected = (
        {key: value for key, value in open_model(each).metadata.items() if not key.startswith(("general", "gguftool"))}
        for each in (path, other)
    )
    assert found == expected


def test_the_first_k2_matches_with_the_options_that_the_report_names(tmp_path):
    yarn = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 256, "mscale": 1, "mscale_all_dim": 1}
    yarn |= {"beta_fast": 1.0, "beta_slow": 1.0}
    folder = tiny_checkpoint(tmp_path / "k2", "deepseek_v3", **K2, rope_scaling=yarn)
    ids = list(range(1, 40))
    expected = transformers_output(folder, ids)
    edit_json(folder / "config.json", model_type="kimi_k2")
    path, report = convert(folder)
    assert any("--yarn-beta-fast 1.0" in note for note in report.notes)
    assert relative_error(llama_current.llama_logits(path, ids)[1], expected) > 1e-2
    assert relative_error(llama_current.llama_logits(path, ids, context={"yarn_beta_fast": 1.0})[1], expected) < 1e-4
    gguftool.convert(path, tmp_path / "back")
    assert relative_error(transformers_output(tmp_path / "back", ids), expected) < 1e-5
    assert_same_files(convert(tmp_path / "back")[0], path)


@pytest.mark.parametrize("name", ["kimi_k25", "kimi_linear"])
def test_the_names_that_transformers_saves(name, tmp_path):
    published = tiny_checkpoint(tmp_path / "published", name)
    expected, _ = convert(published)
    for label, saving in (("saved", {}), ("in_memory", {"save_original_format": False})):
        folder = tiny_checkpoint(tmp_path / label, replace(tiny_models()[name], amend=lambda _: None), saving=saving)
        for file in published.glob("preprocessor_config.json"):
            shutil.copy(file, folder)
        convert(folder)
        for file in tmp_path.glob(f"*{expected.name}"):
            assert_same_files(file.with_name(file.name.replace("published", label)), file)


def test_k2_5_as_moonshot_publishes_it(tmp_path):
    """Its own spellings in the config, and experts in 4-bit groups of 32, which Q4_0 holds."""
    plain = tiny_checkpoint(tmp_path / "plain", "kimi_k25", "bfloat16")
    folder = compress(plain, tmp_path / "packed", (r".*\.experts\..*", integers(4, 32)))
    decoded = shutil.copytree(plain, tmp_path / "decoded")
    save_file(decompress(folder), decoded / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    prefixes = {key: "init_" if key.startswith("pos_") else "" if key == "patch_size" else "vt_" for key in VISION}
    tower = {prefixes[key] + key: size for key, size in VISION.items()}
    text = config["text_config"] | {"model_type": "kimi_k2", "quantization_config": config["quantization_config"]}
    (folder / "config.json").write_text(
        json.dumps(
            {"model_type": "kimi_k25", "text_config": text, "vision_config": tower | {"merge_type": "sd2_tpool"}}
        )
    )
    path, _ = convert(folder)
    assert {kind for name, kind in gguf_types(path).items() if "_exps" in name} == {"q4_0"}
    assert_same_values(gguf_values(path), gguf_values(convert(decoded)[0]))
    assert_same_files(tmp_path / "mmproj-packed.gguf", tmp_path / "mmproj-decoded.gguf")


K3 = {
    "hidden_act": "situ",
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "attn_res_block_size": 2,
    "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True,
    "mla_use_output_gate": True,
    "linear_attn_config": LINEAR["linear_attn_config"] | {"gate_lower_bound": -3.0, "use_full_rank_gate": True},
}


def k3_checkpoint(folder, linear):
    """Kimi Linear's weights, with those that K3 adds or changes, in its wrapper."""
    shutil.copytree(linear, folder)
    weights = {
        name: weight for name, weight in weights_of(linear).items() if ".g_a_" not in name and ".g_b_" not in name
    }
    shapes = {"model.output_attn_res_norm.weight": (128,), "model.output_attn_res_proj.weight": (1, 128)}
    for index in range(3):
        layer = {f"{block}_res_norm": (128,) for block in ("self_attention", "mlp")}
        layer |= {f"{block}_res_proj": (1, 128) for block in ("self_attention", "mlp")}
        layer["self_attn.g_proj"] = (8 * (24 if index == 1 else 32), 128)
        if index:
            latent = {"down_proj": (64, 128), "norm": (64,), "up_proj": (128, 64)}
            layer |= {f"block_sparse_moe.routed_expert_{name}": shape for name, shape in latent.items()}
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes |= {name: (64, 32) if ".w2." in name else (32, 64) for name in sorted(weights) if ".experts." in name}
    shapes |= {name: (32,) for name in sorted(weights) if name.endswith("A_log")}
    random = np.random.default_rng(0)
    weights |= {name: random.normal("norm" in name, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    weights = {f"language_model.{name}": weight for name, weight in weights.items()}
    save_file(weights | {"vision_tower.patch_embed.proj.weight": np.ones(4, np.float32)}, folder / "model.safetensors")
    text = json.loads((linear / "config.json").read_text()) | K3
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))
    return folder


def k3_logits(folder, linear, ids):
    """transformers' Kimi Linear does the attention. The rest follows the formulas in Moonshot's modelling code."""
    torch, model = peers.module("torch"), load_model(linear)
    weights = {name.removeprefix("language_model."): torch.tensor(w) for name, w in weights_of(folder).items()}

    def project(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    def situ(stem, x, names=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = (f"{stem}.{name}" for name in names)
        opened = 1.5 * (project(gate, x) / 1.5).tanh() * project(gate, x).sigmoid()
        return project(down, opened * 2.5 * (project(up, x) / 2.5).tanh())

    def mixed(stem, states):
        states = torch.stack(states)
        return (project(f"{stem}_res_proj", norm(f"{stem}_res_norm", states)).softmax(0) * states).sum(0)

    def attend(module, stem, x):
        gate = project(f"{stem}.g_proj", x)
        if not hasattr(module, "forget_gate"):
            module.o_proj.register_forward_pre_hook(lambda _, given: given[0] * gate.sigmoid())
            return module(x[None], torch.full((len(x), len(x)), -torch.inf).triu(1))[0][0]
        forget = project(f"{stem}.f_b_proj", project(f"{stem}.f_a_proj", x)) + weights[f"{stem}.dt_bias"]
        decay = -3 * (weights[f"{stem}.A_log"][:8, None].exp() * forget.view(1, -1, 8, 32)).sigmoid()
        module.forget_gate.register_forward_hook(lambda *_: decay)
        module.g_b_proj.register_forward_hook(lambda *_: gate[None])
        return module(x[None])[0]

    def experts(router, stem, x):
        _, shares, chosen = router(x)
        latent = project(f"{stem}.routed_expert_down_proj", x)
        outputs = torch.stack([situ(f"{stem}.experts.{n}", latent, ("w1", "w3", "w2")) for n in range(16)], 1)
        routed = norm(
            f"{stem}.routed_expert_norm", (outputs.take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)
        )
        return project(f"{stem}.routed_expert_up_proj", routed) + situ(f"{stem}.shared_experts", x)

    states = [weights["model.embed_tokens.weight"][ids]]
    for index, layer in enumerate(model.model.layers):
        stem = f"model.layers.{index}"
        x = norm(f"{stem}.input_layernorm", mixed(f"{stem}.self_attention", states))
        states += [] if index % 2 else [0]
        states[-1] = states[-1] + attend(layer.self_attn, f"{stem}.self_attn", x)
        x = norm(f"{stem}.post_attention_layernorm", mixed(f"{stem}.mlp", states))
        states[-1] += experts(layer.mlp.gate, f"{stem}.block_sparse_moe", x) if index else situ(f"{stem}.mlp", x)
    return project("lm_head", norm("model.norm", mixed("model.output_attn", states))).numpy()


def test_k3(tmp_path):
    linear = tiny_checkpoint(tmp_path / "linear", "kimi_linear", q_lora_rank=64)
    folder = k3_checkpoint(tmp_path / "k3", linear)
    path, report = convert(folder)
    for fact in ("no chat template", "left out: vision_tower", "padded to 32"):
        assert any(fact in note for note in report.notes), fact
    ids, logits = llama_current.llama_logits(path)
    assert relative_error(logits, k3_logits(folder, linear, ids)) < 1e-4

    gguftool.convert(path, tmp_path / "back")
    assert relative_error(k3_logits(tmp_path / "back", linear, ids), logits) < 1e-4
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert {key: config[key] for key in K3} == K3

    # With every expert in use, llama.cpp's rounding of activations cannot change which are chosen.
    config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=config | {"num_experts_per_token": 16, "topk_group": 4})
    quantized, decoded = tmp_path / "q4.gguf", tmp_path / "decoded.gguf"
    gguftool.requant(folder, "q4_k_m", quantized)
    gguftool.dequant(quantized, decoded)
    assert not gguftool.check(quantized, "llama.cpp").findings
    assert relative_error(llama_current.llama_logits(quantized)[1], llama_current.llama_logits(decoded)[1]) < 0.1


def test_k3_is_calibrated_as_llama_cpp_runs_it(tmp_path):
    linear = tiny_checkpoint(tmp_path / "linear", "kimi_linear", q_lora_rank=64)
    path, _ = convert(k3_checkpoint(tmp_path / "k3", linear))
    ids, logits = llama_current.llama_logits(path)
    assert relative_error(network_outputs(path, ids), logits) < 1e-4

    options = {"pure": True, "threads": 1}
    (ours,) = gguftool.requant(path, "q4_0", tmp_path / "ours.gguf", calibrate="auto", calibration_chunks=2, **options)
    (plain,) = gguftool.requant(path, "q4_0", tmp_path / "plain.gguf", **options)
    text = write_text(tmp_path / "text.txt", words=200)
    found, expected = gguftool.eval_many(path, [*ours.files, *plain.files], text, threads=1)
    assert found.kld < expected.kld
