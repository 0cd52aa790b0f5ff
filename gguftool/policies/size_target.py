"""--target-size and --target-bpw: the type for each tensor that adds up to the least predicted KL divergence."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from gguftool import formats
from gguftool.arch.roles import Role, head_of, layer_of, role_of
from gguftool.containers.gguf.header import ALIGNMENT_KEY, alignment_of, padded
from gguftool.containers.sizes import size_in_bytes
from gguftool.core import Cause, Codec, Reason, Step
from gguftool.core.errors import GGUFToolError, about
from gguftool.core.messages import Detail
from gguftool.policies.knapsack import Option, cheapest
from gguftool.policies.policy import NEED_IMATRIX, Measurements, Policy, PolicyOptions, Request
from gguftool.policies.protected import protected
from gguftool.policies.sensitivity import Estimator, Sensitivity, divergences

FAMILY = "size target"
# The types of llama.cpp's presets, but for those that only models trained to them survive.
_CANDIDATES = (
    *("q8_0", "q6_k", "q5_1", "q5_k", "q5_0", "q4_1", "q4_k", "q4_0", "iq4_nl", "iq4_xs", "q3_k", "iq3_s", "q2_k"),
    *NEED_IMATRIX,
    "f16",
)
_TOLERANCE = 0.01
# Types this many bits under the average never win, and the smallest are the slowest to try.
_FARTHEST_BELOW = 2.25
_WIDEST_TYPE_BITS = 64
_CHOSEN = Reason(Cause.POLICY, "chosen to meet the size target")
# Predictions are checked for one role at a time, and these count as one.
_ALIKE = {Role.ATTN_K: Role.ATTN_Q, Role.FFN_GATE: Role.FFN_UP, Role.OUTPUT: Role.EMBEDDING}
# The check runs on few tokens, so it moves a prediction by this power of its error, and by this factor at most.
_TRUST, _MOST_CORRECTION = 0.75, 3
# Errors add up from token to token, which Fisher information counts one by one. Against that of the gate and up
# matrices, this is how much more divergence SmolLM2-1.7B showed than was predicted.
_ADDING_UP = {Role.ATTN_V: 2.4, Role.ATTN_QKV: 1.5, Role.ATTN_Q: 0.8, Role.ATTN_K: 0.8, Role.FFN_DOWN: 1.25}

Costs: TypeAlias = Mapping[str, Mapping[Codec, float]]
"""The predicted KL divergence of each tensor in each of its types."""


def target_policy(options: PolicyOptions) -> Policy:
    if options.target_size is not None and options.target_bpw is not None:
        raise GGUFToolError("--target-size and --target-bpw cannot be used together")
    if options.target_bpw is not None and not 0 < options.target_bpw < math.inf:
        raise GGUFToolError(f"--target-bpw must be a number above 0, not {options.target_bpw}")
    with about("--target-size"):
        size = size_in_bytes(options.target_size)
    name = "".join(str(options.target_size).split()).lower() if size else f"{options.target_bpw:g}bpw"
    return Policy(name, FAMILY, "", lambda request: _SizeTarget(request).choose(), review=_review)


def _review(request: Request, steps: Mapping[str, Step]) -> Iterator[str]:
    target, options = _SizeTarget(request), request.options
    if all(steps[name].reason.cause is not Cause.POLICY for name in steps):
        yield "The input is within the target as it is."
        return
    basis = "calibration" if options.calibrate else "the imatrix" if options.imatrix else "the weights alone"
    share = target.size(steps) / target.most
    note = f"The types were chosen from {basis}, and fill {share:.2%} of the target."
    too_coarse = f"{note} The steps between this model's types are too large to come closer."
    yield too_coarse if share < 1 - _TOLERANCE else Detail(note)


def _blended(name: str, measured: Sequence[float], estimated: Sequence[float]) -> list[float]:
    """Without calibration nothing checks an imatrix's Fisher information, and alone it chose worse than this mean."""
    factor = _ADDING_UP.get(role_of(name), 1)
    return [math.sqrt(factor * one * other) for one, other in zip(measured, estimated, strict=True)]


def _with_inputs(costs: Costs, measured: Mapping[str, Sensitivity]) -> Costs:
    """One loud input coarsens all 256 of its block for a K or IQ type, which can outweigh the better rounding."""
    return {
        name: {codec: cost + measured[name].input_cost(codec) for codec, cost in each.items()}
        if name in measured
        else each
        for name, each in costs.items()
    }


def _corrections(calibration: Measurements, steps: Mapping[str, Step], costs: Costs) -> dict[str, float]:
    """What to multiply each tensor's costs by, since the predictions for its role were further off than the others."""
    by_role: dict[Role, dict[str, Step]] = defaultdict(dict)
    for name, step in steps.items():
        if step.codec.kind == "quantized" and costs[name][step.codec] > 0:
            by_role[_ALIKE.get(role_of(name), role_of(name))][name] = step
    if len(groups := list(by_role.values())) < 2:
        return {}
    predicted = [sum(costs[name][step.codec] for name, step in group.items()) for group in groups]
    found = calibration.divergences(groups, predicted)
    if not 0 < (overall := sum(found) / sum(predicted)) < math.inf:
        return {}
    errors = (max(each, 0) / expected / overall for each, expected in zip(found, predicted, strict=True))
    factors = (min(max(error**_TRUST, 1 / _MOST_CORRECTION), _MOST_CORRECTION) for error in errors)
    return {name: factor for group, factor in zip(groups, factors, strict=True) for name in group}


@dataclass(frozen=True)
class _SizeTarget:
    request: Request

    def choose(self) -> dict[str, Step]:
        """A target that cannot be met is refused before any weight is read."""
        request, tensors = self.request, self.request.model.tensors
        fixed = {**protected(request.model), **request.ruled}
        candidates = {name: self._candidates(name) for name in tensors if name not in fixed}
        smallest = fixed | {name: Step(codecs[0]) for name, codecs in candidates.items()}
        if (least_size := self.size(smallest)) > self.most:
            raise GGUFToolError(self._unreachable(least_size, candidates))
        whole = fixed | {
            name: Step(tensors[name].codec, Reason(Cause.UNCHANGED, "within the target")) for name in candidates
        }
        if self.size(whole) <= self.most:
            return whole

        least = sum(self._bytes(name, codecs[0]) for name, codecs in candidates.items())
        budget = self.most - least_size + least
        lowest_bits = 8 * budget / sum(tensors[name].size for name in candidates) - _FARTHEST_BELOW
        estimator, measured = Estimator(request.model, request.weigh(smallest)), request.sensitivities()
        costs: dict[str, dict[Codec, float]] = {}
        for name, codecs in candidates.items():
            tensor = tensors[name]
            # The smallest stays, so that there is always a way to fit.
            codecs[1:] = [c for c in codecs[1:] if 8 * c.nbytes(tensor.shape) >= lowest_bits * tensor.size]
            with about(name):
                found = divergences(tensor, codecs, measured.get(name) or estimator.sensitivity(name))
                if name in measured and not request.calibration and layer_of(name) is not None:
                    found = _blended(name, found, divergences(tensor, codecs, estimator.sensitivity(name)))
            costs[name] = dict(zip(codecs, found, strict=True))

        steps = self._cheapest(fixed, _with_inputs(costs, measured), least, budget)
        if request.calibration:
            chosen = {name: steps[name] for name in candidates if name in measured}
            for name, factor in _corrections(request.calibration(), chosen, costs).items():
                costs[name] = {codec: factor * cost for codec, cost in costs[name].items()}
            steps = self._cheapest(fixed, _with_inputs(costs, measured), least, budget)
        head = head_of(tensors)
        if request.options.imatrix and head in candidates and estimator.steps[head].guessed:
            # The output layer's type was chosen for these column weights, so its encoder must have them too.
            columns = (measured.get(head) or estimator.sensitivity(head)).columns
            steps[head] = replace(steps[head], importance=lambda _: columns)
        return steps

    def _cheapest(self, fixed: Mapping[str, Step], costs: Costs, least: int, budget: int) -> dict[str, Step]:
        """The tensors that have costs get `budget` bytes, and need at least `least`."""
        lists = [[Option(self._bytes(name, c), cost) for c, cost in each.items()] for name, each in costs.items()]
        while True:
            picks = zip(costs.items(), cheapest(lists, budget - int(_TOLERANCE * self.most), budget), strict=True)
            steps = {**fixed, **{name: Step(list(each)[pick], _CHOSEN) for (name, each), pick in picks}}
            # Each shard has a header, so a larger model can have more overhead than the smallest.
            if (excess := self.size(steps) - self.most) <= 0:
                return steps
            budget = max(least, budget - excess)

    def _candidates(self, name: str) -> list[Codec]:
        """From the smallest type up to the tensor's own."""
        limits, tensor = self.request.limits, self.request.model.tensors[name]
        codecs = (formats.by_name(n) for n in _CANDIDATES if name in self.request.measured or n not in NEED_IMATRIX)
        allowed = (c for c in codecs if tensor.codec.can_decode and not limits.runtime.obstacle(limits.model, name, c))
        smaller = [codec for codec in allowed if codec.nbytes(tensor.shape) < tensor.nbytes]
        return [*sorted(smaller, key=lambda codec: codec.nbytes(tensor.shape)), tensor.codec]

    def _unreachable(self, least: int, candidates: Mapping[str, object]) -> str:
        smallest = f"{least:,} bytes"
        if self.request.options.target_bpw:
            smallest = f"{math.ceil(8000 * least / self._weights) / 1000} bits per weight"
        could_shrink = any(self.request.model.tensors[name].columns % 256 == 0 for name in candidates)
        hint = " --imatrix or --calibrate allows smaller types." if could_shrink and not self.request.measured else ""
        return f"no choice of types is as small as the target: the smallest is {smallest}.{hint}"

    @cached_property
    def _weights(self) -> int:
        return sum(tensor.size for tensor in self.request.model.tensors.values())

    @cached_property
    def most(self) -> int:
        bits = min(self.request.options.target_bpw or 0, _WIDEST_TYPE_BITS)
        return size_in_bytes(self.request.options.target_size) or int(bits * self._weights / 8)

    def size(self, steps: Mapping[str, Step]) -> int:
        """A size counts the whole of the files; bits per weight count the tensors, as the report does."""
        in_all, as_tensors = self.request.size_of(steps)
        return as_tensors if self.request.options.target_bpw else in_all

    def _bytes(self, name: str, codec: Codec) -> int:
        model = self.request.model
        alignment = 1 if self.request.options.target_bpw else alignment_of(model.metadata.get(ALIGNMENT_KEY))
        return padded(codec.nbytes(model.tensors[name].shape), alignment)
