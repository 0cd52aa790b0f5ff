"""`gguftool requant`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gguftool.api.source import PathLike, open_model
from gguftool.api.writing import Container, Report, as_gguf, write_plans
from gguftool.containers.gguf_shards import whole_path
from gguftool.containers.sizes import parse_size
from gguftool.core import Effort
from gguftool.errors import lookup
from gguftool.policies import PolicyOptions, find_policy, make_plan
from gguftool.run import Executor, Progress


def requant(
    source: PathLike,
    policy: PathLike | Sequence[PathLike] | None = None,
    output: PathLike | None = None,
    *,
    effort: str = Effort.NORMAL,
    split_max_size: int | str | None = None,
    keep_split: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[Report]:
    """Write the model once for each policy, reading it once in all. Return a report for each, in order.

    `options` are the fields of `gguftool.policies.PolicyOptions`, such as `imatrix` and `tensor_type`.
    With several policies, each one's name is added to `output`: `m.gguf` gives `m-q4_k_m.gguf` and `m-q8_0.gguf`.
    """
    settings, executor = PolicyOptions(**options), Executor(threads, progress)
    search = lookup("effort", effort, {level.value: level for level in Effort})
    names = [policy] if isinstance(policy, str | os.PathLike) else policy or [None]
    policies = [find_policy(name, settings) for name in names]
    max_size = parse_size(str(split_max_size)) if split_max_size is not None else None
    model = open_model(source)
    container: Container = partial(as_gguf, split_max_size=max_size)
    base = whole_path(Path(output or source))
    outputs = [
        (
            make_plan(model, each, settings),
            base if output and len(policies) == 1 else base.with_name(f"{base.stem}-{each.name}.gguf"),
        )
        for each in policies
    ]
    return write_plans(outputs, container, executor, effort=search, force=force, dry_run=dry_run)
