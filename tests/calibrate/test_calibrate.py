"""--calibrate: every architecture, every scalar codec, the fallbacks, and resuming."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import gguftool
from examples.tiny_model import make_tiny_model
from gguftool import GGUFToolError
from gguftool.containers.source import open_model
from tests.support import peers
from tests.support.texts import llama_scores, needs_torch, write_text
from tests.support.tiny_llms import stored_types
from tests.support.tiny_transformers import tiny_checkpoint, transformers_output

# One of each structure. tests/arch/test_families.py checks the logits of every family that calibrates.
DECODERS = ["llama", "mixtral", "qwen2_moe", "gemma2", "gemma3_text", "phi3", "olmo2", "gpt2", "gpt_oss", "deepseek_v3"]
UP = "blk.1.ffn_up.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    needs_torch()
    folder = tmp_path_factory.mktemp("calibrate")
    gguftool.convert(make_tiny_model(folder / "hf"), folder / "m.gguf")
    write_text(folder / "text.txt")
    write_text(folder / "held-out.txt", words=300, seed=1)
    return folder


@pytest.fixture
def calibrate(folder, tmp_path):
    def run(policy="q4_0", source=folder / "m.gguf", name="q.gguf", **options):
        options = {"calibrate": folder / "text.txt", "threads": 1, **options}
        return gguftool.requant(source, policy, tmp_path / name, **options)[0]

    return run


def changed(source, path, name, change):
    """A copy of a GGUF, with `change` applied to one tensor's array."""
    path.write_bytes(source.read_bytes())
    reader = gguf.GGUFReader(path, "r+")
    change(next(tensor for tensor in reader.tensors if tensor.name == name).data)
    reader.data.flush()
    return path


def notes(report):
    return "\n".join(report.notes)


@pytest.mark.parametrize("model_type", DECODERS)
def test_each_architecture_runs_as_in_transformers_and_gains(folder, calibrate, tmp_path, model_type):
    import torch

    from gguftool.calibrate.network import Network

    checkpoint, model = tiny_checkpoint(tmp_path / "hf", model_type), tmp_path / "m.gguf"
    gguftool.convert(checkpoint, model)
    network, tokens = Network(open_model(model), torch.device("cpu")), torch.arange(100, 180).reshape(2, 40)
    outputs = network.head_inputs(network.run_layers(tokens, network.plain_product, lambda: None))
    logits = network.logits(outputs[40:], network.plain_product)
    np.testing.assert_allclose(logits, transformers_output(checkpoint, tokens[1].tolist()), atol=1e-4)

    reports = calibrate(source=checkpoint, pure=True), calibrate(source=model, name="p.gguf", pure=True, calibrate=None)
    ours, plain = (gguftool.eval(model, r.files[0], folder / "held-out.txt", threads=1).kld for r in reports)
    assert ours < 0.9 * plain


@pytest.mark.parametrize("policy", ["q4_0", "q3_k_m", "iq3_xxs", "nvfp4"])
def test_llama_cpp_finds_it_closer_than_llama_quantizes_file(folder, calibrate, tmp_path, policy):
    model, theirs, imatrix = folder / "m.gguf", tmp_path / "theirs.gguf", folder / "imatrix.gguf"
    if not imatrix.exists():
        peers.run("llama-imatrix", "-m", model, "-f", folder / "text.txt", "-t", 1, "-b", 512, "-o", imatrix)
    report = calibrate(policy)
    if policy == "nvfp4":
        calibrate(policy, name=theirs.name, calibrate=None, imatrix=imatrix)
    else:
        peers.run("llama-quantize", "--imatrix", imatrix, model, theirs, policy.upper(), 1)
    assert stored_types(report.files[0]) == stored_types(theirs)
    found, expected = (llama_scores(model, file, folder / "held-out.txt")["kld"] for file in (report.files[0], theirs))
    assert found < (0.9 if policy == "iq3_xxs" else 0.7) * expected
    assert {(t.source_type, 0 < t.error < 1) for t in report.tensors if t.type != "f32"} == {("bf16", True)}
    assert not list(tmp_path.glob(".*"))


def test_a_size_target_beats_the_preset_of_that_size(folder, calibrate):
    preset = calibrate("q4_1", name="preset.gguf")
    sized = calibrate(None, target_size=preset.file_bytes)
    assert 0.99 * preset.file_bytes <= sized.files[0].stat().st_size <= preset.file_bytes
    found, expected = (llama_scores(folder / "m.gguf", r.files[0], folder / "held-out.txt") for r in (sized, preset))
    assert found["kld"] < expected["kld"]


@pytest.mark.parametrize("text", ["A model is a list of tensors and some keys.", "A model is a list. " * 400])
def test_a_short_or_repeating_text_does_no_more_harm_than_its_imatrix(folder, calibrate, tmp_path, text):
    (poor := tmp_path / "poor.txt").write_text(text)
    imatrix = gguftool.imatrix(folder / "m.gguf", poor, tmp_path / "i.gguf", threads=1).file
    files = [calibrate(calibrate=poor).files[0], calibrate(name="t.gguf", calibrate=None, imatrix=imatrix).files[0]]
    ours, twin = gguftool.eval_many(folder / "m.gguf", files, folder / "held-out.txt", threads=1)
    assert ours.kld < 1.1 * twin.kld


def test_a_calibration_that_loses_on_held_out_text_gives_way_to_the_imatrix(folder, calibrate, tmp_path, monkeypatch):
    monkeypatch.setattr("gguftool.calibrate.rounding._gain", lambda *_: 1.5)
    report = calibrate()
    assert "Calibration did not help" in notes(report)
    assert all(tensor.error < 0.2 for tensor in report.tensors)


def test_a_dead_channel_is_damped(folder, calibrate, tmp_path):
    model = changed(folder / "m.gguf", tmp_path / "dead.gguf", "blk.1.ffn_norm.weight", lambda a: a.put(7, 0))
    report = calibrate(source=model)
    assert "Calibrated 16 of the 16" in notes(report)
    assert UP not in notes(report)
    assert all(tensor.error < 0.2 for tensor in report.tensors)


def test_rounding_does_not_shrink_the_weights(folder, calibrate):
    files = folder / "m.gguf", calibrate("iq2_s", pure=True).files[0]
    original, rounded = (open_model(file).tensors[UP].values(0, 256) for file in files)
    assert (original * rounded).sum() / np.square(original).sum() == pytest.approx(1, abs=0.05)


def test_several_policies_share_one_measurement_and_give_the_same_files(folder, calibrate, tmp_path, monkeypatch):
    from gguftool.calibrate import survey

    alone, passes, measure = calibrate("q4_k_m", name="alone.gguf"), [], survey.measure_fisher
    monkeypatch.setattr(survey, "measure_fisher", lambda *arguments: passes.append(1) or measure(*arguments))
    options = {"calibrate": folder / "text.txt", "threads": 1}
    _, second = gguftool.requant(folder / "m.gguf", ["q4_k_s", "q4_k_m"], tmp_path / "q.gguf", **options)
    assert second.files[0].read_bytes() == alone.files[0].read_bytes()
    assert len(passes) == 1


def test_an_expert_without_tokens_gets_the_plain_encoder(calibrate, tmp_path):
    gguftool.convert(tiny_checkpoint(tmp_path / "hf", "gpt_oss"), tmp_path / "m.gguf")
    model = changed(tmp_path / "m.gguf", tmp_path / "idle.gguf", "blk.0.ffn_gate_inp.bias", lambda a: a.put(2, -1e4))
    reports = calibrate(source=model), calibrate(source=model, name="plain.gguf", calibrate=None)
    assert "no token reached" in notes(reports[0])
    ours, plain = (
        open_model(report.files[0]).tensors["blk.0.ffn_up_exps.weight"].values(0, 4 * 96) for report in reports
    )
    assert ((ours == plain).reshape(4, -1).mean(axis=1) > 0.5).tolist() == [False, False, True, False]


def test_nan_is_refused_by_name(folder, calibrate, tmp_path):
    model = changed(folder / "m.gguf", tmp_path / "nan.gguf", UP, lambda a: a.view("u2").put(5, 0x7FC0))
    with pytest.raises(GGUFToolError, match=f"{UP}: it holds NaN"):
        calibrate(source=model)
    assert list(tmp_path.iterdir()) == [model]


def interrupt(calibrate, folder, /, **options):
    """Stop a run once its first layer is measured."""

    def progress(done, total):
        if any(folder.glob(".*.calibration/layer.0.*")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(progress=progress, **options)


def test_an_interrupted_run_resumes_to_the_same_bytes(calibrate, tmp_path):
    whole = calibrate(name="whole.gguf")
    interrupt(calibrate, tmp_path)
    assert not (tmp_path / "q.gguf").exists()
    resumed = calibrate()
    assert "resumed after layer 1 of 2" in notes(resumed)
    assert resumed.files[0].read_bytes() == whole.files[0].read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["q.gguf", "whole.gguf"]


def test_another_runs_work_is_not_resumed(calibrate, tmp_path):
    interrupt(calibrate, tmp_path, calibrate=write_text(tmp_path / "other.txt", seed=2))
    assert "resumed" not in notes(calibrate())


@pytest.mark.parametrize("left", [None, 100])
def test_a_journal_with_a_lost_or_cut_record_is_not_resumed(calibrate, tmp_path, left):
    interrupt(calibrate, tmp_path)
    (record,) = tmp_path.glob(".q.gguf.calibration/blk.0.ffn_up.*")
    record.unlink() if left is None else os.truncate(record, left)
    assert "Calibrated 16 of the 16" in notes(report := calibrate())
    assert "resumed" not in notes(report)


def test_two_runs_on_one_output_never_mix_their_work(calibrate, tmp_path):
    def progress(done, total):
        if done == total and not progress.ran:
            progress.ran = True
            calibrate(calibrate=write_text(tmp_path / "other.txt", words=100, seed=2))
            (tmp_path / "q.gguf").unlink()

    progress.ran = False
    with pytest.raises(GGUFToolError, match="another one writing the same output"):
        calibrate(progress=progress)
    assert not (tmp_path / "q.gguf").exists()


def test_a_float_policy_does_not_run_the_model(calibrate, monkeypatch):
    monkeypatch.setattr("gguftool.calibrate.network.Network.run_layer", lambda *_, **__: pytest.fail("it ran"))
    report = calibrate("f16")
    assert "nothing to calibrate" in notes(report)
    assert stored_types(report.files[0])[UP] == "f16"


def test_force_does_not_replace_the_imatrix_in_use(folder, calibrate, tmp_path):
    imatrix = gguftool.imatrix(folder / "m.gguf", folder / "held-out.txt", tmp_path / "q.gguf", threads=1).file
    before = imatrix.read_bytes()
    with pytest.raises(GGUFToolError, match="is the input"):
        calibrate(calibrate=None, imatrix=imatrix, force=True)
    assert imatrix.read_bytes() == before


def test_everything_is_checked_before_the_long_run(calibrate, tmp_path):
    (tmp_path / "taken.gguf").touch()
    for message, options in [
        ("exists", {"name": "taken.gguf"}),
        ("exists", {"name": "taken.gguf", "policy": None, "target_bpw": 4}),
        ("the smallest is", {"policy": None, "target_bpw": 1}),
        ("missing.txt", {"calibrate": tmp_path / "missing.txt", "dry_run": True}),
        ("--calibrate: the file's name is empty", {"calibrate": ""}),
        ("--imatrix: the file's name is empty", {"calibrate": None, "imatrix": ""}),
        ("no such device", {"device": "abacus"}),
        ("Leave out --scheduler", {"scheduler": "unused"}),
        ("--lossless forbids", {"lossless": True}),
        ("at least 1", {"calibration_chunks": 0}),
        ("Leave out --imatrix", {"imatrix": tmp_path / "i.gguf"}),
        ("are for --calibrate", {"calibrate": None, "device": "gpu"}),
    ]:
        with pytest.raises(GGUFToolError, match=message):
            calibrate(progress=lambda *_: pytest.fail("the run began"), **options)


@pytest.mark.parametrize(
    ("layout", "policy"), [("compressed-tensors", "q4_sym128"), ("modelopt", "nvfp4"), ("openvino", "q4_asym64")]
)
def test_calibrated_codes_go_out_through_a_layout(folder, calibrate, layout, policy):
    ending = ".safetensors" if layout == "openvino" else ""
    options = {"policy": policy, "source": folder / "hf", "layout": layout, "verify": True}
    ours, plain = calibrate(name=f"c{ending}", **options), calibrate(name=f"p{ending}", calibrate=None, **options)
    assert ours.mismatches == []
    for mine, theirs in zip(ours.tensors, plain.tensors, strict=True):
        assert (mine.source_type, mine.type, mine.bytes, mine.exact) == (
            theirs.source_type,
            theirs.type,
            theirs.bytes,
            theirs.exact,
        )
    outputs = (report.files[0] if ending else report.files[0].parent for report in (ours, plain))
    found, expected = (gguftool.eval(folder / "hf", output, folder / "held-out.txt").kld for output in outputs)
    assert found < 0.7 * expected


ON_A_PRETEND_GPU = """
import sys
from functools import partial
from pathlib import Path

import pytest

import gguftool
from gguftool.calibrate.device import find_device
from tests.support import pretend_gpu
from tests.calibrate.test_calibrate import interrupt, notes

text, *models = sys.argv[1:]
assert find_device(None).type == "pretend"
with pretend_gpu.plugged_in():
    for model in map(Path, models):
        assert gguftool.imatrix(model, text, process_output=True, threads=1).entries
        calibrate = partial(gguftool.requant, model, target_bpw=7, calibrate=text, threads=1)
        interrupt(calibrate, model.parent)
        (report,) = calibrate()
        assert "resumed" in notes(report)
        assert "Calibrated" in notes(calibrate(effort="max", force=True)[0])
        here, there = (gguftool.eval(model, report.files[0], text, device=d, threads=1).kld for d in ("cpu", None))
        assert there == pytest.approx(here, rel=0.01)
"""


def test_no_tensor_is_left_on_the_wrong_device(folder, tmp_path):
    models = [tiny_checkpoint(tmp_path / name, name) for name in ("gpt2", "deepseek_v3")]
    command = [sys.executable, "-c", ON_A_PRETEND_GPU, folder / "held-out.txt", *models]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_convert_calibrates_on_the_command_line(folder, calibrate, tmp_path, cli):
    flags = ("--calibrate", folder / "text.txt", "--device", "CPU", "--threads", 1)
    done = cli("convert", folder / "hf", "-o", tmp_path / "c.gguf", "--policy", "q4_asym64", *flags)
    assert "Calibrated 16 of the 16" in done.stdout
    assert done.stderr == ""
    assert (tmp_path / "c.gguf").read_bytes() == calibrate("q4_asym64").files[0].read_bytes()
