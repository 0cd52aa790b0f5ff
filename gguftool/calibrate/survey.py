"""Run the original model on the text once, and keep in the journal all that any plan's rounding needs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gguftool.arch.roles import EMBEDDING
from gguftool.calibrate.activations import Sums, add_squares
from gguftool.calibrate.fisher import Fisher, measure_fisher, sensitivities
from gguftool.calibrate.inputs import Inputs, Moments
from gguftool.calibrate.journal import Journal
from gguftool.calibrate.meter import Meter, Stage
from gguftool.calibrate.network import Matrix, Network
from gguftool.calibrate.pivots import Pivots
from gguftool.calibrate.products import Products, batches, chunk_length, finite
from gguftool.calibrate.row_feedback import RowFeedback
from gguftool.calibrate.sample import Sample
from gguftool.calibrate.spill import Keep, on_disk
from gguftool.calibrate.states import State, States
from gguftool.core import Floats
from gguftool.policies.sensitivity import Sensitivity

_FISHER, _LOOKUPS, _ROWS, _PIVOTS = "fisher", "lookups", "rows", "pivots"
Arrays = dict[str, NDArray[Any]]


def record_of(matrix: Matrix, kind: str) -> str:
    return ".".join(str(part) for part in (*matrix, kind) if part is not None)


class Survey:
    """Making one runs the model, or as much of it as the journal lacks."""

    def __init__(self, network: Network, sample: Sample, journal: Journal, meter: Meter) -> None:
        self.network, self.sample, self.journal = network, sample, journal
        self.has_feedback: dict[Matrix, bool] = {}
        """The matrices that tokens reached, and whether error feedback helped on the held-out ones."""
        self.sums: dict[str, Sums] = {}
        self._costs: Arrays = {}
        self._fisher, note = self._saved_fisher() or self._measure_fisher(meter)
        self._traces = {Matrix(name, expert): (first, rest) for name, expert, first, rest in note["traces"]}
        self._records = set(note["records"])
        """Of the matrices that have feedback across rows, or pivots."""
        meter.finish(Stage.FISHER)
        self.resumed = next((index for index in range(network.depth + 1) if not self._load(index)), network.depth + 1)
        """How many layers an earlier run had measured. The output layer counts as one."""
        if self.resumed <= network.depth:
            self._measure_inputs(partial(meter.add, Stage.INPUTS))
        meter.finish(Stage.INPUTS)

    def inputs(self, matrix: Matrix) -> Inputs:
        return Inputs.of(self.journal.arrays(record_of(matrix, "inputs")), self.network.device)

    def trace(self, matrix: Matrix) -> float:
        """Of its Hessian, but for first tokens and pivots. If no gradient reached it, its inputs alone count."""
        return self._traces.get(matrix, (0, 0))[1] or 1

    def columns(self, name: str) -> Floats | None:
        """Of a tensor's sensitivity without error feedback."""
        return self._fisher.get(f"columns/{name}")

    def row_feedback(self, matrix: Matrix) -> RowFeedback | None:
        tensors = self._tensors_in(record_of(matrix, _ROWS), torch.device("cpu"))
        return RowFeedback(**tensors) if tensors else None

    def _pivots(self, matrix: Matrix) -> Pivots | None:
        tensors = self._tensors_in(record_of(matrix, _PIVOTS), self.network.device)
        return Pivots(**tensors) if tensors else None

    def _tensors_in(self, record: str, device: torch.device) -> dict[str, torch.Tensor]:
        arrays = self.journal.arrays(record) if record in self._records else {}
        return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}

    def sensitivities(self, *, with_feedback: bool) -> dict[str, Sensitivity]:
        found = {}
        for key, columns in self._fisher.items():
            kind, _, name = key.partition("/")
            if kind != "columns":
                continue
            rows = self._fisher.get(f"rows/{name}")
            if with_feedback:
                columns = self._costs.get(name, columns)
                if rows is not None and (left := self._fisher.get(f"left/{name}")) is not None:
                    columns, rows = columns * (rows @ left / rows.sum()), rows * left
            found[name] = Sensitivity(columns, rows, self._fisher.get(f"inputs/{name}"))
        return found

    def _saved_fisher(self) -> tuple[Arrays, Any] | None:
        saved = self.journal.read(_FISHER)
        return saved if saved and all(map(self.journal.has, saved[1]["records"])) else None

    def _measure_fisher(self, meter: Meter) -> tuple[Arrays, Any]:
        arrays: Arrays = {}
        note: dict[str, list[Any]] = {"traces": [], "records": []}

        def write(record: str, tensors: Mapping[str, torch.Tensor]) -> None:
            self.journal.write(record, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})
            note["records"].append(record)

        def noted(found: tuple[Matrix, Fisher]) -> tuple[Matrix, Fisher]:
            matrix, fisher = found
            if pivots := fisher.pivots.pivots():
                write(record_of(matrix, _PIVOTS), pivots._asdict())
            rest = max(0, fisher.rest - fisher.pivots.trace) if pivots else fisher.rest
            note["traces"].append((*matrix, fisher.first, rest))
            if fisher.lookups is not None:
                arrays[_LOOKUPS] = fisher.lookups.cpu().numpy()
            if matrix.expert is None and fisher.gradients and (helpful := fisher.gradients.feedback()):
                feedback, arrays[f"left/{matrix.name}"] = helpful[0], helpful[1].numpy()
                write(record_of(matrix, _ROWS), vars(feedback))
            return found

        sample, advance = self.sample.for_fisher(), partial(meter.add, Stage.FISHER)
        found = measure_fisher(self.network, sample.fitted, sample.held_out, self.journal.folder.parent, advance)
        for name, sensitivity in sensitivities(map(noted, found)).items():
            arrays |= {f"{kind}/{name}": each for kind, each in vars(sensitivity).items() if each is not None}
        self.journal.write(_FISHER, arrays, note)
        return arrays, note

    def _load(self, index: int) -> bool:
        """Take up a layer's results, if all of them are in the journal."""
        if not (saved := self.journal.read(f"layer.{index}")):
            return False
        arrays, matrices = saved
        found = {Matrix(name, expert): has_feedback for name, expert, has_feedback in matrices}
        if not all(self.journal.has(record_of(matrix, "inputs")) for matrix in found):
            return False
        self.has_feedback |= found
        for key, array in arrays.items():
            kind, _, name = key.partition("/")
            if kind == "costs":
                self._costs[name] = array
            elif kind == "squares":
                self.sums[name] = Sums(array, arrays[f"counts/{name}"])
        return True

    def _measure_inputs(self, advance: Callable[[float], None]) -> None:
        network, products = self.network, Products(self.network)
        states, sides = States(self.journal.folder.parent, network.device), []
        for is_held_out, tokens in enumerate((self.sample.fitted, self.sample.held_out)):
            for batch in batches(network, tokens):
                states.append(network.embed(batch))
                sides.append(bool(is_held_out))
        for index in range(network.depth + 1):
            with on_disk(self.journal.folder.parent) as keep:
                recorder = _Recorder(products, keep)
                for place, (state, is_held_out) in enumerate(zip(states, sides, strict=True)):
                    if index < network.depth:
                        multiply = partial(recorder.multiply, state, is_held_out) if index >= self.resumed else products
                        states[place] = state = network.run_layer(index, state, multiply)
                        finite(state.hidden, f"the model's layer {index} gives")
                        advance(1 / (network.depth * len(sides)))
                    elif network.head:
                        recorder.add(network.head, network.head_inputs(state), None, is_held_out)
                products.clear()
                if index >= self.resumed:
                    self._write_layer(index, recorder)

    def _write_layer(self, index: int, recorder: _Recorder) -> None:
        arrays: dict[str, Any] = {}
        matrices = []
        while recorder.sharing:
            moments, sharing = recorder.sharing.popitem()
            if not moments.tokens:
                continue
            covariance = moments.covariance()
            for matrix in sharing:
                first, rest = self._traces.get(matrix, (0, 0))
                lookups = torch.from_numpy(self._fisher[_LOOKUPS]).to(self.network.device)
                noise = lookups if matrix.name == EMBEDDING else None
                inputs, costs = covariance.weighed(first, self.trace(matrix), noise, self._pivots(matrix))
                self.journal.write(record_of(matrix, "inputs"), inputs.arrays())
                matrices.append((*matrix, math.isfinite(inputs.ridge)))
                if rest:
                    arrays[f"costs/{matrix.name}"] = (
                        arrays.get(f"costs/{matrix.name}", np.float32(0)) + costs.cpu().numpy()
                    )
        for name, sums in recorder.sums.items():
            arrays |= {f"{kind}/{name}": array for kind, array in sums._asdict().items()}
        self.journal.write(f"layer.{index}", arrays, matrices)
        if not self._load(index):
            raise self.journal.changed()


@dataclass
class _Recorder:
    """Gathers the inputs of one layer's matrices. An expert's wait on disk, so that only one has a covariance."""

    products: Products
    keep: Keep
    sums: dict[str, Sums] = field(default_factory=dict)
    sharing: dict[Moments, list[Matrix]] = field(default_factory=lambda: defaultdict(list))
    """The matrices that get the same inputs, as Q, K and V do, or gate and up."""
    _moments: dict[Matrix, Moments] = field(default_factory=dict)
    _latest: tuple[torch.Tensor, Moments] | None = None

    def multiply(self, state: State, held_out: bool, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        self.add(matrix, inputs, chunk_length(matrix, inputs, state.tokens), held_out)
        return self.products(matrix, inputs)

    def add(self, matrix: Matrix, inputs: torch.Tensor, length: int | None, held_out: bool) -> None:
        add_squares(self.sums, self.products.network, matrix, inputs)
        shared = self._latest[1] if self._latest and self._latest[0].is_set_to(inputs) else None
        if matrix not in self._moments:
            self._moments[matrix] = shared or Moments(None if matrix.expert is None else self.keep)
            self.sharing[self._moments[matrix]].append(matrix)
        if (moments := self._moments[matrix]) is not shared:
            moments.add(inputs, length, held_out)
        self._latest = inputs, moments
