"""Rounding layer by layer, with each making up for the errors before it."""

import pytest

import gguftool
from gguftool.containers.source import open_model
from tests.calibrate.test_tuning import converted
from tests.support import peers
from tests.support.texts import llama_scores, needs_torch, write_text


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", ["attn_output", "ffn_down"]),
        ("gemma2", ["attn_output", "ffn_down"]),
        ("mixtral", ["attn_output"]),
        ("qwen2_moe", ["attn_output", "ffn_down_shexp"]),
        ("qwen4_exp", ["ssm_out", "ffn_down_shexp"]),
    ],
)
def test_the_matrices_that_write_to_the_residual_stream_are_found(tmp_path, family, expected):
    model, torch = open_model(converted(tmp_path, family)), peers.module("torch")

    from gguftool.calibrate.network import Network
    from gguftool.calibrate.replay import find_writers

    network = Network(model, torch.device("cpu"))
    writers = find_writers(network, 0, network.embed(torch.arange(100, 132).reshape(2, 16)))
    assert [writer.matrix.name for writer in writers] == [f"blk.0.{stem}.weight" for stem in expected]
    assert any("ffn_up" in name for name in writers[0].later)


def test_a_miss_is_taken_back_through_a_scale_and_a_norm():
    needs_torch()
    torch = peers.module("torch")

    from gguftool.calibrate.correction import _pulled_back

    draw = torch.Generator().manual_seed(0)
    outputs, change = torch.randn(2, 64, 512, generator=draw)
    outputs, change = (outputs * torch.arange(1, 65)[:, None]).requires_grad_(), 0.01 * change
    for write in (lambda y: y, lambda y: 0.22 * y, lambda y: 3 * torch.rms_norm(y, (512,))):
        moved = write(outputs + _pulled_back(change, write(outputs), outputs)) - write(outputs)
        assert (moved - change).norm() < 0.1 * change.norm()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_llama_cpp_finds_that_a_later_matrix_makes_up_for_earlier_ones(tmp_path, monkeypatch, family):
    model, text = converted(tmp_path, family), write_text(tmp_path / "text.txt", words=2000)
    options = {"calibrate": text, "effort": "max", "pure": True, "threads": 1}
    (corrected,) = gguftool.requant(model, "q4_0", tmp_path / "corrected.gguf", **options)
    monkeypatch.setattr("gguftool.calibrate.correction.find_writers", lambda *_: [])
    (alone,) = gguftool.requant(model, "q4_0", tmp_path / "alone.gguf", **options)
    other = write_text(tmp_path / "other.txt", words=600, seed=1)
    found, expected = (llama_scores(model, report.files[0], other)["kld"] for report in (corrected, alone))
    assert found < 0.95 * expected


def test_corrections_resume_to_the_same_bytes_and_only_for_their_own_plan(tmp_path):
    model, text = converted(tmp_path, "llama"), write_text(tmp_path / "text.txt", words=300)

    def run(name, **options):
        options |= {"calibrate": text, "effort": "max", "pure": True, "threads": 1}
        return gguftool.requant(model, "q4_0", tmp_path / name, **options)[0].files[0].read_bytes()

    def interrupt(*_):
        if any(tmp_path.glob(".*.calibration/blk.0.ffn_down.weight.q4_0.*")):
            raise KeyboardInterrupt

    whole = run("whole.gguf")
    for name, earlier in (("same.gguf", {}), ("other.gguf", {"tensor_type": "ffn_up=q8_0"})):
        with pytest.raises(KeyboardInterrupt):
            run(name, progress=interrupt, **earlier)
        assert run(name) == whole
