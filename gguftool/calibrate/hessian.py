"""What a matrix's inputs say about how its columns can make up for one another's errors."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gguftool.core import Floats

# The ridge, as a share of the median column's energy: a constant part, and a part that grows as tokens get scarce.
_DAMPING, _SCARCITY_DAMPING = 0.02, 0.5


def outer_products(inputs: torch.Tensor) -> torch.Tensor:
    """inputsᵀ·inputs. It is symmetric, so only the bands on and above the diagonal are multiplied."""
    columns = inputs.shape[1]
    products, band = inputs.new_empty(columns, columns), max(256, columns // 8)
    for start in range(0, columns, band):
        strip = inputs[:, start : start + band].T @ inputs[:, start:]
        products[start : start + band, start:], products[start:, start : start + band] = strip, strip.T
    return products


class Unusable(Exception):
    """The inputs cannot guide error feedback. The message says why."""


@dataclass(frozen=True, eq=False)
class Hessian:
    """The damped sum H of the inputs' outer products, with its columns in the order that they are rounded in.

    With H = R·Rᵀ for an upper triangular R, errors e cost |e·R|²: column j, aimed at its weight plus the earlier
    errors times R[:j, j] / R[j, j], costs R[j, j]² times the square of its miss.
    """

    order: torch.Tensor
    lower: torch.Tensor
    """R with both axes reversed: the ordinary Cholesky factor for the reverse order."""

    @classmethod
    def of(cls, products: torch.Tensor, tokens: int) -> Hessian:
        energy = products.diagonal()
        if not energy.isfinite().all():
            raise Unusable("its inputs are not finite")
        if not (energy > 0).all():
            raise Unusable("a dead channel")
        ridge = energy.median() * (_DAMPING + _SCARCITY_DAMPING * len(energy) / tokens)
        backward = energy.argsort(stable=True)
        damped = products[backward][:, backward]
        damped.diagonal().add_(ridge)
        # Apple's GPUs have no float64.
        lower, failed = torch.linalg.cholesky_ex(damped if damped.is_mps else damped.double())
        # Where most columns follow from the others, it is the text that repeats, not the model.
        if failed or (lower.diagonal().square().median() < 1.1 * ridge and tokens >= len(energy)):
            raise Unusable("a singular Hessian")
        return cls(backward.flip(0), lower.float())

    def costs(self) -> Floats:
        """What a miss costs in each column, in the matrix's own order."""
        return self.lower.diagonal().flip(0).square()[self.order.argsort()].cpu().numpy()

    def shares(self) -> torch.Tensor:
        """[i, j]: how much of the i-th error the j-th column takes on."""
        return (self.lower / self.lower.diagonal()).flip(0, 1)

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """rows · H⁻¹."""
        backward = self.order.flip(0)
        return torch.cholesky_solve(rows[:, backward].T, self.lower).T[:, backward.argsort()]
