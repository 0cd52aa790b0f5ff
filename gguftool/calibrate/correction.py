"""`--effort max`: round layer by layer, so that each layer makes up for the errors of those before it.

The text goes through the original and the rounded model side by side. Part of the difference between their residual
streams can be predicted from the inputs of the next matrix that writes to the stream. A ridge regression finds that
part, and it is added to the matrix's weights before they are rounded.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from gguftool.arch.roles import EMBEDDING
from gguftool.calibrate.device import rough
from gguftool.calibrate.network import Matrix, Multiply
from gguftool.calibrate.products import Products, batches
from gguftool.calibrate.regression import Regression
from gguftool.calibrate.replay import Replay, Writer, find_writers
from gguftool.calibrate.rounding import Rounder
from gguftool.calibrate.spill import Keep, Kept, in_memory, on_disk
from gguftool.calibrate.states import State, States
from gguftool.core import Tensor


class Corrector:
    """`plain` has the tensors to round, as they would be without calibration. `advance` is told each share of the
    text's way through the layers."""

    def __init__(self, rounder: Rounder, plain: Mapping[str, Tensor], advance: Callable[[float], None]) -> None:
        self.rounder, self.plain, self.advance = rounder, plain, advance
        self.survey, self.network = rounder.survey, rounder.survey.network
        self._rounded: dict[str, Tensor] = {}
        # A correction suits only the types that came before it.
        types = [(name, tensor.codec.name) for name, tensor in plain.items()]
        self._plan = hashlib.sha256(ascii(types).encode()).hexdigest()[:16]
        self._exact, self._ours = Products(self.network), Products(self.network, self._tensor)
        sample, folder = self.survey.sample, self.survey.journal.folder.parent
        self._originals, self._states = (States(folder, self.network.device) for _ in range(2))
        self._batches = [
            (batch, side is sample.held_out)
            for side in (sample.fitted, sample.held_out)
            for batch in batches(self.network, side)
        ]

    def rounded(self) -> dict[str, Tensor]:
        network = self.network
        for batch, _ in self._batches:
            self._originals.append(network.embed(batch))
            rows = network.embedding_rows(batch, self._tensor(EMBEDDING))
            self._states.append(network.embed(batch, rows, self._ours))
        for index in range(network.depth):
            with on_disk(self.survey.journal.folder.parent) as keep:
                self._round_layer(index, keep)
        return {name: self._tensor(name) for name in self.plain}

    def _tensor(self, name: str) -> Tensor:
        if name in self.plain and name not in self._rounded:
            self._rounded[name] = self.rounder.rounded(name, self.plain[name])
        return self._rounded.get(name) or self.network.model.tensors[name]

    def _round_layer(self, index: int, keep: Keep) -> None:
        writers = []
        for writer in find_writers(self.network, index, self._states[0]):
            name = writer.matrix.name
            if name not in self.plain or writer.matrix not in self.survey.has_feedback:
                continue
            if saved := self.rounder.saved(name, self.plain[name], self._plan):
                self._rounded[name] = saved
            else:
                writers.append(writer)
        step = 1 / (self.network.depth * len(self._batches))
        goals = self._advance_originals(index, writers, keep, partial(self.advance, step / 2))
        replays = [Replay(self.network, self._ours, keep) for _ in self._batches]
        for writer in writers:
            regression = Regression()
            for place, (batch, held_out) in enumerate(self._batches):
                goal, inputs = (kept().float() for kept in goals[writer][place])
                others = replays[place].multiplier(writer.later)
                misses = self._misses(index, self._states[place], writer.matrix, others, goal)
                regression.add(inputs, misses, batch.shape[1], held_out)
                self.advance(step / 2 / len(writers))
            self._exact.clear()
            name = writer.matrix.name
            self._rounded[name] = self.rounder.corrected(name, self.plain[name], self._plan, regression)
        for place, replay in enumerate(replays):
            self._states[place] = self.network.run_layer(index, self._states[place], replay.multiplier(remembers=False))
            self.advance(0 if writers else step / 2)
        self._ours.clear()

    def _advance_originals(
        self, index: int, writers: Sequence[Writer], keep: Keep, advance: Callable[[], None]
    ) -> dict[Writer, list[tuple[Kept, Kept]]]:
        """For each writer and batch: what the original layer gives if it stops after the writer, and its inputs.

        The rounded model's inputs predict the misses no better, and would need a covariance of their own.
        """
        goals: dict[Writer, list[tuple[Kept, Kept]]] = {writer: [] for writer in writers}
        seen: dict[Matrix, Kept] = {}

        def watched(matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
            if any(matrix == writer.matrix for writer in writers):
                seen[matrix] = keep(inputs := rough(inputs))
            return self._exact(matrix, inputs)

        for place, state in enumerate(self._originals):
            replay = Replay(self.network, watched, in_memory)
            self._originals[place] = whole = self.network.run_layer(index, state, replay.multiplier())
            for writer in writers:
                cut = self.network.run_layer(index, state, replay.multiplier(writer.later)) if writer.later else whole
                goals[writer].append((keep(cut.hidden), seen[writer.matrix]))
            advance()
        self._exact.clear()
        return goals

    def _misses(self, index: int, state: State, matrix: Matrix, others: Multiply, goal: torch.Tensor) -> torch.Tensor:
        """What a writer's outputs would have to gain, before it is rounded, to bring the stream to the goal."""
        outputs: list[torch.Tensor] = []

        def multiply(asked: Matrix, inputs: torch.Tensor) -> torch.Tensor:
            if asked != matrix:
                return others(asked, inputs)
            outputs.append(self._exact(matrix, inputs).requires_grad_())
            return outputs[0].clone()

        with torch.enable_grad():
            found = self.network.run_layer(index, state, multiply).hidden
        return _pulled_back(goal - found, found, outputs[0])


def _pulled_back(change: torch.Tensor, found: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """The change in `outputs` that makes this change in `found`.

    In most models they are the same. Some first scale or normalize the outputs, by a factor for each token and one
    for each column, which random signs measure. The faint columns are not asked to make up for their faintness.
    """
    (pull,) = torch.autograd.grad(found, outputs, change, retain_graph=True)
    reach = torch.autograd.grad(found, outputs, torch.ones_like(change).copysign_(change))[0].square()
    columns = reach.mean(0) / reach.mean()
    return (pull / (reach.mean(1, keepdim=True) * columns.clamp_min(columns.median()))).nan_to_num_(0, 0, 0)
