"""`--effort max`: tune the scales of a quantized model, end to end, against the original's predictions.

Rounding sees one matrix at a time, but some errors add up through the layers, and scales elsewhere can cancel them. So
each row, and each block of it, gets a gain, which gradient descent on the KL divergence moves. The text is used once:
every batch is new to the gains, so they cannot learn it by heart. One layer's weights are in memory at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from gguftool.arch import roles
from gguftool.arch.roles import EMBEDDING
from gguftool.calibrate.device import float_product, rough
from gguftool.calibrate.network import Matrix, Network
from gguftool.calibrate.states import HIDDEN
from gguftool.core import LOSS, Floats, Parts, Tensor
from gguftool.formats import kernels
from gguftool.formats.rescaling import gain_span, rescaled

_STEP_TOKENS = 512
# The learning rates, as shares of a matrix's relative error over the root of the number of steps. With SmolLM2-135M in
# Q4_0, these took the divergence on other text from 0.0835 to 0.0804; rates of 0.2 and 0.1 raised it to 0.0881.
_ROW_PACE, _BLOCK_PACE = 0.02, 0.07
_SAMPLE_ROWS = 16
_LOGITS_AT_ONCE, _HEAD_WEIGHTS_AT_ONCE = 1 << 25, 1 << 23


@dataclass(frozen=True, eq=False)
class Gains:
    """Logarithms, for the tensors that have scales to tune: (rows, spans)."""

    network: Network
    tensors: Mapping[str, Tensor]
    logarithms: Mapping[str, Floats]

    def applied(self, share: float) -> dict[str, Tensor]:
        """All the tensors, with the scales moved this share of the way."""

        def read(name: str, lo: int, hi: int) -> Parts:
            tensor = self.tensors[name]
            parts = rescaled(tensor.codec, tensor.read(lo, hi), np.exp(share * self.logarithms[name][lo:hi]))
            original = self.network.model.tensors[name].values(lo, hi)
            return {**parts, LOSS: kernels.measure.loss(original, tensor.codec.decode(parts))}

        return {
            name: Tensor(tensor.shape, tensor.codec, partial(read, name)) if name in self.logarithms else tensor
            for name, tensor in self.tensors.items()
        }


def tune(
    network: Network, tensors: Mapping[str, Tensor], tokens: torch.Tensor, advance: Callable[[float], None]
) -> Gains:
    """`tensors` are the quantized ones, and `tokens` is (chunks, length). `advance` is told each share that is done."""
    shuffled = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
    batches, student = shuffled.split(max(1, _STEP_TOKENS // tokens.shape[1])), Student(network, tensors)
    groups = [
        {
            "params": [part],
            "lr": pace * _relative_error(network.model.tensors[name], tensors[name]) / len(batches) ** 0.5,
        }
        for name, parts in student.gains.items()
        for part, pace in zip(parts, (_ROW_PACE, _BLOCK_PACE), strict=True)
    ]
    if groups:
        optimizer = torch.optim.Adam(groups, betas=(0.5, 0.99), eps=1e-16)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        for batch in batches:
            optimizer.zero_grad(set_to_none=False)
            student.add_gradients(batch)
            optimizer.step()
            schedule.step()
            advance(1 / len(batches))
    return Gains(network, tensors, {name: (a + b).cpu().numpy() for name, (a, b) in student.gains.items()})


def _relative_error(original: Tensor, quantized: Tensor) -> float:
    exact, found = (tensor.values(0, min(_SAMPLE_ROWS, tensor.rows)) for tensor in (original, quantized))
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact)) if exact.any() else 0


class Student:
    """The quantized model under its gains."""

    def __init__(self, network: Network, tensors: Mapping[str, Tensor]) -> None:
        self.network, self.tensors = network, {**network.model.tensors, **tensors}
        self.gains: dict[str, list[torch.Tensor]] = {}
        """For the rows and for the spans. A token's row in a table would see too few gradients."""
        for name, tensor in tensors.items():
            if roles.layer_of(name) is not None and (span := gain_span(tensor.codec, tensor.width)):
                shapes = (tensor.rows, 1), (tensor.rows, tensor.width // span)
                self.gains[name] = [torch.zeros(shape, device=network.device) for shape in shapes]
                for part in self.gains[name]:
                    part.grad = torch.zeros_like(part)

    def add_gradients(self, batch: torch.Tensor) -> None:
        network = self.network
        expected = network.head_inputs(network.run_layers(batch, self._multiply_exactly, lambda: None))
        states = [network.embed(batch, network.embedding_rows(batch, self.tensors[EMBEDDING]), self._multiply)]
        for index in range(network.depth):
            states.append(network.run_layer(index, states[-1], self._multiply))
        last = states.pop()
        with torch.enable_grad():
            given = last.hidden.requires_grad_()
            found = network.head_inputs(last, self._multiply)
        step = max(1, _LOGITS_AT_ONCE // network.vocabulary()[0])
        at_head = torch.cat(list(map(self._head_gradient, expected.split(step), found.detach().split(step))))
        gradients = {HIDDEN: torch.autograd.grad(found, given, at_head * network.token_weights(batch)[:, None])[0]}
        for index in reversed(range(network.depth)):
            gradients = network.backward(index, states.pop(), self._multiply, gradients)

    def _head_gradient(self, expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        """Of the KL divergence, at the inputs of the output layer."""

        def logits(tensors: Mapping[str, Tensor], inputs: torch.Tensor) -> torch.Tensor:
            product: Callable[..., torch.Tensor] = _SlabProduct.apply
            return self.network.logits(inputs, lambda matrix, x: product(x, self.network, tensors[matrix.name]))

        chances = logits(self.network.model.tensors, expected).softmax(1)
        with torch.enable_grad():
            ours = logits(self.tensors, found.requires_grad_())
        return torch.autograd.grad(ours, found, ours.detach().softmax(1).sub_(chances))[0]

    def _multiply_exactly(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        tensor = self.network.model.tensors[matrix.name]
        return (rough(inputs) @ rough(self.network.stored(tensor, matrix.rows(tensor))).T).float()

    def _multiply(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        tensor = self.tensors[matrix.name]
        weights, rows = self.network.stored(tensor, matrix.rows(tensor)), slice(*matrix.rows(tensor))
        if parts := self.gains.get(matrix.name):
            gains = (parts[0][rows] + parts[1][rows]).exp()
            weights = weights.view(*gains.shape, -1).mul_(gains[..., None]).view_as(weights)
        inputs, weights = rough(inputs), rough(weights)
        outputs = inputs @ weights.T
        if parts and outputs.requires_grad:
            outputs.register_hook(partial(_add_gradient, parts, rows, inputs.detach(), weights))
        return outputs.float()


def _add_gradient(
    parts: list[torch.Tensor], rows: slice, inputs: torch.Tensor, weights: torch.Tensor, at_outputs: torch.Tensor
) -> None:
    by_row, by_span = (part.grad for part in parts)
    assert by_row is not None
    assert by_span is not None
    found = (
        (at_outputs.T @ inputs)
        .mul_(weights)
        .view(len(weights), by_span.shape[1], -1)
        .sum(2)
        .float()
        .nan_to_num(0, 0, 0)
    )
    by_row[rows] += found.sum(1, keepdim=True)
    by_span[rows] += found


class _SlabProduct(torch.autograd.Function):
    """A product with the output layer, which is read a slab at a time in both directions."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, network: Network, tensor: Tensor) -> torch.Tensor:
        height = max(1, _HEAD_WEIGHTS_AT_ONCE // tensor.width)
        context.slabs = [(top, min(top + height, tensor.rows)) for top in range(0, tensor.rows, height)]
        context.read = partial(network.read, tensor)
        return torch.cat([float_product(inputs, context.read(rows)) for rows in context.slabs], 1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, None, None]:
        return sum(gradient[:, slice(*rows)] @ context.read(rows) for rows in context.slabs), None, None
