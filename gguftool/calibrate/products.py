"""Fast products with a model's matrices, for passes that take every batch through a layer before the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from gguftool.calibrate.device import rough
from gguftool.calibrate.network import Matrix, Network
from gguftool.core import Tensor
from gguftool.core.errors import GGUFToolError

_MOST_BYTES = 1 << 30
# With the weights at hand, a CPU is fastest when a batch's activations stay in its cache.
_CPU_BATCH = 512


class Products:
    """A `Multiply` that keeps the weights until `clear`, as far as they fit."""

    def __init__(self, network: Network, tensor_of: Callable[[str], Tensor] | None = None) -> None:
        self.network, self._tensor_of = network, tensor_of or network.model.tensors.__getitem__
        self._kept: dict[Matrix, torch.Tensor] = {}
        self._bytes = 0

    def __call__(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        return (rough(inputs) @ self.weights(matrix).T).float()

    def weights(self, matrix: Matrix) -> torch.Tensor:
        if (weights := self._kept.get(matrix)) is None:
            tensor = self._tensor_of(matrix.name)
            weights = finite(rough(self.network.stored(tensor, matrix.rows(tensor))), f"{matrix.name}: it holds")
            if self._bytes + weights.nbytes <= _MOST_BYTES:
                self._kept[matrix], self._bytes = weights, self._bytes + weights.nbytes
        return weights

    def clear(self) -> None:
        self._kept, self._bytes = {}, 0


def batches(network: Network, tokens: torch.Tensor) -> Sequence[torch.Tensor]:
    if not len(tokens):
        return []
    if network.device.type != "cpu" or network.model.get("{arch}.expert_count"):
        return network.batches(tokens)
    return torch.split(tokens, max(1, _CPU_BATCH // tokens.shape[1]))


def chunk_length(matrix: Matrix, inputs: torch.Tensor, tokens: torch.Tensor) -> int | None:
    """None unless the matrix gets one row for each of the tokens, in their order."""
    return tokens.shape[1] if matrix.expert is None and len(inputs) == tokens.numel() else None


def finite(values: torch.Tensor, subject: str) -> torch.Tensor:
    if not values.sum().isfinite():
        raise GGUFToolError(f"{subject} NaN or infinity, so the model cannot be calibrated")
    return values
