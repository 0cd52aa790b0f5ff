"""`gguftool convert`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from gguftool.api.destination import (
    OutputKind,
    check_before_download,
    container_for,
    default_output,
    named_for,
    narrowed,
    output_kind,
)
from gguftool.api.source import PathLike, open_stored
from gguftool.api.writing import Report, write_plans
from gguftool.containers.checkpoint_write import main_codec
from gguftool.containers.gguf_records import interpreted
from gguftool.core import Effort, Model, Plan, Step
from gguftool.errors import GGUFToolError, lookup
from gguftool.formats.plain import F32, Plain
from gguftool.policies import PolicyOptions, find_policy, make_plan
from gguftool.run import Executor, Progress


def convert(
    source: PathLike,
    output: PathLike | None = None,
    *,
    policy: PathLike | None = None,
    raw: bool = False,
    pre_tokenizer: str | None = None,
    effort: str = Effort.NORMAL,
    split_max_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the model as `output` is named: NAME.gguf, NAME.safetensors, or else a Hugging Face folder.

    Weights keep their values unless there is a `policy`, which `options` adjust as they do for `requant`.
    Without `output`, a checkpoint becomes a GGUF beside it, and a GGUF a folder.
    """
    settings, executor = PolicyOptions(**options), Executor(threads, progress)
    search = lookup("effort", effort, {level.value: level for level in Effort})
    chosen = find_policy(policy, settings) if policy or settings != PolicyOptions() else None
    asked = output_kind(Path(output)) if output else None
    if chosen and asked not in (None, "gguf"):
        raise GGUFToolError("a policy needs a .gguf output. To choose the floats of another, use `dequant --dtype`")

    if asked in (None, "gguf") and not raw:
        check_before_download(source)
    model = open_stored(source)
    kind = asked or ("gguf" if chosen or model.naming == "checkpoint" else "folder")
    # A plain rewrite of a GGUF keeps even the order of its sidecars and records.
    if model.naming == "gguf" and (chosen or kind != "gguf"):
        model = interpreted(model)
    named = named_for(kind, model, raw=raw, pre_tokenizer=pre_tokenizer)
    plan = make_plan(named.model, chosen, settings) if chosen else _lossless(named.model, kind)
    codec = main_codec(named.model.tensors.values())
    if kind == "folder" and model.naming == "gguf" and not raw:
        plan = narrowed(plan, codec)
    plan = replace(plan, notes=(*named.notes, *plan.notes))

    ending = f"-{chosen.name if chosen else codec or 'empty'}.gguf" if kind == "gguf" else "-hf"
    path = Path(output) if output else default_output(source, ending)
    container = container_for(path, split_max_size)
    return write_plans([(plan, path)], container, executor, effort=search, force=force, dry_run=dry_run)[0]


def _lossless(model: Model, kind: OutputKind) -> Plan:
    steps = {name: Step(tensor.codec, "as it is") for name, tensor in model.tensors.items()}
    blocks = [name for name, step in steps.items() if kind != "gguf" and not isinstance(step.codec, Plain)]
    steps |= dict.fromkeys(blocks, Step(F32, "safetensors has no such type"))
    note = "Quantized tensors become f32, which is exact. `gguftool dequant --dtype bf16` writes half as much."
    return Plan(model, steps, (note,) if blocks else ())
