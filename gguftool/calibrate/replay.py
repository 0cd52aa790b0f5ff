"""Run a layer on one batch several times, each time a little further, without multiplying anything twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from gguftool.calibrate.device import rough
from gguftool.calibrate.network import Matrix, Multiply, Network
from gguftool.calibrate.spill import Keep, Kept
from gguftool.calibrate.states import State


@dataclass(frozen=True)
class Writer:
    """A matrix whose output reaches the residual stream without passing through another."""

    matrix: Matrix
    later: frozenset[str]
    """The tensors that the layer multiplies with after it."""


def find_writers(network: Network, index: int, state: State) -> list[Writer]:
    """In the order of their use, and without experts.

    A gate that multiplies the stream reaches it too. Unlike a writer's, its effect changes sign with the stream.
    """
    effects, mirrored = (_effects(network, index, each) for each in (state, replace(state, hidden=-state.hidden)))
    uses, shape = Counter(matrix.name for matrix, _ in effects), (state.tokens.numel(), network.config.hidden_size)
    names, opposite = list(uses), dict(mirrored)
    return [
        Writer(matrix, frozenset(names[names.index(matrix.name) + 1 :]))
        for matrix, effect in effects
        if matrix.expert is None and uses[matrix.name] == 1 and effect.shape == shape
        if torch.cosine_similarity(effect.flatten(), opposite[matrix].flatten(), 0) > 0.5
    ]


def _effects(network: Network, index: int, state: State) -> list[tuple[Matrix, torch.Tensor]]:
    """The gradient at each product, when every product is cut off from its inputs."""
    calls: list[tuple[Matrix, torch.Tensor]] = []

    def multiply(matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        calls.append((matrix, network.zero_product(matrix, inputs).requires_grad_()))
        return calls[-1][1].clone()

    with torch.enable_grad():
        hidden = network.run_layer(index, state, multiply).hidden
    if not hidden.requires_grad:
        return []
    probe = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    found = torch.autograd.grad(hidden, [outputs for _, outputs in calls], probe, materialize_grads=True)
    return [(matrix, gradient) for (matrix, _), gradient in zip(calls, found, strict=True)]


class Replay:
    """Remembers the products of one batch in one layer."""

    def __init__(self, network: Network, multiply: Multiply, keep: Keep) -> None:
        self.network, self._multiply, self._keep = network, multiply, keep
        self._kept: dict[tuple[Matrix, int], Kept] = {}

    def multiplier(self, silent: Collection[str] = (), *, remembers: bool = True) -> Multiply:
        """For one run of the layer, in which the `silent` tensors give zeros."""
        uses: Counter[Matrix] = Counter()

        def multiply(matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
            if matrix.name in silent:
                return self.network.zero_product(matrix, inputs)
            uses[matrix] += 1
            if kept := self._kept.get((matrix, uses[matrix])):
                return kept().to(torch.float32, copy=True)
            outputs = self._multiply(matrix, inputs)
            if remembers:
                self._kept[matrix, uses[matrix]] = self._keep(rough(outputs).clone())
            return outputs

        return multiply
