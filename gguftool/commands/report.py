"""Render what a command wrote, or would write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gguftool.commands.terminal import byte_size, show, show_json, show_table

if TYPE_CHECKING:
    from gguftool.api.writing import Report, TensorReport

_SIZES = (">before", ">in file", ">packed")


def show_reports(reports: Sequence[Report], *, as_json: bool, quiet: bool, per_tensor: bool = True) -> None:
    """The report for each output. As JSON, one output gives an object and several a list."""
    if as_json:
        show_json(reports[0] if len(reports) == 1 else list(reports))
    elif not quiet:
        for number, report in enumerate(reports):
            if number:
                show()
            if per_tensor:
                _show_tensors(report)
            _show_summary(report)


def _error_column(report: Report, cell: str) -> list[str]:
    return [] if report.dry_run else [cell]


def _percent(error: float | None) -> str:
    return f"{error:.2%}" if error and error >= 5e-5 else f"{error:.0e}" if error else "0"


def _show_tensors(report: Report) -> None:
    rows = (
        (
            *(tensor.name, " x ".join(map(str, tensor.shape)), tensor.source_type, _target(tensor)),
            *map(byte_size, (tensor.source_bytes, tensor.bytes, tensor.packed_bytes)),
            *_error_column(report, _percent(tensor.error)),
            tensor.reason,
        )
        for tensor in report.tensors
    )
    show_table(("tensor", "shape", "from", "to", *_SIZES, *_error_column(report, ">error"), "why"), rows)
    show()


def _target(tensor: TensorReport) -> str:
    return "kept" if tensor.type == tensor.source_type else tensor.type


def _show_summary(report: Report) -> None:
    from gguftool.api.writing import Totals

    groups = defaultdict(list)
    for tensor in report.tensors:
        groups[tensor.source_type, _target(tensor)].append(tensor)
    lines = sorted(((types, Totals.of(group)) for types, group in groups.items()), key=lambda line: -line[1].bytes)
    rows = (
        (
            *(*types, totals.tensors),
            *map(byte_size, (totals.source_bytes, totals.bytes, totals.packed_bytes)),
            f"{totals.bits_per_weight:.2f}",
            *_error_column(report, _percent(totals.error)),
        )
        for types, totals in [*lines, (("total", ""), report.total)]
    )
    show_table(("from", "to", ">tensors", *_SIZES, ">bits/weight", *_error_column(report, ">error")), rows)
    show()
    for note in report.notes:
        show(note, style="yellow")
    others = f" and {len(report.files) - 1} more" if len(report.files) > 1 else ""
    verb = "Would write" if report.dry_run else "Wrote"
    show(f"{verb} {report.files[0]}{others} ({byte_size(report.file_bytes)})", style="bold")
