"""The main job on a real model: requantize SmolLM2, then run it in llama.cpp and in OpenVINO."""

import sys

import pytest

import gguftool
from tests import peers

POLICIES = ("q4_asym64", "q4_sym128")
PROMPT, CONTINUATION = "Monday, Tuesday, Wednesday,", "Thursday, Friday"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    checkpoint = peers.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    reports = gguftool.requant(checkpoint, POLICIES, tmp_path_factory.mktemp("real") / "smollm2.gguf")
    yield {policy: report.files[0] for policy, report in zip(POLICIES, reports, strict=True)}
    for report in reports:
        report.files[0].unlink()


@pytest.mark.parametrize("policy", POLICIES)
def test_llama_cpp_runs_it(policy, outputs):
    assert CONTINUATION in peers.run("llama-simple", "-m", outputs[policy], "-n", 6, PROMPT).stdout


@pytest.mark.parametrize("policy", POLICIES)
def test_openvino_runs_it(policy, outputs, monkeypatch):
    # Importing openvino reports usage over the network, unless this package cannot be imported.
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    pipeline = peers.module("openvino_genai").LLMPipeline(str(outputs[policy]), "CPU", INFERENCE_NUM_THREADS=1)
    assert CONTINUATION in str(pipeline.generate(PROMPT, max_new_tokens=6, do_sample=False, apply_chat_template=False))
