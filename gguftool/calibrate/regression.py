"""The change in a matrix's weights that best gives the wanted changes in its outputs, on other text too."""

from __future__ import annotations

from dataclasses import replace

import torch

from gguftool.calibrate.device import rough
from gguftool.calibrate.hessian import Unusable
from gguftool.calibrate.inputs import HELD_OUT_ROWS, Inputs, evened, evening, heaviest_ridge, split_first
from gguftool.core import Floats

_ROWS_PER_PRODUCT = 2048
# Much of what a regression learns holds only for text of the same kind, which the held-out tokens are. So its ridge is
# heavier than that of error feedback, and it gets less than the share that is best for them.
_RIDGE_FACTOR, _TRUST = 3, 0.75

Pairs = list[tuple[torch.Tensor, torch.Tensor]]


class Regression:
    """Gathers inputs and the wanted changes, batch by batch. Each token weighs what it does in the covariance.

    The chunks' first tokens are left out. The Hessian has them, so their outputs stay as they are.
    """

    def __init__(self) -> None:
        self._products: torch.Tensor | None = None
        self._waiting: Pairs = []
        self._held_out: Pairs = []
        self._tokens, self._energy = 0, 0.0

    def add(self, inputs: torch.Tensor, wanted: torch.Tensor, length: int, held_out: bool) -> None:
        inputs, wanted = split_first(inputs, length)[1], split_first(wanted, length)[1]
        factors = evening(inputs)
        inputs, wanted = inputs * factors, evened(wanted * factors)
        if not held_out:
            self._tokens += len(inputs)
            self._energy += float(inputs.norm()) ** 2
            self._waiting.append((rough(inputs), wanted))
        elif _rows_in(self._held_out) < HELD_OUT_ROWS:
            self._held_out.append((rough(inputs), wanted))
        if _rows_in(self._waiting) >= _ROWS_PER_PRODUCT:
            self._multiply()

    def _multiply(self) -> None:
        if self._waiting:
            (inputs, wanted), self._waiting = map(torch.cat, zip(*self._waiting, strict=True)), []
            products = wanted.T.contiguous() @ inputs
            self._products = products.float() if self._products is None else self._products.add_(products)

    def change(self, inputs: Inputs, trace: float) -> Floats | None:
        """`inputs` are of the same tokens, which make up this `trace` of their Hessian. None if that is of no use."""
        self._multiply()
        assert self._products is not None
        ridge = _RIDGE_FACTOR * heaviest_ridge(len(inputs.variance), self._tokens)
        try:
            hessian = replace(inputs, ridge=ridge).hessian()
        except Unusable:
            return None
        assert hessian
        change = hessian.solve(self._products.mul_(trace / self._energy))
        given, wanted = map(torch.cat, zip(*self._held_out, strict=True))
        found = (given @ rough(change).T).float()
        best = (wanted * found).sum() / found.square().sum()
        return change.mul_((_TRUST * best).nan_to_num(0).clamp(0, 1)).cpu().numpy()


def _rows_in(pairs: Pairs) -> int:
    return sum(len(inputs) for inputs, _ in pairs)
