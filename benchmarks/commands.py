"""Time the commands beside their peers, on 2 threads. Run nothing else meanwhile.

python -m benchmarks.commands [targets] [presets] [width] [size] [--only REGEX] [--work FOLDER] [--outputs FOLDER]
"""

import argparse
import compileall
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguftool
from benchmarks.models import Dimensions, write_imatrix, write_model
from benchmarks.quality import MODELS, NEED_IMATRIX, PRESETS
from benchmarks.timing import HEADINGS, Job, measure
from tests import peers

THREADS = 2
SHAPES = {
    "1.24 B": Dimensions(),
    "12 B": Dimensions(layers=54, width=4096, hidden=14336),
    # The codebook types take llama-quantize up to a quarter of an hour on the 1.24 B model.
    "69 M": Dimensions(layers=1, vocabulary=4096, merges=4000),
    "1 MB": Dimensions(layers=1, width=256, hidden=256, heads=4, kv_heads=2, vocabulary=512, merges=100),
    "rows of 2688": Dimensions(layers=3, width=2688, hidden=7168, heads=21, kv_heads=7, vocabulary=8192, merges=100),
    "128 experts": Dimensions(layers=4, width=512, hidden=256, heads=8, vocabulary=8192, merges=100, experts=128),
    "3,600 tensors": Dimensions(layers=400, width=256, hidden=512, heads=4, kv_heads=2, vocabulary=512, merges=100),
    "one huge tensor": Dimensions(layers=1, width=4096, hidden=256, kv_heads=1, vocabulary=65536, merges=100),
    "260k vocabulary": Dimensions(
        layers=1, width=256, hidden=256, heads=4, kv_heads=2, vocabulary=262144, merges=500000
    ),
}
WIDTH = ("1 MB", "SmolLM2", "rows of 2688", "128 experts", "3,600 tensors", "one huge tensor", "260k vocabulary")
LOAD_AND_SAVE = """
import sys, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


class Bench:
    """Makes the inputs as they are needed, and describes each job."""

    def __init__(self, work: Path, outputs: Path) -> None:
        self.work, self.outputs, self.out = work, outputs, outputs / "out.gguf"
        self.checkpoint = peers.hub_model(MODELS["smollm2"])

    def path(self, *words: str) -> Path:
        return self.work / (re.sub(r"\W+", "-", " ".join(words)) + ".gguf")

    def model(self, shape: str) -> Path:
        path = self.path(shape)
        if not path.exists() and shape == "SmolLM2":
            gguftool.convert(self.checkpoint, path)
        elif not path.exists():
            write_model(path, SHAPES[shape])
        return path

    def derived(self, shape: str, policy: str, **options: str) -> Path:
        if not (path := self.path(shape, policy, *options)).exists():
            gguftool.requant(self.model(shape), policy, path, effort="fast", **options)
        return path

    def shards(self, shape: str) -> Path:
        if not (folder := self.path(shape, "shards").with_suffix("")).exists():
            gguftool.split(self.model(shape), folder / "model", split_max_tensors=50)
        return min(folder.glob("*.gguf"))

    def quantize(self, shape: str, preset: str, imatrix: bool = False, source: Path | None = None) -> Job:
        source, weights = source or self.model(shape), self.path(shape, "imatrix")
        if imatrix and not weights.exists():
            write_imatrix(weights, SHAPES[shape])
        peer = ["llama-quantize", *["--imatrix", weights] * imatrix, source, self.out, preset.upper(), THREADS]
        options = {"policy": preset, "output": self.out} | ({"imatrix": weights} if imatrix else {})
        return Job(f"{shape}: `requant` {preset}{', imatrix' * imatrix}", "requant", [source], peer, options)

    def requantize(self, shape: str) -> Job:
        source = self.derived(shape, "q4_k_m")
        peer = ["llama-quantize", "--allow-requantize", "--pure", source, self.out, "Q4_1", THREADS]
        options = {"policy": "q4_asym64_all", "output": self.out}
        return Job(f"{shape}: `requant` Q4_K_M to q4_asym64_all", "requant", [source], peer, options)

    def dequant(self, shape: str) -> Job:
        source = self.derived(shape, "q4_k_m")
        peer = ["llama-quantize", "--allow-requantize", source, self.out, "F16", THREADS]
        return Job(f"{shape}: `dequant` Q4_K_M to F16", "dequant", [source], peer, {"dtype": "f16", "output": self.out})

    def inspect(self, shape: str) -> Job:
        return Job(f"{shape}: `inspect`", "inspect", [self.model(shape)], ["gguf-dump", self.model(shape)], cold=False)

    def hash(self, shape: str, algorithm: str) -> Job:
        source, flags = self.model(shape), [f"--{algorithm}"]
        peer = ["llama-gguf-hash", *flags, source]
        return Job(
            f"{shape}: `hash` {algorithm}", "hash", [source], peer, {"algorithms": [algorithm]}, flags, cold=False
        )

    def beside_copy(self, shape: str, command: str, *inputs: Path, like: Path | None = None, **options: object) -> Job:
        inputs = inputs or (self.model(shape),)
        peer = ["dd", f"if={like or inputs[0]}", f"of={self.out}", "bs=4M", "conv=fsync"]
        return Job(f"{shape}: `{command}`", command, inputs, peer, options, peer_name="copy and sync", cold=False)

    def file_tools(self, shape: str) -> Iterator[Job]:
        edit = self.beside_copy(shape, "edit", output=self.out, set={"general.name": "edited"})
        yield replace(edit, flags=["--set", "general.name=edited", "--output", self.out])
        yield self.beside_copy(shape, "split", output=self.out, split_max_size="500M")
        yield self.beside_copy(shape, "merge", self.shards(shape), like=self.model(shape), output=self.out)

    def repacks(self, shape: str) -> Iterator[Job]:
        """The embedding stays BF16, which every layout holds, so that about as many bytes go out as come in."""
        nvfp4, grid = (self.derived(shape, policy, token_embedding_type="keep") for policy in ("nvfp4", "q4_sym128"))
        packed = self.outputs / "out.safetensors"
        yield replace(self.beside_copy(shape, "repack-nvfp4", nvfp4, output=packed), cold=True)
        for layout in ("compressed-tensors", "openvino"):
            job = self.beside_copy(shape, "convert", grid, layout=layout, output=packed)
            yield replace(job, title=f"{job.title} q4_sym128 to {layout}", cold=True)

    def targets(self) -> Iterator[Job]:
        big = "1.24 B"
        yield from (self.quantize(big, "q4_k_m", imatrix) for imatrix in (False, True))
        yield from (self.requantize(big), self.dequant(big), self.inspect(big))
        yield from (self.hash(big, "sha256"), self.hash(big, "xxh64"), *self.file_tools(big))
        yield replace(self.beside_copy(big, "diff", self.model(big), self.derived(big, "q4_k_m")), cold=True)
        yield from self.repacks(big)
        peer = [sys.executable, "-c", LOAD_AND_SAVE, self.checkpoint, self.outputs]
        yield Job(
            "SmolLM2: `convert`", "convert", [self.checkpoint], peer, {"output": self.out}, peer_name="transformers"
        )
        requant = self.quantize("SmolLM2", "q4_k_m")
        title = "SmolLM2: `convert` q4_k_m"
        yield Job(
            title, "convert", [self.checkpoint], requant.arguments(), requant.options, peer_name="`requant` alone"
        )

    def presets(self) -> Iterator[Job]:
        for preset in (*PRESETS, "tq2_0", "mxfp4_moe"):
            shape = "69 M" if preset.startswith("iq") else "1.24 B"
            yield replace(self.quantize(shape, preset, imatrix=preset in NEED_IMATRIX), brief=True)

    def width(self) -> Iterator[Job]:
        for shape in WIDTH:
            yield from (self.quantize(shape, "q4_k_m"), self.quantize(shape, "q8_0"), self.dequant(shape))
            yield from (self.inspect(shape), self.hash(shape, "sha256"), next(self.file_tools(shape)))
        yield replace(
            self.quantize("SmolLM2", "q4_k_m", source=self.shards("SmolLM2")), title="6 shards: `requant` q4_k_m"
        )

    def size(self) -> Iterator[Job]:
        for shape in ("1.24 B", "12 B"):
            job = self.quantize(shape, "q4_k_m")
            yield replace(job, peer=["cat", self.model(shape)], peer_name="read the input", brief=True)
        job = self.quantize("1.24 B", "q4_k_m", imatrix=True)
        yield replace(job, peer=[*job.arguments(), "--threads", 1], peer_name="one thread", brief=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["targets", "presets", "width", "size"])
    parser.add_argument("--only", default="", help="run the jobs whose title matches")
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"), help="where the inputs are kept")
    parser.add_argument("--outputs", type=Path, help="where to write, such as a RAM disk; default: the work folder")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    # As pip does when it installs.
    compileall.compile_dir(Path(gguftool.__file__).parent, quiet=1)
    bench = Bench(options.work, (options.outputs or options.work) / "gguftool-benchmark-outputs")
    for suite in options.suites:
        print(f"\n{suite}\n\n{HEADINGS}")
        for job in getattr(bench, suite)():
            if re.search(options.only, job.title):
                print(measure(job, bench.outputs), flush=True)


if __name__ == "__main__":
    main()
