"""The one path from an open model to plans for an output, which `requant`, `convert` and `repack-nvfp4` share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gguftool.api import fitting
from gguftool.api.destination import Target, labelled, named_for, narrowed
from gguftool.api.writing import final_tensors
from gguftool.containers.checkpoint_write import main_codec
from gguftool.containers.packed import OPENVINO
from gguftool.core import Floats, Importance, Model, Plan, Step
from gguftool.formats.foreign import Foreign
from gguftool.formats.fp4 import NVFP4_BLOCKS, SCALED_NVFP4
from gguftool.formats.plain import Plain
from gguftool.policies import Policy, PolicyOptions, make_plan
from gguftool.policies.global_scales import _peak_group as peak_group


def plans_for(
    model: Model, target: Target, policies: Sequence[Policy] = (), settings: PolicyOptions | None = None
) -> list[Plan]:
    """A plan for each policy; without any, one that keeps the values."""
    # Policies, like the OpenVINO backend, know tensors by their names in GGUF.
    kind = "gguf" if policies or target.layout == OPENVINO else target.kind
    named = named_for(kind, model, raw=target.raw, pre_tokenizer=target.pre_tokenizer, packed=bool(target.layout))
    if policies:
        chosen = [_for_checkpoints(policy) if target.layout else policy for policy in policies]
        plans = [make_plan(named.model, policy, settings or PolicyOptions()) for policy in chosen]
    else:
        plans = [Plan(named.model, {name: Step(t.codec, "as it is") for name, t in named.model.tensors.items()})]
    if policies and target.layout not in (None, OPENVINO):
        plans = [_in_target_names(_with_global_scales(plan), model, target) for plan in plans]
    return [
        _fitted(replace(plan, notes=named.notes + plan.notes), target, model.naming == "gguf", bool(policies))
        for plan in plans
    ]


def _fitted(plan: Plan, target: Target, from_gguf: bool, by_policy: bool) -> Plan:
    imported = any(isinstance(tensor.codec, Foreign) for tensor in plan.model.tensors.values())
    if target.kind == "gguf" and not imported:
        return plan
    if target.kind == "gguf":
        plan = fitting.for_gguf(plan, exact=target.exact, keep_codes=target.keep_codes)
        plan = plan if by_policy or from_gguf else replace(plan, model=labelled(plan.model, final_tensors(plan)))
    elif target.layout:
        plan = fitting.for_layout(plan, target.layout, loadable=target.kind == "folder" and plan.model.naming != "gguf")
    else:
        plan = fitting.for_plain_safetensors(plan)
    if (from_gguf or by_policy) and plan.model.naming == "checkpoint":
        matrices = (t for t in plan.model.tensors.values() if isinstance(t.codec, Plain) or not target.layout)
        plan = narrowed(plan, main_codec(matrices))
    return fitting.without_idle_input_scales(plan)


def _for_checkpoints(policy: Policy) -> Policy:
    """The planner withholds NVFP4 where llama.cpp would not apply its global scale. No such limit holds here, so
    the policy asks for bare blocks, and for all of a fused layer. `_with_global_scales` then adds the scales.
    """

    def choose(model: Model, options: PolicyOptions) -> dict[str, Step]:
        steps = dict(policy.choose(model, options))
        scaled = {peak_group(name): step for name, step in steps.items() if step.codec == SCALED_NVFP4}
        found = {name: scaled.get(peak_group(name)) for name in steps}
        return steps | {name: replace(step, codec=NVFP4_BLOCKS) for name, step in found.items() if step}

    return replace(policy, choose=choose)


def _with_global_scales(plan: Plan) -> Plan:
    steps = dict(plan.steps)
    for name, step in plan.steps.items():
        source = plan.model.tensors[name].codec
        if step.codec == NVFP4_BLOCKS:
            codec = source if source.name == step.codec.name else SCALED_NVFP4
            steps[name] = replace(step, codec=codec, peak_group=peak_group(name))
    return replace(plan, steps=steps)


def _in_target_names(plan: Plan, source: Model, target: Target) -> Plan:
    """A plan made under GGUF's names, for a checkpoint. Rows are encoded one by one, so their order is no matter."""
    if target.kind != "folder" and source.naming == "gguf":
        return plan
    if target.raw:
        return replace(plan, model=replace(source, tensors=plan.model.tensors))
    named = named_for("folder", plan.model, pre_tokenizer=target.pre_tokenizer, packed=True)
    steps = {name: Step(tensor.codec, "as it is") for name, tensor in named.model.tensors.items()}
    for name, (origin, matrix) in named.origins.items():
        step, before, after = plan.steps[origin], plan.model.tensors[origin], named.model.tensors[name]
        if step.codec != before.codec and step.codec.fits(after.shape[-1]):
            # A transposed matrix has other columns; each expert has its own importance and global scale.
            same_columns = (after.codec, after.width) == (before.codec, before.width)
            importance = partial(_of_matrix, step.importance, matrix) if step.importance and same_columns else None
            group = step.peak_group and f"{step.peak_group}.{matrix}"
            steps[name] = replace(step, importance=importance, peak_group=group)
        elif step.codec == before.codec:
            steps[name] = Step(after.codec, step.reason)
    return Plan(named.model, steps, (*plan.notes, *named.notes))


def _of_matrix(importance: Importance, first: int, matrix: int) -> Floats:
    return importance(first + matrix)
