"""The end of every command that writes weights: recode, save, and report."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from gguftool.containers.gguf_records import stored_form
from gguftool.containers.gguf_write import gguf_files
from gguftool.containers.output import OutputFile, check_destinations, write_files
from gguftool.core import Effort, Model, Plan, Shape
from gguftool.recode import apply_plans, check_plan, recode
from gguftool.run import Executor

Container: TypeAlias = Callable[[Model, Path], list[OutputFile]]
"""Lays a model out in files."""


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: Shape
    source_type: str
    type: str
    reason: str
    source_bytes: int
    bytes: int
    packed_bytes: int
    error: float | None
    """Relative RMS error against the input, measured as it was written; None in a dry run."""


@dataclass(frozen=True)
class Totals:
    tensors: int
    weights: int
    source_bytes: int
    bytes: int
    packed_bytes: int
    bits_per_weight: float
    """As stored in the file."""
    error: float | None
    """The root mean square of the tensors' relative errors, with each counted by its number of weights."""

    @classmethod
    def of(cls, tensors: Sequence[TensorReport]) -> Totals:
        sizes = [math.prod(tensor.shape) for tensor in tensors]
        weights, stored = sum(sizes), sum(tensor.bytes for tensor in tensors)
        squares = [
            size * tensor.error**2 for size, tensor in zip(sizes, tensors, strict=True) if tensor.error is not None
        ]
        return cls(
            len(tensors),
            weights,
            sum(tensor.source_bytes for tensor in tensors),
            stored,
            sum(tensor.packed_bytes for tensor in tensors),
            8 * stored / max(1, weights),
            math.sqrt(sum(squares) / max(1, weights)) if squares else None,
        )


@dataclass(frozen=True)
class Report:
    """What was written to one output or, in a dry run, would be."""

    files: list[Path]
    dry_run: bool
    file_bytes: int
    total: Totals
    notes: list[str]
    tensors: list[TensorReport]


def as_gguf(model: Model, path: Path, split_max_size: int | None = None) -> list[OutputFile]:
    return gguf_files(stored_form(model), path, split_max_size)


def write_plans(
    outputs: Sequence[tuple[Plan, Path]],
    container: Container,
    executor: Executor,
    *,
    effort: Effort = Effort.NORMAL,
    force: bool = False,
    dry_run: bool = False,
) -> list[Report]:
    """Carry out plans for one source, in one pass over it."""
    plans = [plan for plan, _ in outputs]
    for plan in plans:
        check_plan(plan)

    def lay_out(models: Sequence[Model]) -> list[list[OutputFile]]:
        layouts = [container(model, path) for model, (_, path) in zip(models, outputs, strict=True)]
        check_destinations(list(chain(*layouts)), plans[0].model.sources, force or dry_run)
        return layouts

    # Finding global scales reads the weights, which neither a dry run nor a refusal should wait for.
    if dry_run or any(step.codec.needs_peak for plan in plans for step in plan.steps.values()):
        layouts = lay_out([_outline(plan) for plan in plans])
    if not dry_run:
        layouts = lay_out(apply_plans(plans, effort, executor))
    measured = {} if dry_run else write_files(list(chain(*layouts)), executor)

    reports = []
    for plan, layout in zip(plans, layouts, strict=True):
        errors = {placement.name: measured.get(placement, 0.0) for file in layout for placement in file.placements}
        rows = [_tensor_report(plan, name, None if dry_run else errors.get(name, 0.0)) for name in plan.model.tensors]
        size = sum(file.size for file in layout)
        reports.append(Report([file.path for file in layout], dry_run, size, Totals.of(rows), list(plan.notes), rows))
    return reports


def _outline(plan: Plan) -> Model:
    """The plan's result, good for its types and shapes only."""
    tensors = {name: recode(tensor, plan.steps[name].codec) for name, tensor in plan.model.tensors.items()}
    return replace(plan.model, tensors=tensors)


def _tensor_report(plan: Plan, name: str, error: float | None) -> TensorReport:
    tensor, step = plan.model.tensors[name], plan.steps[name]
    sizes = tensor.nbytes, step.codec.nbytes(tensor.shape), step.codec.packed_nbytes(tensor.shape)
    return TensorReport(name, tensor.shape, tensor.codec.name, step.codec.name, step.reason, *sizes, error)
