"""The few tokens whose errors in a matrix matter hundreds of times more than a typical token's.

Attention sinks into a chunk's first token, and often also into its first comma or line break. In some matrices these
cause nearly all of the divergence, through inputs that resemble no others, so a covariance of the text misses them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

# As a multiple of the median token's effect. In SmolLM2-1.7B, that picks a few of each chunk's, in the first 8 layers.
_PIVOTAL, _MOST = 300, 32


class Pivots(NamedTuple):
    """Inputs, scaled so that the squares of each side add up to these tokens' part of the Hessian's trace."""

    fitted: torch.Tensor
    held_out: torch.Tensor


@dataclass(eq=False)
class PivotSearch:
    """Gathers them batch by batch."""

    trace: float = 0
    _found: dict[bool, torch.Tensor] = field(default_factory=dict)

    def add(self, inputs: torch.Tensor, effects: torch.Tensor, held_out: bool) -> None:
        """A token's effect is its part of the trace."""
        chosen = torch.where((effects > _PIVOTAL * effects.median()) & (effects.median() > 0))[0]
        rows = torch.nn.functional.normalize(inputs[chosen], dim=1) * effects[chosen, None].sqrt()
        rows = torch.cat([self._found.get(held_out, rows[:0]), rows])
        self._found[held_out] = rows[rows.norm(dim=1).argsort(descending=True, stable=True)[:_MOST]]
        self.trace += float(effects[chosen].sum())

    def pivots(self) -> Pivots | None:
        """None unless both sides have some, so that the one can be checked on the other."""
        sides = [rows for side in (False, True) if len(rows := self._found.get(side, torch.empty(0)))]
        return Pivots(*(rows * (self.trace**0.5 / rows.norm()) for rows in sides)) if len(sides) == 2 else None
