"""Measure the KL divergence of models that differ from the original in some tensors, on a few hundred tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from gguftool.arch.roles import EMBEDDING
from gguftool.calibrate.device import float_product, rough
from gguftool.calibrate.network import Matrix, Network
from gguftool.calibrate.products import Products
from gguftool.core import Tensor

_LOGITS_AT_ONCE = 1 << 25
_HEAD_WEIGHTS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Variant:
    tensors: Mapping[str, Tensor]
    amplification: float = 1
    """What their errors are multiplied by, to lift them above the noise of 16-bit products."""

    def values(self, network: Network, name: str, read: Callable[[Tensor], torch.Tensor]) -> torch.Tensor:
        original = network.model.tensors[name]
        values = read(self.tensors.get(name, original))
        is_amplified = name in self.tensors and self.amplification != 1
        return read(original).lerp_(values, self.amplification) if is_amplified else values


def divergences(
    network: Network, tokens: torch.Tensor, variants: Sequence[Variant], advance: Callable[[float], None]
) -> list[float]:
    """Each variant's mean over the tokens. `advance` is told each share of a model's pass that is done."""
    variants, products = [Variant({}), *variants], Products(network)

    def multiply(variant: Variant, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        if matrix.name not in variant.tensors:
            return products(matrix, inputs)
        weights = variant.values(network, matrix.name, lambda tensor: network.read(tensor, matrix.rows(tensor)))
        return (rough(inputs) @ rough(weights).T).float()

    def head(variant: Variant, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        tensor = network.model.tensors[matrix.name]
        logits, height = inputs.new_empty(len(inputs), tensor.rows), max(1, _HEAD_WEIGHTS_AT_ONCE // tensor.width)
        for top in range(0, tensor.rows, height):
            read = partial(network.read, rows=(top, min(top + height, tensor.rows)))
            logits[:, top : top + height] = float_product(inputs, variant.values(network, matrix.name, read))
        return logits

    rows = (variant.values(network, EMBEDDING, partial(network.embedding_rows, tokens)) for variant in variants)
    states = [network.embed(tokens, each) for each in rows]
    for index in range(network.depth):
        for place, variant in enumerate(variants):
            states[place] = network.run_layer(index, states[place], partial(multiply, variant))
            advance(1 / network.depth)
        products.clear()

    step, totals = max(1, _LOGITS_AT_ONCE // network.vocabulary()[0]), [0.0] * len(variants)
    shares = (weights := network.token_weights(tokens)) / weights.sum()
    pieces = (network.head_inputs(state).split(step) for state in states)
    for share, *inputs in zip(shares.split(step), *pieces, strict=True):
        for place, (variant, some) in enumerate(zip(variants, inputs, strict=True)):
            found = network.logits(some, partial(head, variant)).log_softmax(1)
            if not place:
                expected, chances = found, found.exp().mul_(share[:, None])
            else:
                totals[place] -= float(found.sub_(expected).mul_(chances).sum())
    return totals[1:]
