"""What the text shows of one matrix's inputs, and how far that can be trusted.

With a few tokens per column, most of a sample covariance is noise, and error feedback that believes it does harm on
other text. So a ridge is added, and its size is chosen on tokens that the covariance has not seen.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gguftool.calibrate.device import rough
from gguftool.calibrate.hessian import BLOCK, Hessian, Unusable
from gguftool.calibrate.pivots import Pivots
from gguftool.calibrate.spill import Keep, Kept, in_memory

_ROWS_PER_PRODUCT = 4096
HELD_OUT_ROWS, _EXAMPLES, _FIRST_TOKENS = 2048, 256, 64
# Fewer held-out tokens than this decide nothing, and the heaviest ridge stays.
_LEAST_HELD_OUT = 32
# No token counts more than this many median ones. A few have inputs thousands of times as large, and matter no more.
_LOUDEST_TOKEN = 4
# Ridges, as multiples of the median column's variance. The first grows as tokens get scarce.
_RIDGE, _SCARCITY_RIDGE, _RIDGE_STEP, _RIDGES = 1.5, 1.5, 4, 4
# Held-out text resembles the rest more than other text does, so a lighter ridge must win there by this factor.
_CLEAR_GAIN = 0.92
# A lighter ridge is tried only while feedback leaves less than this share of the error.
_PROMISING = 0.75
# This share of a ridge follows each column's own variance, and the rest is the same for all.
_OWN_RIDGE = 0.25
_IMPORTANCE_FLOOR = 0.1
_BAND = "band."


@dataclass(frozen=True, eq=False)
class Inputs:
    """A row's errors e add e·H·eᵀ to the KL divergence. H is `exact`ᵀ·`exact` plus a covariance."""

    bands: list[torch.Tensor]
    """The covariance as correlations in float16: bands of rows, from the diagonal on."""
    variance: torch.Tensor
    exact: torch.Tensor
    """The means, the chunks' first tokens and the pivots. They are too loud for 16-bit products."""
    examples: torch.Tensor
    """A few tokens' inputs."""
    ridge: float
    """As a multiple of the median variance. Infinite if error feedback did not help on the held-out tokens."""

    def energy(self) -> torch.Tensor:
        """The diagonal of H."""
        return self.variance + self.exact.square().sum(0)

    def importance(self) -> torch.Tensor:
        """For an encoder without error feedback. A quiet column may be loud on other text."""
        return self.energy() + _IMPORTANCE_FLOOR * _typical(self.variance).nan_to_num(0)

    def hessian(self) -> Hessian | None:
        if math.isinf(self.ridge):
            return None
        deviation, top = self.variance.sqrt(), 0
        # Only what is on and above the diagonal is factored.
        damped = deviation.new_zeros(len(deviation), len(deviation))
        for band in self.bands:
            own, rest = slice(top, top + len(band)), slice(top, None)
            covariance = band.float().mul_(deviation[own, None]).mul_(deviation[rest])
            damped[own, rest] = covariance.addmm_(self.exact[:, own].T, self.exact[:, rest])
            top += len(band)
        damped.diagonal().add_(self.ridge * torch.lerp(_typical(self.variance), self.variance, _OWN_RIDGE))
        return Hessian.of(damped)

    def arrays(self) -> dict[str, NDArray[Any]]:
        tensors = {"variance": self.variance, "exact": self.exact, "examples": self.examples}
        tensors |= {f"{_BAND}{place}": band for place, band in enumerate(self.bands)}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()} | {"ridge": np.array([self.ridge])}

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]], device: torch.device) -> Inputs:
        """The inverse of `arrays`."""
        count = sum(name.startswith(_BAND) for name in arrays)
        bands = [torch.from_numpy(arrays[f"{_BAND}{place}"]).to(device) for place in range(count)]
        variance, exact, examples = (torch.from_numpy(arrays[n]).to(device) for n in ("variance", "exact", "examples"))
        return cls(bands, variance, exact, examples, float(arrays["ridge"][0]))


def split_first(rows: torch.Tensor, length: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows of each chunk's first token, and the others. A `length` of None says that the rows are in no order.

    Attention sinks into the first token, so an error there reaches every other. It is measured apart.
    """
    if length is None:
        return rows[:0], rows
    chunks = rows.unflatten(0, (-1, length))
    return chunks[:, 0], chunks[:, 1:].flatten(0, 1)


def evening(rows: torch.Tensor) -> torch.Tensor:
    """The factors that scale the loudest rows down."""
    norms: torch.Tensor = rows.norm(dim=1, keepdim=True)
    most = norms.median() * _LOUDEST_TOKEN**0.5
    return torch.where(norms > most, most / norms, 1)


def evened(rows: torch.Tensor) -> torch.Tensor:
    """In the type for fast products."""
    return rough(rows * evening(rows))


def heaviest_ridge(columns: int, tokens: int) -> float:
    return _RIDGE + _SCARCITY_RIDGE * columns / tokens


class Moments:
    """Gathers a matrix's inputs, batch by batch. With `keep`, they wait there until `covariance` is called."""

    def __init__(self, keep: Keep | None = None) -> None:
        self._keep = keep
        self._waiting: list[tuple[int, Kept]] = []
        self._held_out: list[tuple[int, Kept]] = []
        self._bands: list[torch.Tensor] = []
        self._means: list[torch.Tensor] = []
        self._first: dict[bool, list[torch.Tensor]] = {False: [], True: []}
        self.tokens = 0
        """Those that are not held out."""

    def add(self, inputs: torch.Tensor, length: int | None, held_out: bool) -> None:
        first, rest = split_first(inputs, length)
        if (room := _FIRST_TOKENS - sum(map(len, self._first[held_out]))) > 0:
            self._first[held_out].append(first[:room].clone())
        if held_out:
            rest = rest[: HELD_OUT_ROWS - sum(count for count, _ in self._held_out)]
        if len(rest):
            (self._held_out if held_out else self._waiting).append((len(rest), (self._keep or in_memory)(evened(rest))))
            self.tokens += 0 if held_out else len(rest)
        if not self._keep and sum(count for count, _ in self._waiting) >= _ROWS_PER_PRODUCT:
            self._multiply()

    def _multiply(self) -> None:
        """Add the outer products of the rows that wait. They are symmetric, so half is multiplied."""
        while self._waiting:
            pieces: list[torch.Tensor] = []
            while self._waiting and sum(map(len, pieces)) < _ROWS_PER_PRODUCT:
                pieces.append(self._waiting.pop()[1]())
            rows, pieces = torch.cat(pieces), []
            mean = rows.mean(0)
            self._means.append(mean.float() * len(rows) ** 0.5)
            rows -= mean
            height = BLOCK * max(2, rows.shape[1] // (8 * BLOCK))
            for place, top in enumerate(range(0, rows.shape[1], height)):
                band = rows[:, top : top + height].T @ rows[:, top:]
                if place < len(self._bands):
                    self._bands[place] += band
                else:
                    self._bands.append(band.float())

    def covariance(self) -> Covariance:
        """It needs some `tokens`, and empties this."""
        self._multiply()
        means, bands, self._bands = torch.stack(self._means), self._bands, []
        variance = torch.cat([band.diagonal() for band in bands])
        inverse, top = torch.where(variance > 0, variance.rsqrt(), 0), 0
        for place, band in enumerate(bands):
            bands[place] = band.mul_(inverse[top : top + len(band), None]).mul_(inverse[top:]).half()
            top += len(band)
        held_out = torch.cat([rough(means[:0]), *(rows() for _, rows in self._held_out)])
        first, held_out_first = (torch.cat([means[:0], *self._first[side]]) for side in (False, True))
        return Covariance(bands, variance, means, first, held_out, held_out_first, self.tokens)


@dataclass(frozen=True, eq=False)
class Covariance:
    """The inputs as they were measured, which several matrices may share."""

    bands: list[torch.Tensor]
    variance: torch.Tensor
    means: torch.Tensor
    first: torch.Tensor
    held_out: torch.Tensor
    held_out_first: torch.Tensor
    tokens: int

    def weighed(
        self, first: float, rest: float, noise: torch.Tensor | None = None, pivots: Pivots | None = None
    ) -> tuple[Inputs, torch.Tensor]:
        """The inputs with their best ridge, and what each column's squared rounding error then costs on other text.

        `first` and `rest` are the shares of H's trace that come from the first tokens and from the others, but for
        the `pivots`. `noise` is a further diagonal of H.
        """
        scale = _scale(self.variance.sum() + self.means.square().sum(), rest)
        exact = torch.cat([self.means * scale.sqrt(), _with_energy(self.first, first)])
        held_out = torch.cat([_with_energy(self.held_out.float(), rest), _with_energy(self.held_out_first, first)])
        if pivots:
            exact, held_out = torch.cat([exact, pivots.fitted]), torch.cat([held_out, pivots.held_out])
        variance, bands = self.variance * scale, self.bands
        if noise is not None:
            bands, variance = _with_diagonal(bands, variance, noise), variance + noise
            signs = torch.randint(2, held_out.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            held_out += signs.to(held_out.device) * (noise / max(1, len(held_out))).sqrt()
        examples = self.held_out[:: max(1, len(self.held_out) // _EXAMPLES)].float()
        best = inputs = Inputs(bands, variance, exact, examples, math.inf)
        energy, plain = inputs.energy(), held_out.square().sum(0)
        if not variance.any():
            return best, energy
        ridge = heaviest_ridge(len(energy), self.tokens)
        if len(self.held_out) < _LEAST_HELD_OUT:
            return replace(inputs, ridge=ridge), energy

        costs, bar = plain, plain.sum()
        for step in range(_RIDGES):
            trial = replace(inputs, ridge=ridge / _RIDGE_STEP**step)
            try:
                hessian = trial.hessian()
            except Unusable:
                break
            assert hessian
            found = _misses(hessian, held_out)
            del hessian
            if not found.sum() < bar:
                break
            best, costs, bar = trial, found, _CLEAR_GAIN * found.sum()
            if found.sum() > _PROMISING * plain.sum():
                break
        # The held-out tokens say what share of a column's energy is left. All tokens know that energy better.
        prior = 0.1 * energy
        return best, energy * torch.nan_to_num((costs + prior * costs.sum() / plain.sum()) / (plain + prior))


def _typical(variance: torch.Tensor) -> torch.Tensor:
    """Dead channels do not count, so they get the same ridge as the others."""
    return torch.where(variance > 0, variance, torch.nan).nanmedian()


def _scale(energy: torch.Tensor, wanted: float) -> torch.Tensor:
    return torch.where(energy > 0, wanted / energy, 0)


def _with_energy(rows: torch.Tensor, energy: float) -> torch.Tensor:
    return rows * _scale(rows.square().sum(), energy).sqrt()


def _with_diagonal(bands: list[torch.Tensor], variance: torch.Tensor, more: torch.Tensor) -> list[torch.Tensor]:
    """The correlations after adding to the variance."""
    kept, top, diluted = torch.nan_to_num(variance / (variance + more)).sqrt(), 0, []
    for band in bands:
        diluted.append((band * kept[top : top + len(band), None] * kept[top:]).half())
        diluted[-1].diagonal().fill_(1)
        top += len(band)
    return diluted


def _misses(hessian: Hessian, rows: torch.Tensor) -> torch.Tensor:
    """The energy in each column of these inputs that the columns which are rounded after it do not make up for."""
    left, found = rows.clone(), []
    for block in reversed(hessian.blocks):
        own, turns = left[:, block.columns], block.turns(1)
        left[:, : block.columns.start] -= rough(own) @ rough(block.shares)
        order, shares = (torch.from_numpy(each).to(rows.device) for each in (turns.order, turns.shares))
        within = torch.linalg.solve_triangular(shares.T, own[:, order], upper=False, left=False)
        found.append(within.square().sum(0)[order.argsort()])
    return torch.cat(found[::-1])
