"""Compare two models' predictions on the tokens that llama-perplexity scores: the second half of each chunk."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gguftool.calibrate.network import Network, batches


class Scores(NamedTuple):
    """Each holds a number for every scored token."""

    divergence: NDArray[np.float64]
    same_top: NDArray[np.float64]
    original_surprise: NDArray[np.float64]
    surprise: NDArray[np.float64]


def compare(original: Network, other: Network, tokens: torch.Tensor, advance: Callable[[], None]) -> Scores:
    """`advance` is called after each layer of each model, for each of the tokens' `batches`."""
    first, columns = tokens.shape[1] // 2, []
    for batch in batches(tokens):
        predictors = [_predictor(network, batch, first, advance) for network in (original, other)]
        for index, chunk in enumerate(batch.to(original.device)):
            expected, found = (predict(index) for predict in predictors)
            scores = (
                (expected.exp() * (expected - found)).sum(1),
                (expected.argmax(1) == found.argmax(1)).float(),
                *(-side.gather(1, chunk[first + 1 :, None])[:, 0] for side in (expected, found)),
            )
            columns.append(torch.stack(scores).cpu())
    return Scores(*torch.cat(columns, 1).double().numpy())


def _predictor(
    network: Network, batch: torch.Tensor, first: int, advance: Callable[[], None]
) -> Callable[[int], torch.Tensor]:
    """A function from a chunk's number to the log probabilities after its scored tokens."""
    states, head = network.run_layers(batch, network.plain_product, advance), network.weights(network.head)
    return lambda index: network.logits(states[index, first:-1], lambda _, inputs: inputs @ head.T).log_softmax(1)
