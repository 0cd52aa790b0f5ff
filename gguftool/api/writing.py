"""The end of every command that writes weights: recode, save, and report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from gguftool.containers.gguf_records import stored_form
from gguftool.containers.gguf_write import gguf_files
from gguftool.containers.output import OutputFile, check_destinations, write_files
from gguftool.core import Effort, Model, Plan, Shape
from gguftool.recode import apply_plans, check_plan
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
class Report:
    """What was written to one output or, in a dry run, would be."""

    files: list[Path]
    dry_run: bool
    file_bytes: int
    tensors: list[TensorReport]
    notes: list[str]


def as_gguf(model: Model, path: Path) -> list[OutputFile]:
    return gguf_files(stored_form(model), path)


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
    models = apply_plans(plans, effort, executor)
    layouts = [container(model, path) for model, (_, path) in zip(models, outputs, strict=True)]
    files = [file for layout in layouts for file in layout]
    check_destinations(files, plans[0].model.sources, force or dry_run)
    measured = {} if dry_run else write_files(files, executor)

    reports = []
    for plan, layout in zip(plans, layouts, strict=True):
        errors = {placement.name: measured.get(placement, 0.0) for file in layout for placement in file.placements}
        rows = [_tensor_report(plan, name, None if dry_run else errors[name]) for name in plan.model.tensors]
        size = sum(file.size for file in layout)
        reports.append(Report([file.path for file in layout], dry_run, size, rows, list(plan.notes)))
    return reports


def _tensor_report(plan: Plan, name: str, error: float | None) -> TensorReport:
    tensor, step = plan.model.tensors[name], plan.steps[name]
    sizes = tensor.nbytes, step.codec.nbytes(tensor.shape), step.codec.packed_nbytes(tensor.shape)
    return TensorReport(name, tensor.shape, tensor.codec.name, step.codec.name, step.reason, *sizes, error)
