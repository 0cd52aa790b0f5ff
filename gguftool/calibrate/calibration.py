"""`--calibrate`: one model and one text, measured once for as many plans as a command has."""

from __future__ import annotations

import hashlib
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import torch

from gguftool.arch import roles
from gguftool.calibrate.correction import Corrector
from gguftool.calibrate.device import computing, find_device
from gguftool.calibrate.held_out import Variant, divergences
from gguftool.calibrate.journal import Journal, check_room
from gguftool.calibrate.meter import Meter, Stage
from gguftool.calibrate.network import Matrix, Network
from gguftool.calibrate.rounding import Rounder
from gguftool.calibrate.sample import Sample
from gguftool.calibrate.survey import Survey
from gguftool.calibrate.text import AUTO, check_text, enough_chunks, read_chunks
from gguftool.containers.input_file import InputFile
from gguftool.core import Codec, Effort, Floats, Model, Plan, Step, Tensor
from gguftool.core.errors import about
from gguftool.core.executor import Executor
from gguftool.core.messages import Detail, counted, listing
from gguftool.policies import PolicyOptions
from gguftool.policies.imatrix import imatrix_model
from gguftool.policies.sensitivity import Sensitivity, with_fisher
from gguftool.tensors.recode import apply_plans

_LEAST_CHUNKS, _USUAL_LENGTH = 64, 512
_TEXT = "text"
# Errors are amplified until they should cause this divergence, of which 16-bit products then cause a few percent.
_MEASURABLE = 0.02
# The held-out tokens are few, so rounding without feedback must win by this factor to replace the calibrated one.
_CLEARLY_BETTER = 0.95
# Two runs of one model in 16-bit products differ by about this much.
_NOISE = 0.002


class Calibration:
    """Making one checks the device, the architecture and the text. Nothing runs until a result is asked for.

    `output` is where the journal goes; None puts it in a temporary folder. `merged` identifies the adapters that are
    merged into the model, with their scales.
    """

    def __init__(
        self,
        model: Model,
        options: PolicyOptions,
        effort: Effort,
        executor: Executor,
        output: Path | None,
        plans: int,
        merged: object,
    ) -> None:
        assert options.calibrate
        self.options, self.text, self.effort, self.threads = options, options.calibrate, effort, executor.threads
        self.output, self.merged = output, merged
        device = find_device(options.device)
        with about("--calibrate"):
            self.network = network = Network(model, device)
        self.chunks, self._read = options.calibration_chunks, None
        if self.chunks is None:
            self.chunks = max(enough_chunks(network), 0 if self.text == AUTO else _LEAST_CHUNKS)
        if self.text == AUTO:
            check_text(AUTO, network, most=self.chunks)
            tokens = self.chunks * min(_USUAL_LENGTH, network.context)
        else:
            self._read = read_chunks(self.text, network, most=self.chunks)
            tokens = self._read.numel()
        writes, tunes = self.text == AUTO, effort is Effort.MAX
        self.meter = Meter(executor.progress, model, tokens, plans, writes, options.has_size_target, tunes)
        self._plans_left = plans
        if output:
            check_room(output)

    def sensitivities(self) -> dict[str, Sensitivity]:
        return self._survey.sensitivities(with_feedback=True)

    def divergences(self, groups: Sequence[Mapping[str, Step]], predicted: Sequence[float]) -> list[float]:
        """On the held-out text, with only one group's tensors quantized at a time."""
        variants = []
        with self._computing():
            for steps, expected in zip(groups, predicted, strict=True):
                model = replace(self.network.model, tensors={name: self.network.model.tensors[name] for name in steps})
                tensors = self._rounded(self._plain(Plan(model, steps)))
                variants.append(Variant(tensors, max(1, math.sqrt(_MEASURABLE / expected))))
            found = self._compare(variants)
        return [divergence / variant.amplification**2 for divergence, variant in zip(found, variants, strict=True)]

    def quantize(self, plan: Plan) -> tuple[Model, list[str]]:
        """The plan's result, which reads from the journal until that is discarded, and notes."""
        tensors = self.network.model.tensors
        wanted = [name for name, tensor in tensors.items() if _rounds(tensor, plan.steps[name].codec)]
        if not wanted:
            return self._plain(plan), ["No tensor is rounded to a quantized type, so there is nothing to calibrate."]
        with self._computing():
            # The twin is what an imatrix of the same text would give.
            steps = {name: self._with_importance(name, step) for name, step in plan.steps.items()}
            twin = self._plain(replace(plan, steps=steps))
            plain = {name: twin.tensors[name] for name in wanted}
            if self.effort is Effort.MAX:
                rounded = Corrector(self._rounder, plain, partial(self.meter.add, Stage.CORRECTION)).rounded()
            else:
                rounded = self._rounded(twin)
            ours, twins = self._compare([Variant(rounded), Variant(plain)])
        self._plans_left -= 1
        for stage in Stage if self._plans_left <= 0 else ():
            self.meter.finish(stage)
        scores = f"On held-out text the KL divergence is {ours:.4f}, against {twins:.4f} with an imatrix alone."
        if twins + _NOISE < _CLEARLY_BETTER * ours:
            return twin, [f"Calibration did not help, so its text served only as an imatrix. {scores}"]
        return replace(twin, tensors={**twin.tensors, **rounded}), [*self._notes(wanted), Detail(scores)]

    def imatrix(self) -> Model:
        """What `gguftool imatrix` would write for the same text."""
        survey, (chunks, length) = self._survey, self._tokens.shape
        sums = {name: each for name, each in survey.sums.items() if roles.layer_of(name) is not None}
        return imatrix_model(sums, Path(self.text).name, chunks, length, survey.sensitivities(with_feedback=False))

    def _computing(self) -> AbstractContextManager[None]:
        return computing(self.threads, exact=False)

    def _plain(self, plan: Plan) -> Model:
        return apply_plans([plan], self.effort, Executor(self.threads))[0]

    def _with_importance(self, name: str, step: Step) -> Step:
        if name not in self._survey.sums:
            return step
        (squares, counts), columns = self._survey.sums[name], self._survey.columns(name)

        def importance(matrix: int) -> Floats:
            """An expert that no token reached keeps its guess."""
            if step.importance and not counts[matrix].any():
                return step.importance(matrix)
            means: Floats = (squares[matrix] / counts[matrix].clip(1)).astype("float32")
            return means if len(counts) > 1 or columns is None else with_fisher(means, columns)

        return replace(step, importance=importance, guessed=False)

    def _rounded(self, plain: Model) -> dict[str, Tensor]:
        tensors = self.network.model.tensors
        wanted = {name: t for name, t in plain.tensors.items() if name in tensors and _rounds(tensors[name], t.codec)}
        return {name: self._rounder.rounded(name, tensor) for name, tensor in wanted.items()}

    def _compare(self, variants: Sequence[Variant]) -> list[float]:
        tokens = self._survey.sample.for_checks()
        return divergences(self.network, tokens, variants, partial(self.meter.add, Stage.CHECKS))

    @cached_property
    def _rounder(self) -> Rounder:
        weights = sum(tensor.size for tensor in self.network.model.tensors.values())
        return Rounder(self._survey, self.effort, self.threads, lambda n: self.meter.add(Stage.ROUNDING, n / weights))

    @cached_property
    def _survey(self) -> Survey:
        with self._computing():
            return Survey(self.network, Sample.of(self._tokens), self._journal, self.meter)

    @cached_property
    def _tokens(self) -> torch.Tensor:
        if self._read is not None:
            return self._read
        if saved := self._journal.read(_TEXT):
            self.meter.finish(Stage.WRITING)
            return torch.from_numpy(saved[0][_TEXT])
        with self._computing():
            tokens = read_chunks(AUTO, self.network, None, self.chunks, self.meter.follow(Stage.WRITING))
        self._journal.write(_TEXT, {_TEXT: tokens.numpy()})
        return tokens

    @cached_property
    def _journal(self) -> Journal:
        """Only a run with the same files and tokens may take it up."""
        files = [InputFile.at(path) for path in self.network.model.sources]
        reshaping = self.options.prune_layers, self.options.override_kv, self.merged
        text = self.chunks if self._read is None else (self._read.shape, self._read.numpy().tobytes())
        fingerprint = hashlib.sha256(ascii((version("gguftool"), files, text, reshaping)).encode()).hexdigest()
        if self.output:
            return Journal(self.output, fingerprint)
        self._temporary = tempfile.TemporaryDirectory()
        return Journal(Path(self._temporary.name, "dry-run"), fingerprint)

    def _notes(self, wanted: Sequence[str]) -> Iterator[str]:
        survey, tensors = self._survey, self.network.model.tensors
        if survey.resumed:
            done = min(survey.resumed, self.network.depth)
            yield Detail(f"Calibration resumed after layer {done} of {self.network.depth}.")
        causes: dict[str, list[Matrix]] = defaultdict(list)
        reached = {matrix.name for matrix in survey.has_feedback}
        for name in wanted:
            if name not in reached and name != roles.EMBEDDING:
                causes["transformers does not multiply with them"].append(Matrix(name))
            elif name in reached and Matrix(name) not in survey.has_feedback:
                stacked = (Matrix(name, expert) for expert in range(tensors[name].matrices))
                causes["no token reached them"] += [matrix for matrix in stacked if matrix not in survey.has_feedback]
        count = len(wanted) - len(causes["transformers does not multiply with them"])
        yield Detail(f"Calibrated {count} of the {counted(wanted)} to quantize, on {survey.sample.tokens:,} tokens.")
        unhelped = {matrix.name for matrix, helps in survey.has_feedback.items() if not helps}
        if names := [name for name in wanted if name in unhelped]:
            yield Detail(f"Error feedback did not help on held-out text in {counted(names)}: {listing(names)}.")
        for cause, matrices in causes.items():
            names = list(dict.fromkeys(matrix.name for matrix in matrices))
            experts = sum(matrix.expert is not None for matrix in matrices)
            note = f"The plain encoder stands in ({cause}) in {counted(names)}: {listing(names)}."
            if names:
                yield f"{note} Of the stacked matrices, that concerns {experts}." if experts else note


def _rounds(tensor: Tensor, codec: Codec) -> bool:
    return codec.kind == "quantized" and codec != tensor.codec and not codec.adopt(tensor.codec)
