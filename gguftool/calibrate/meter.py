"""Calibration's progress, in shares of the time that all of it will take."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

from gguftool.arch import roles
from gguftool.calibrate.sample import fisher_chunks
from gguftool.core import Model
from gguftool.core.executor import Progress


class Stage(Enum):
    WRITING = auto()
    FISHER = auto()
    INPUTS = auto()
    ROUNDING = auto()
    CORRECTION = auto()
    CHECKS = auto()


# Each is in the time of one token's way through one weight, as measured on a CPU with SmolLM2-1.7B.
_WRITING, _FISHER = 2.0, 3.8
# Two models, a few products more, and the regressions.
_CORRECTION = 3
# How much longer rounding and the checks take, with the longest search and a second round.
_SEARCHING = 2.5
_PER_SQUARED_COLUMN, _PER_CUBED_COLUMN = 0.5, 0.65
_ROUNDING_PER_WEIGHT, _CHECK_PER_WEIGHT = 9000, 900
# A size target compares about this many models, and rounds this share of the weights again.
_TARGET_CHECKS, _ROUNDED_AGAIN = 7, 0.3
_PLAN_CHECKS = 3


def share_counter(progress: Progress | None, model: Model) -> Callable[[float], None]:
    """A function to call with each share of the work that is done. It reports that share of the model's weights."""
    weights, done = sum(tensor.size for tensor in model.tensors.values()), 0.0

    def advance(share: float) -> None:
        nonlocal done
        done += share
        if progress:
            progress(min(weights, round(done * weights)), weights)

    return advance


class Meter:
    def __init__(
        self,
        progress: Progress | None,
        model: Model,
        tokens: int,
        plans: int,
        writes: bool,
        has_target: bool,
        tunes: bool,
    ) -> None:
        self._advance, weights = share_counter(progress, model), sum(tensor.size for tensor in model.tensors.values())
        experts, used = (model.get(f"{{arch}}.{key}") or 1 for key in ("expert_count", "expert_used_count"))
        forward = covariances = factoring = 0.0
        for name, tensor in model.tensors.items():
            if len(tensor.shape) > 1 and roles.layer_of(name) is not None:
                share = used / experts if roles.parse(name).is_experts else 1
                forward += share * tensor.size
                covariances += share * tensor.matrices * _PER_SQUARED_COLUMN * tensor.width**2
                factoring += tensor.matrices * _PER_CUBED_COLUMN * tensor.width**3
        search = _SEARCHING if tunes else 1
        self._times = {
            Stage.WRITING: writes * _WRITING * tokens * forward,
            Stage.FISHER: _FISHER * fisher_chunks(tokens, 1) * forward,
            # About two ridges are tried for each matrix.
            Stage.INPUTS: tokens * (forward + covariances) + 2 * factoring,
            Stage.ROUNDING: search * (_ROUNDING_PER_WEIGHT * weights + factoring),
            Stage.CORRECTION: tunes * _CORRECTION * tokens * forward,
            Stage.CHECKS: search * _CHECK_PER_WEIGHT * weights,
        }
        self._repeats = dict.fromkeys(Stage, 1.0) | {
            Stage.ROUNDING: max(plans, has_target) + has_target * _ROUNDED_AGAIN,
            Stage.CORRECTION: plans,
            Stage.CHECKS: plans * _PLAN_CHECKS + has_target * _TARGET_CHECKS,
        }
        self._done = dict.fromkeys(Stage, 0.0)

    def add(self, stage: Stage, share: float) -> None:
        """A share of 1 is one pass: over the text, over the weights, or of one model over the held-out tokens."""
        share = min(share, self._repeats[stage] - self._done[stage])
        self._done[stage] += share
        self._advance(share * self._times[stage] / sum(self._times[each] * self._repeats[each] for each in Stage))

    def finish(self, stage: Stage) -> None:
        self.add(stage, self._repeats[stage])

    def follow(self, stage: Stage) -> Progress:
        """For work that counts its own progress."""
        return lambda done, total: self.add(stage, done / total - self._done[stage])
