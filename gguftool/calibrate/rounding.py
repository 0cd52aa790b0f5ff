"""Round each matrix with what the survey knows of it, and keep the result in the journal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from gguftool.calibrate.feedback import encode_with_feedback
from gguftool.calibrate.hessian import Hessian
from gguftool.calibrate.inputs import Inputs
from gguftool.calibrate.network import Matrix
from gguftool.calibrate.regression import Regression
from gguftool.calibrate.row_feedback import RowFeedback
from gguftool.calibrate.survey import Survey, record_of
from gguftool.core import LOSS, Codec, Effort, Floats, Parts, Tensor
from gguftool.core.errors import GGUFToolError, about
from gguftool.core.executor import Executor
from gguftool.formats import kernels
from gguftool.formats.global_scale import GLOBAL_SCALE, GloballyScaled
from gguftool.formats.plain import F32
from gguftool.tensors import views
from gguftool.tensors.recode import recode

_SLAB_WEIGHTS = 1 << 24
_GAIN_ROWS, _MOST_GAIN = 64, 1.5
# Types with more bits than this lose less than a thousandth of the signal.
_GAIN_BITS = 6


class Rounder:
    """A matrix is rounded to a type once, however many plans ask for it. `advance` is told its number of weights."""

    def __init__(self, survey: Survey, effort: Effort, threads: int, advance: Callable[[int], None]) -> None:
        self.survey, self.effort, self.threads, self.advance = survey, effort, threads, advance
        self._done: set[str] = set()

    def rounded(self, name: str, plain: Tensor) -> Tensor:
        """It reads from the journal, and where no token reached a matrix from `plain`, the uncalibrated result."""
        if Matrix(name) in self.survey.has_feedback:
            return self._from_journal(self._record(Matrix(name), plain), plain)
        experts = [Matrix(name, expert) for expert in range(plain.matrices)]
        records = {m.expert: self._record(m, plain) for m in experts if m in self.survey.has_feedback}
        height = plain.rows // plain.matrices

        def expert_rows(expert: int, lo: int, hi: int) -> Parts:
            if expert not in records:
                return plain.read(lo, hi)
            return self.survey.journal.rows(records[expert], lo - expert * height, hi - expert * height)

        def read(lo: int, hi: int) -> Parts:
            return views.join([expert_rows(*span) for span in views.by_matrix(lo, hi, height)])

        return Tensor(plain.shape, plain.codec, read) if records else plain

    def saved(self, name: str, plain: Tensor, plan: str) -> Tensor | None:
        """What `corrected` gave in an earlier run."""
        record = self._name(Matrix(name), plain, plan)
        return self._from_journal(record, plain) if self.survey.journal.has(record) else None

    def corrected(self, name: str, plain: Tensor, plan: str, regression: Regression) -> Tensor:
        """Rounded with the regression's change, which holds only for this `plan`."""
        return self._from_journal(self._record(Matrix(name), plain, plan, regression), plain)

    def _from_journal(self, record: str, plain: Tensor) -> Tensor:
        return Tensor(plain.shape, plain.codec, partial(self.survey.journal.rows, record))

    def _name(self, matrix: Matrix, plain: Tensor, plan: str | None) -> str:
        scale = _global_scale(matrix, plain)
        parts = plain.codec.name, None if scale is None else scale.tobytes().hex(), self.effort.name.lower(), plan
        return record_of(matrix, ".".join(filter(None, parts)))

    def _record(
        self, matrix: Matrix, plain: Tensor, plan: str | None = None, regression: Regression | None = None
    ) -> str:
        if (record := self._name(matrix, plain, plan)) not in self._done:
            if not self.survey.journal.has(record):
                with about(matrix.name):
                    self.survey.journal.write(record, self._round(matrix, plain, regression))
            self._done.add(record)
            self.advance(len(range(*matrix.rows(plain))) * plain.width)
        return record

    def _round(self, matrix: Matrix, plain: Tensor, regression: Regression | None) -> Parts:
        source, codec = self.survey.network.model.tensors[matrix.name], plain.codec
        top, bottom = matrix.rows(source)
        inputs = self.survey.inputs(matrix)
        change = regression.change(inputs, self.survey.trace(matrix)) if regression else None
        encode = _Encoder(codec, _global_scale(matrix, plain), inputs, inputs.hessian(), self.effort, self.threads)
        gain = 1.0
        if 8 * codec.nbytes(source.shape) < _GAIN_BITS * source.size:
            count = min(_GAIN_ROWS, bottom - top)
            gain = _gain(encode, views.take(source, top + np.arange(count) * (bottom - top) // count).values(0, count))
        feedback = self.survey.row_feedback(matrix)
        step, slabs = bottom - top if feedback else max(1, _SLAB_WEIGHTS // source.width), []
        for lo in range(top, bottom, step):
            weights = source.values(lo, min(lo + step, bottom))
            wanted = weights if change is None else weights + change[lo : lo + step]
            parts = _across_rows(encode, wanted, gain, feedback) if feedback else encode(wanted * np.float32(gain))
            loss = kernels.measure.loss(weights, codec.decode(parts))
            if not np.isfinite(loss).all():
                raise GGUFToolError(f"it holds NaN, infinity or a value too large for {codec}")
            slabs.append({**parts, LOSS: loss})
        return views.join(slabs)


def _global_scale(matrix: Matrix, plain: Tensor) -> Floats | None:
    """The plain encoder has found the one that this matrix shares with others."""
    top = matrix.rows(plain)[0]
    return plain.read(top, top + 1)[GLOBAL_SCALE] if isinstance(plain.codec, GloballyScaled) else None


@dataclass(frozen=True, eq=False)
class _Encoder:
    codec: Codec
    global_scale: Floats | None
    inputs: Inputs
    hessian: Hessian | None
    effort: Effort
    threads: int

    def __call__(self, values: Floats) -> Parts:
        codec, beside = self.codec, {}
        if isinstance(codec, GloballyScaled) and self.global_scale is not None:
            beside[GLOBAL_SCALE] = self.global_scale.repeat(len(values), 0)
            values, codec = (values / self.global_scale).clip(-codec.largest, codec.largest), codec.bare
        if self.hessian:
            with np.errstate(over="ignore", invalid="ignore"):  # which show in the loss
                return encode_with_feedback(codec, values, self.hessian, self.effort, self.threads) | beside
        importance = self.inputs.importance().cpu().numpy()
        lazy = recode(views.constant(values, F32), codec, self.effort, lambda _: importance)
        chunks = Executor(self.threads).map(lambda tensor, lo, hi: tensor.read(lo, hi), [lazy])
        return views.join([parts for _, parts in chunks]) | beside


def _gain(encode: _Encoder, weights: Floats) -> float:
    """What to multiply the weights by before rounding, so that the outputs keep their size.

    Least-squares scales shrink a matrix by about its relative squared error: 3% at 3 bits. Unlike the rest of the
    error, that adds up. In the attention of a 3-bit SmolLM2-1.7B, it adds 15% to the divergence.
    """
    examples = encode.inputs.examples.cpu()
    exact, found = (examples @ torch.from_numpy(each).T for each in (weights, encode.codec.decode(encode(weights))))
    ratio = exact.square().sum() / (exact * found).sum()
    return float(ratio.nan_to_num(1).clamp(1, _MOST_GAIN))


def _across_rows(encode: _Encoder, weights: Floats, gain: float, feedback: RowFeedback) -> Parts:
    blocks, slabs, rows = torch.from_numpy(weights)[feedback.order], [], []
    errors = torch.empty_like(blocks)
    for turn in feedback.turns():
        targets = torch.baddbmm(blocks[:, turn], feedback.shares[:, : turn.start, turn].mT, errors[:, : turn.start])
        slabs.append(encode(targets.mul_(gain).flatten(0, 1).numpy()))
        errors[:, turn] = blocks[:, turn] - torch.from_numpy(encode.codec.decode(slabs[-1])).view_as(targets)
        rows.append(feedback.order[:, turn].flatten())
    back = torch.cat(rows).argsort().numpy()
    return {name: part[back] for name, part in views.join(slabs).items()}
