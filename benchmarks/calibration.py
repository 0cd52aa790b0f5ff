"""KL divergence with calibration and size targets, as a share of llama-quantize's with an imatrix of the same text.

    python -m benchmarks.calibration [--models smollm2-1.7b] [--presets q4_k_m iq3_xxs] [--ways calibrated auto]

llama.cpp judges the written files on prose, code and chat. Results are kept in the work folder, so a run resumes;
delete the .json files there after changing gguftool.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import gguftool
from benchmarks import native_quantize
from benchmarks.calibration_texts import calibration_text, judging_texts
from benchmarks.timing import run_process
from tests.support import peers
from tests.support.llama_current import llama_logits, llama_tokens_of_each

MODELS = {
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
}
WAYS = ("imatrix", "calibrated", "auto", "max")
GRIDS = ("q4_sym128_all", "q4_asym64_all")
CHUNKS = 32
# Each text is judged in two chunks, without the tokens that have hardly any context.
LENGTH, UNSCORED = 512, 32


class Judge:
    """Holds the original's log probabilities in a file."""

    def __init__(self, original: Path) -> None:
        texts = judging_texts()
        self.kinds = list(texts)
        tokens = llama_tokens_of_each(original, texts.values())
        self.chunks = np.array([each[: 2 * LENGTH] for each in tokens]).reshape(-1, LENGTH)
        if not (store := original.with_suffix(".logits.npy")).exists():
            np.save(store, [self._predictions(original, chunk) for chunk in self.chunks])
        self.expected = np.load(store, mmap_mode="r")

    def _predictions(self, model: Path, chunk: np.ndarray) -> np.ndarray:
        return log_softmax(llama_logits(model, chunk.tolist())[1][UNSCORED:], axis=1)

    def __call__(self, model: Path) -> dict[str, float]:
        pairs = ((p, self._predictions(model, chunk)) for p, chunk in zip(self.expected, self.chunks, strict=True))
        found = np.array([(np.exp(p) * (p - q)).sum(1) for p, q in pairs], np.float64).reshape(len(self.kinds), -1)
        return {
            "bytes": model.stat().st_size,
            "kld": found.mean(),
            "error": found.std() / found.size**0.5,
            **dict(zip(self.kinds, found.mean(1), strict=True)),
        }


def measured(command: list[object]) -> dict[str, float]:
    start, before = time.monotonic(), os.times()
    peak, after = run_process(command), os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return {"seconds": time.monotonic() - start, "cpu": cpu, "peak": peak * 1e6}


class Bench:
    def __init__(self, name: str, work: Path, threads: int) -> None:
        self.title, self.threads, self.text = MODELS[name].split("/")[1], threads, work / "calibration.txt"
        self.original, self.imatrix, self.output, self.store = (
            work / f"{name}{end}" for end in (".gguf", ".imatrix.gguf", "-quantized.gguf", ".json")
        )
        self.results = json.loads(self.store.read_text()) if self.store.exists() else {}
        self.text.write_text(calibration_text())
        if not self.original.exists():
            gguftool.convert(peers.hub_model(MODELS[name]), self.original)
        if not self.imatrix.exists():
            gguftool.imatrix(self.original, self.text, self.imatrix, chunks=CHUNKS, threads=threads)
        self.judge = Judge(self.original)

    def score(self, way: str, policy: str) -> dict[str, float]:
        if (key := f"{way} {policy}") not in self.results:
            cost = measured(self._command(way, policy))
            self.results[key] = cost | self.judge(self.output)
            self.store.write_text(json.dumps(self.results, indent=1))
            self.output.unlink()
        return self.results[key]

    def _command(self, way: str, policy: str) -> list[object]:
        if way == "theirs":
            return native_quantize.command(self.original, self.output, policy, self.threads, self.imatrix)
        calibrated = ["--calibrate", self.text, "--calibration-chunks", CHUNKS]
        options = {
            "backend": ["--effort", "fast"],
            "imatrix": ["--imatrix", self.imatrix],
            "calibrated": calibrated,
            "auto": ["--calibrate", "auto"],
            "max": [*calibrated, "--effort", "max"],
        }[way]
        options += ["--policy", policy] if policy in GRIDS else ["--target-size", self.score("theirs", policy)["bytes"]]
        files = [self.original, "-o", self.output, "--force"]
        return [sys.executable, "-m", "gguftool", "requant", *files, "--threads", self.threads, *options]

    def print_rows(self, policy: str, baseline: str, ways: list[str]) -> None:
        base = self.score(baseline, policy)
        for way in (baseline, *ways):
            found = self.score(way, policy)
            shares = " | ".join(f"{found[key] / base[key]:.2f}" for key in ("kld", *self.judge.kinds))
            cost = f"{found['seconds']:.0f} | {found['cpu']:.0f} | {found['peak'] / 1e9:.1f}"
            print(f"| {self.title} | {policy} | {way} | {found['kld']:.4f} | {shares} | {cost} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["smollm2-1.7b"])
    parser.add_argument("--presets", nargs="*", default=["q4_k_m", "iq3_xxs"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--grids", nargs="*", choices=GRIDS, default=GRIDS)
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work/calibration"))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print("| Model | Size of | Way | Divergence | Share | Prose | Code | Chat | Seconds | CPU seconds | GB |")
    print("|---|---|---|" + "--:|" * 8)
    for name in options.models:
        bench = Bench(name, options.work, options.threads)
        for preset in options.presets:
            bench.print_rows(preset, "theirs", options.ways)
        for grid in options.grids:
            bench.print_rows(grid, "backend", ["calibrated"])


if __name__ == "__main__":
    main()
