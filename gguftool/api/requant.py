"""`gguftool requant`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gguftool.api.destination import container_for, default_output, named_for, output_kind
from gguftool.api.source import PathLike, open_model
from gguftool.api.writing import Container, Report, as_gguf, write_plans
from gguftool.containers.checkpoint_read import CONFIG
from gguftool.containers.gguf_header import ALIGNMENT_KEY
from gguftool.containers.gguf_read import read_shards
from gguftool.containers.gguf_records import stored_form
from gguftool.containers.gguf_shards import existing_shards, shard_path, split_metadata
from gguftool.containers.gguf_write import gguf_files
from gguftool.containers.output import OutputFile, is_among
from gguftool.core import Effort, Model, Tensor
from gguftool.errors import GGUFToolError, lookup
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
    """Write the model as GGUF once for each policy, reading it once in all. Return a report for each, in order.

    `options` are the fields of `gguftool.policies.PolicyOptions`, such as `imatrix` and `tensor_type`.
    With several policies, each one's name is added to `output`: `m.gguf` gives `m-q4_k_m.gguf` and `m-q8_0.gguf`.
    """
    settings, executor = PolicyOptions(**options), Executor(threads, progress)
    search = lookup("effort", effort, {level.value: level for level in Effort})
    names = [policy] if isinstance(policy, str | os.PathLike) else policy or []
    policies = [find_policy(name, settings) for name in names] or [find_policy(None, settings)]
    if keep_split and split_max_size is not None:
        raise GGUFToolError("--keep-split and --split-max-size cannot be used together")
    paths = _output_paths(source, output, [each.name for each in policies])
    container = container_for(paths[0], split_max_size)

    opened = open_model(source)
    # Without a config there is no architecture to map, so the tensors keep their names.
    named = named_for("gguf", opened, raw=CONFIG not in opened.files)
    plans = [make_plan(named.model, each, settings) for each in policies]
    outputs = [(replace(plan, notes=named.notes + plan.notes), path) for plan, path in zip(plans, paths, strict=True)]
    if keep_split:
        container = _same_shards(opened, plans[0].model)
    return write_plans(outputs, container, executor, effort=search, force=force, dry_run=dry_run)


def _output_paths(source: PathLike, output: PathLike | None, policies: Sequence[str]) -> list[Path]:
    if output is not None and output_kind(Path(output)) != "gguf":
        raise GGUFToolError(f"{output}: requant writes GGUF, so the output's name must end in .gguf")
    if output is not None and len(policies) == 1:
        return [Path(output)]
    return [default_output(output or source, f"-{policy}.gguf") for policy in policies]


def _same_shards(source: Model, planned: Model) -> Container:
    """A container that puts each tensor in the shard that it came from, whatever it is now called."""
    if source.naming != "gguf":
        raise GGUFToolError("--keep-split keeps a GGUF's shards. For a checkpoint, use --split-max-size")
    shards = read_shards(source.sources[0])
    if len(shards) == 1:
        return as_gguf
    homes = {source.tensors.get(name): index for index, shard in enumerate(shards) for name in shard.tensors}
    return partial(_in_shards, {name: homes[tensor] for name, tensor in planned.tensors.items()}, len(shards))


def _in_shards(homes: Mapping[str, int], count: int, model: Model, path: Path) -> list[OutputFile]:
    stored = stored_form(model)
    groups: list[dict[str, Tensor]] = [{} for _ in range(count)]
    home = 0
    for name, tensor in stored.tensors.items():
        home = homes.get(name, home)  # a global scale follows its weight
        groups[home][name] = tensor
    files = []
    for index, group in enumerate(groups):
        metadata = {key: value for key, value in stored.metadata.items() if index == 0 or key == ALIGNMENT_KEY}
        shard = Model(group, metadata | split_metadata(index, count, len(stored.tensors)))
        files += gguf_files(shard, shard_path(path, index, count))
    spared = [*model.sources, *(file.path for file in files)]
    stale = [earlier for earlier in existing_shards(path) if not is_among(earlier, spared)]
    return [replace(files[0], supersedes=stale), *files[1:]]
