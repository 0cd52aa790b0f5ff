"""GPTQ's Hessian, the sum of the outer products of a matrix's inputs, factored for error feedback.

A row's errors e cost e·H·eᵀ. With H = U·D·Uᵀ, for a block diagonal D and a U that is upper triangular with identity
blocks on its diagonal, that is a sum over the blocks of columns: each has the target w + (earlier errors)·U, and a miss
m from that target costs m·D·mᵀ.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from gguftool.calibrate.device import computing, float_product
from gguftool.core import Floats
from gguftool.formats.turns import Turns

BLOCK = 256
"""A whole number of every type's blocks, so that one factorization serves them all."""


class Unusable(Exception):
    """The inputs cannot guide error feedback. The message says why."""


def turns_for(metric: torch.Tensor, run: int) -> Turns:
    """Factor a small matrix on the CPU likewise, for runs of columns that are rounded together, loudest first."""
    order = metric.diagonal().view(-1, run).sum(1).argsort(descending=True, stable=True)
    backward = (order[:, None] * run + torch.arange(run)).flatten().flip(0)
    upper = _cholesky(metric[backward][:, backward].double()).flip(0, 1)
    own = torch.arange(len(upper)) // run
    within = upper * (own[:, None] == own)
    shares = torch.linalg.solve_triangular(within, upper, upper=True, left=False)
    costs = within.square().sum(1)[backward.flip(0).argsort()]
    return Turns(order.numpy(), shares.float().contiguous().numpy(), costs.float().numpy())


@dataclass(frozen=True, eq=False)
class Block:
    columns: slice
    shares: torch.Tensor
    """Its columns of U, transposed: (its columns, the earlier ones)."""
    metric: torch.Tensor
    """Its block of D, on the CPU."""
    _turns: dict[int, Turns] = field(default_factory=dict, init=False)

    def turns(self, run: int) -> Turns:
        if run not in self._turns:
            self._turns[run] = turns_for(self.metric, run)
        return self._turns[run]


@dataclass(frozen=True, eq=False)
class Revisit(Block):
    """A block that is rounded again while all others stay. Its `metric` is its block of H, and its `shares` take the
    misses from its first column on to the best change in its values."""

    spread: torch.Tensor
    """Its rows of U, from its first column on: what its errors add to those misses."""


@dataclass(frozen=True, eq=False)
class Hessian:
    blocks: list[Block]

    @classmethod
    def of(cls, damped: torch.Tensor) -> Hessian:
        """Factor a positive definite matrix, and overwrite it. What lies below the diagonal blocks is not read."""
        blocks = []
        # LAPACK's own factorization runs at a third of the speed of these products.
        with computing(torch.get_num_threads(), exact=True):
            for start in reversed(range(0, len(damped), BLOCK)):
                own, end = slice(start, start + BLOCK), start + BLOCK
                # From `end` on, the columns hold U times the Cholesky factors of D.
                panel = damped[:end, own] - _product(damped[:end, end:], damped[own, end:])
                metric = panel[start:].cpu().double()
                whitening = torch.linalg.solve_triangular(_cholesky(metric), torch.eye(len(metric)), upper=False)
                whitening = whitening.float().to(damped.device)
                damped[:start, own] = whitened = _product(panel[:start], whitening)
                blocks.append(Block(own, _product(whitening.T, whitened), metric.float()))
        return cls(blocks[::-1])

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """rows·H⁻¹, in place. Loud inputs cancel in it, which 16-bit products could not follow."""
        with computing(torch.get_num_threads(), exact=True):
            for block in reversed(self.blocks):
                rows[:, : block.columns.start] -= _product(rows[:, block.columns], block.shares.T)
            for block in self.blocks:
                inverse = _inverse(block.metric).to(rows.device)
                earlier = _product(rows[:, : block.columns.start], block.shares)
                rows[:, block.columns] = _product(rows[:, block.columns], inverse) - earlier
        return rows

    @cached_property
    def revisits(self) -> list[Revisit]:
        found = []
        with computing(torch.get_num_threads(), exact=True):
            for place, block in enumerate(self.blocks):
                onward, device = self.blocks[place:], block.shares.device
                parts = [torch.eye(len(block.metric)).to(device), *(b.shares[:, block.columns].T for b in onward[1:])]
                pulls = torch.cat([_product(p, b.metric.to(device)) for p, b in zip(parts, onward, strict=True)], 1)
                metric = _product(pulls, spread := torch.cat(parts, 1)).cpu()
                found.append(Revisit(block.columns, _product(_inverse(metric).to(device), pulls.T), metric, spread))
        return found

    def costs(self) -> Floats:
        """The weight of each column's squared rounding error, when the columns are rounded one at a time."""
        return np.concatenate([block.turns(1).costs for block in self.blocks])


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left·rightᵀ. oneDNN takes no empty matrices."""
    if not (left.numel() and right.numel()):
        return left.new_zeros(len(left), len(right))
    return float_product(left.contiguous(), right)


def _inverse(metric: torch.Tensor) -> torch.Tensor:
    return torch.cholesky_inverse(_cholesky(metric.double())).float()


def _cholesky(matrix: torch.Tensor) -> torch.Tensor:
    lower: torch.Tensor
    lower, failed = torch.linalg.cholesky_ex(matrix)
    if failed or not lower.isfinite().all():
        raise Unusable("a singular Hessian")
    return lower
