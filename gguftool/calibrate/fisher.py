"""How much each matrix matters to the predictions, from one pass forward and one back over a sample of the text.

Noise with the covariance of the predicted distribution is sent back from the logits. The mean square of the gradient
that reaches a value is then its Fisher information: an error e in that value adds half of that times e² to the KL
divergence.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

from gguftool.arch import roles
from gguftool.arch.roles import EMBEDDING
from gguftool.calibrate.device import rough
from gguftool.calibrate.network import Matrix, Network
from gguftool.calibrate.pivots import PivotSearch
from gguftool.calibrate.products import Products, batches, chunk_length, finite
from gguftool.calibrate.row_feedback import RowMoments
from gguftool.calibrate.states import HIDDEN, State, States
from gguftool.core import Floats
from gguftool.policies.sensitivity import INPUT_BLOCKS, Sensitivity

_INPUT_LEVELS = 127
_LOGITS_AT_ONCE = 1 << 23
_HEAD_WEIGHTS_AT_ONCE = 1 << 22


@dataclass(eq=False)
class Fisher:
    """Of one matrix. Each field is a share of the KL divergence that a squared error of 1 in every weight adds."""

    columns: torch.Tensor
    rows: torch.Tensor
    first: float = 0
    """The part that is due to the chunks' first tokens."""
    rest: float = 0
    lookups: torch.Tensor | None = None
    """For the embedding, the part of `columns` that is due to looking tokens up. It is in neither of the above."""
    gradients: RowMoments | None = None
    pivots: PivotSearch = field(default_factory=PivotSearch)
    """Among the tokens that make up `rest`."""
    inputs: Floats = field(default_factory=lambda: np.zeros(len(INPUT_BLOCKS), np.float32))
    """Unlike the others, the divergence from rounding the inputs as llama.cpp does."""


def measure_fisher(
    network: Network,
    tokens: torch.Tensor,
    held_out: torch.Tensor,
    scratch: Path | None,
    advance: Callable[[float], None],
) -> Iterator[tuple[Matrix, Fisher]]:
    """From the last layer's matrices to the embedding. With `held_out` chunks, it also gathers `gradients`
    and `pivots`.

    `advance` is told each share of the work that is done.
    """
    lots = [(batch, side is held_out) for side in (tokens, held_out) for batch in batches(network, side)]
    products, step = Products(network), 1 / (4 * network.depth * len(lots))
    recorder = _Recorder(products, 1 / (2 * (tokens.numel() + held_out.numel())), bool(len(held_out)))
    states, earlier = States(scratch, network.device), States(scratch, network.device)
    for batch, _ in lots:
        states.append(network.embed(batch, finite(network.embedding_rows(batch), f"{EMBEDDING}: it holds")))
    for index in range(network.depth):
        for place, state in enumerate(states):
            earlier.append(state.map(torch.Tensor.bfloat16))
            states[place] = state = network.run_layer(index, state, products)
            finite(state.hidden, f"the model's layer {index} gives")
            advance(step)
        products.clear()

    # From here on, the states hold gradients.
    probe = _Probe(network, recorder)
    for place, state in enumerate(states):
        states[place] = State(state.tokens, probe.gradient(state))
    del probe
    embedding = recorder.found.pop(Matrix(EMBEDDING), None)
    for index in reversed(range(network.depth)):
        for place, (batch, is_held_out) in enumerate(lots):
            state, gradients = earlier[index * len(lots) + place].map(torch.Tensor.float), states[place]
            multiply = partial(recorder.multiply, batch, is_held_out)
            found = network.backward(index, state, multiply, {HIDDEN: gradients.hidden, **gradients.carried})
            states[place] = State(batch, found.pop(HIDDEN), found)
            advance(3 * step)
        products.clear()
        yield from recorder.found.items()
        recorder.found = {}

    lookups = recorder.share * torch.stack([_lookups(network, gradients) for gradients in states]).sum(0)
    embedding = embedding or Fisher(torch.zeros_like(lookups), lookups.new_ones(network.model.tensors[EMBEDDING].rows))
    embedding.columns, embedding.lookups = embedding.columns + lookups, lookups
    yield Matrix(EMBEDDING), embedding


def sensitivities(found: Iterator[tuple[Matrix, Fisher]]) -> dict[str, Sensitivity]:
    """For each tensor, when it is rounded without error feedback. The experts of one tensor are summed."""
    summed: dict[str, Sensitivity] = {}
    for matrix, fisher in found:
        columns, inputs = fisher.columns.cpu().numpy(), fisher.inputs
        if (earlier := summed.get(matrix.name)) and earlier.inputs is not None:
            columns, inputs = columns + earlier.columns, inputs + earlier.inputs
        summed[matrix.name] = Sensitivity(columns, fisher.rows.cpu().numpy() if matrix.expert is None else None, inputs)
    return summed


class _Recorder:
    def __init__(self, products: Products, share: float, gathers_gradients: bool) -> None:
        self.products, self.share, self.gathers_gradients = products, share, gathers_gradients
        self.found: dict[Matrix, Fisher] = {}

    def multiply(self, tokens: torch.Tensor, held_out: bool, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        length = chunk_length(matrix, inputs, tokens)
        return self.watched(partial(self.products, matrix), matrix, inputs, length, held_out)

    def watched(
        self,
        product: Callable[[torch.Tensor], torch.Tensor],
        matrix: Matrix,
        inputs: torch.Tensor,
        length: int | None = None,
        held_out: bool = False,
    ) -> torch.Tensor:
        """The product, whose gradients are recorded when they come."""
        # A view gets the gradient through this matrix alone, where several share their inputs.
        own = inputs.view_as(inputs)
        outputs = product(own)
        if outputs.requires_grad:
            outputs.register_hook(partial(self._at_outputs, matrix, length, held_out, inputs.detach()))
            own.register_hook(partial(self._at_inputs, matrix, inputs.detach()))
        return outputs

    def _at_inputs(self, matrix: Matrix, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        for place, block in enumerate(INPUT_BLOCKS):
            if inputs.shape[1] % block == 0:
                blocks = inputs.reshape(-1, block)
                step = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / _INPUT_LEVELS
                errors = (blocks / step).round_().mul_(step).sub_(blocks).mul_(gradient.reshape(-1, block))
                self.found[matrix].inputs[place] += self.share * float(errors.square_().sum())

    def _at_outputs(
        self, matrix: Matrix, length: int | None, held_out: bool, inputs: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        if matrix not in self.found:
            # The gradients at a feed-forward block are nearly uncorrelated.
            is_mixer = roles.layer_of(matrix.name) is not None and roles.role_of(matrix.name) not in roles.FEED_FORWARD
            gradients = RowMoments(gradient.shape[1]) if self.gathers_gradients and is_mixer else None
            columns, rows = (inputs.new_zeros(each.shape[1]) for each in (inputs, gradient))
            self.found[matrix] = Fisher(columns, rows, gradients=gradients)
        fisher, given, returned = self.found[matrix], inputs.square(), gradient.square()
        energy, weights = given.sum(1), returned.sum(1) * self.share
        fisher.columns += weights @ given
        fisher.rows += (energy * self.share) @ returned
        first = float((energy * weights)[::length].sum()) if length else 0
        fisher.first, fisher.rest = fisher.first + first, fisher.rest + max(0, float(energy @ weights) - first)
        if length and self.gathers_gradients:
            effects = energy * weights
            effects[::length] = 0
            fisher.pivots.add(inputs, effects, held_out)
        if fisher.gradients:
            fisher.gradients.add(gradient, energy.sqrt(), held_out)


class _Probe:
    """Sends the noise back through the output layer."""

    def __init__(self, network: Network, recorder: _Recorder) -> None:
        self.network, self.recorder = network, recorder
        self.draws = torch.Generator().manual_seed(0)
        name = network.head.name if network.head else EMBEDDING
        tensor = network.model.tensors[name]
        self.step = max(64, _LOGITS_AT_ONCE // tensor.rows)
        if network.head:
            # What all rows share shifts every logit alike. Without it, GPT-2's logits are small enough for bfloat16.
            self.head = finite(rough(network.stored(tensor, (0, 1))), f"{name}: it holds").new_empty(tensor.shape)
            height = max(1, _HEAD_WEIGHTS_AT_ONCE // tensor.width)
            self.mean = network.read(tensor, (0, min(height, tensor.rows))).mean(0)
            for top in range(0, tensor.rows, height):
                rows = network.read(tensor, (top, min(top + height, tensor.rows)))
                self.head[top : top + height] = finite(rows, f"{name}: it holds") - self.mean

    def gradient(self, state: State) -> torch.Tensor:
        """At the last layer's output."""
        with torch.enable_grad():
            given = state.hidden.requires_grad_()
            inputs = finite(self.network.head_inputs(state), "the model's last norm gives")
        scales = self.network.token_weights(state.tokens).sqrt()
        at_inputs = torch.cat(list(map(self._at_inputs, inputs.detach().split(self.step), scales.split(self.step))))
        return torch.autograd.grad(inputs, given, at_inputs)[0]

    def _at_inputs(self, inputs: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            given = inputs.clone().requires_grad_()
            logits = self.network.logits(given, self._multiply)
        chances = logits.detach().softmax(1)
        # Each token gets another window on one row of random signs.
        count, width = chances.shape
        signs = torch.randint(2, (count + width - 1,), generator=self.draws).to(chances) * 2 - 1
        noise = chances.sqrt().mul_(signs.unfold(0, width, 1))
        noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1)
        return torch.autograd.grad(logits, given, noise.mul_(scales[:, None]))[0]

    def _multiply(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        return self.recorder.watched(self._product, matrix, inputs)

    def _product(self, inputs: torch.Tensor) -> torch.Tensor:
        return (rough(inputs) @ self.head.T).float() + (inputs @ self.mean)[:, None]


def _lookups(network: Network, gradients: State) -> torch.Tensor:
    """The squared gradient at the embedding's rows, by column. A row's error is the same each time it is used."""
    rows = network.embedding_rows(gradients.tokens).requires_grad_()
    with torch.enable_grad():
        embedded = network.embed(gradients.tokens, rows)
    return torch.autograd.grad(embedded.hidden, rows, gradients.hidden)[0].square().sum(0)
