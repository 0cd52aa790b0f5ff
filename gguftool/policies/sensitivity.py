"""Predict the KL divergence that storing a tensor in some type adds to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gguftool import formats
from gguftool.arch import roles
from gguftool.arch.roles import Role
from gguftool.core import Codec, Floats, Model, Step, Tensor
from gguftool.formats.plain import F32
from gguftool.tensors import views
from gguftool.tensors.recode import normalized, recode

INPUT_BLOCKS = (32, 256)
# The errors of weights add up from token to token, which makes their true cost about 1.4 times what is predicted.
# Those of inputs do not.
_INPUT_WEIGHT = 0.7

_SAMPLE_WEIGHTS = 1 << 15
_LEAST_ROWS = 16

# The divergence from a relative squared error of 1 in that role's matrix of every layer. These are near the medians
# that calibration measures on SmolLM2-135M; GPT-2's are about half as large.
_ROLES = {
    Role.ATTN_Q: 1.3,
    Role.ATTN_K: 1.5,
    Role.ATTN_V: 3.4,
    Role.ATTN_QKV: 4.0,
    Role.ATTN_OUTPUT: 0.9,
    Role.FFN_GATE: 2.2,
}
_OTHER_ROLE, _EMBEDDING_ROLE = 2.5, 0.5
# The feed-forward blocks at either end count more: up to 30 times in SmolLM2, and hardly at all in GPT-2.
_FIRST_LAYER, _LAST_LAYER = 2.0, 4.0
# The divergence from a squared error of 1 in every logit.
_PER_LOGIT = 0.35
_LOUDEST = 100
_MOST_LOST = 0.5
_MOST_EXPERTS = 16


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The divergence is the sum over columns of their weight times their mean squared error."""

    columns: Floats
    rows: Floats | None = None
    """How much each row counts in the mean; None if all count alike."""
    inputs: Floats | None = None
    """The divergence from rounding the matrix's inputs to 8 bits, for each of `INPUT_BLOCKS`."""

    def input_cost(self, codec: Codec) -> float:
        """What it adds that llama.cpp rounds the inputs on a CPU, in blocks whose size depends on the weights' type."""
        block = formats.by_name(codec.activation).block if codec.activation else 1
        if self.inputs is None or block not in INPUT_BLOCKS:
            return 0
        return _INPUT_WEIGHT * float(self.inputs[INPUT_BLOCKS.index(block)])


def with_fisher(squares: Floats, columns: Floats) -> Floats:
    """An encoder's importance, from the inputs' mean squares and a sensitivity's columns.

    Only the second knows of the few tokens that attention sinks into, but it comes from less text.
    """
    total = columns.sum(dtype=np.float64)
    return ((squares + columns * (squares.sum(dtype=np.float64) / total)) / 2).astype(np.float32) if total else squares


def divergences(tensor: Tensor, codecs: Sequence[Codec], sensitivity: Sensitivity) -> list[float]:
    """For each type, found by encoding a sample of the rows."""
    values, weights = _sample(tensor, sensitivity.rows), sensitivity.columns
    energy = np.square(values, dtype=np.float64).mean()

    def divergence(codec: Codec) -> float:
        encoded = recode(views.constant(values, F32), codec, importance=lambda _: weights)
        errors = np.square(encoded.values(0, len(values)) - values, dtype=np.float64).mean(axis=0)
        # What is lost of the signal must be made up by a gain, or else counts as an error of its own.
        kept = 1 - min(errors.mean() / energy, _MOST_LOST) if energy > 0 else 1
        # A float type lets NaN through, and the types are then as good as one another.
        return float(np.nan_to_num((errors * weights).sum() / kept**2, posinf=0))

    return [0.0 if codec == tensor.codec else divergence(codec) for codec in codecs]


def _sample(tensor: Tensor, shares: Floats | None = None) -> Floats:
    """Rows spread evenly, or by their shares."""
    count = min(tensor.rows, max(_LEAST_ROWS, _SAMPLE_WEIGHTS // tensor.width))
    marks = (np.arange(count) + 0.5) / count
    if shares is None or not shares.any():
        return views.take(tensor, (marks * tensor.rows).astype(int)).values(0, count)
    totals = shares.cumsum(dtype=np.float64)
    return views.take(tensor, totals.searchsorted(marks * totals[-1])).values(0, count)


def _importance(tensor: Tensor, step: Step) -> Floats:
    if step.importance is None or tensor.width != tensor.shape[-1]:
        return np.ones(tensor.width, np.float32)
    matrices = range(0, tensor.matrices, -(-tensor.matrices // _MOST_EXPERTS))
    return normalized(np.mean([step.importance(matrix) for matrix in matrices], axis=0))


@dataclass(frozen=True)
class Estimator:
    """Sensitivities without running the model: from each tensor's role, and its importance, measured or guessed."""

    model: Model
    steps: Mapping[str, Step]

    def sensitivity(self, name: str) -> Sensitivity:
        tensor, is_embedding = self.model.tensors[name], roles.role_of(name) in roles.EMBEDDINGS
        importance = np.ones(tensor.width, np.float32) if is_embedding else _importance(tensor, self.steps[name])
        # A few channels are enormous on the first token only. At face value they would make the rest look free to lose.
        importance = np.minimum(importance, _LOUDEST * np.median(importance))
        energy = np.square(_sample(tensor), dtype=np.float64).mean() * importance.sum(dtype=np.float64)
        weight = _EMBEDDING_ROLE if is_embedding else self._role_weight(roles.parse(name))
        columns = importance * (weight / energy if energy > 0 else 0)
        if name == roles.head_of(self.model.tensors) and (inputs := self._head_inputs(name)) is not None:
            columns = _PER_LOGIT * inputs + (columns if is_embedding else 0)
        return Sensitivity(np.nan_to_num(columns, posinf=0).astype(np.float32))

    @cached_property
    def _last_layer(self) -> int:
        return max(roles.layer_of(name) or 0 for name in self.model.tensors)

    def _role_weight(self, name: roles.TensorName) -> float:
        ends = {0: _FIRST_LAYER, self._last_layer: _LAST_LAYER} if name.role in roles.FEED_FORWARD else {}
        weight = _OTHER_ROLE if name.is_shared_expert else _ROLES.get(name.role, _OTHER_ROLE)
        return weight * ends.get(name.layer or 0, 1) / (self._last_layer + 1)

    def _head_inputs(self, head: str) -> Floats | None:
        """The mean square of each input to the output layer, which an imatrix seldom has.

        The last feed-forward block sees nearly the same residual stream, through another norm.
        """
        tensors, width = self.model.tensors, self.model.tensors[head].width

        def squares(role: Role, layer: int | None = None, ending: str = "weight") -> Floats | None:
            vector = tensors.get(roles.norm_name(role, layer, ending))
            fits = vector and vector.shape == (width,) and vector.codec.kind == "float"
            return np.square(vector.values(0, vector.rows)).reshape(-1) if vector and fits else None

        if (importance := self.steps[head].importance) and not self.steps[head].guessed:
            return importance(0)
        if (gain := squares(Role.OUTPUT_NORM)) is None:
            return None
        measured = (name for name, step in self.steps.items() if step.importance and not step.guessed)
        last = [
            name
            for name in measured
            if (roles.role_of(name), roles.layer_of(name), tensors[name].width)
            == (Role.FFN_UP, self._last_layer, width)
        ]
        if last and (earlier := squares(Role.FFN_NORM, self._last_layer)) is not None:
            name = min(last, key=len)
            stream = _importance(tensors[name], self.steps[name]) / np.maximum(earlier, 1e-3 * earlier.mean() or 1)
            gain = gain * stream / stream.mean()
        bias = squares(Role.OUTPUT_NORM, ending="bias")
        return gain if bias is None else gain + bias
