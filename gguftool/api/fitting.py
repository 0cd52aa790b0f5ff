"""Fit a plan to its output. Codes and scales move into what the output can hold; the rest becomes floats."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from gguftool.containers.packed import MODELOPT, OPENVINO, modelopt, modules, openvino
from gguftool.containers.packed.nvfp4 import INPUT_SCALE, global_scales
from gguftool.containers.packed.parts import stem_of
from gguftool.core import Codec, Model, Plan, Step, Tensor
from gguftool.errors import GGUFToolError
from gguftool.formats.affine import U8, Affine, affine_of
from gguftool.formats.foreign import PAIRED_NVFP4, Foreign, ScaledFP8
from gguftool.formats.fp4 import NVFP4_BLOCKS, SCALED_NVFP4
from gguftool.formats.moves import move_between
from gguftool.formats.plain import BF16, F16, F32, Plain
from gguftool.policies.global_scales import llama_applies_scale
from gguftool.policies.tensors import counted, fell_back, has_llama_names, listing
from gguftool.run import Executor

Forms: TypeAlias = dict[str, Codec | None]
"""The codec that a layout holds each tensor's codes in; None for one that it takes as floats."""

_NVFP4 = PAIRED_NVFP4.name
_HEAD = f"{modules.HEAD}.weight"


def survives(tensor: Tensor, codec: Plain) -> bool:
    """Whether the type holds every value. This reads the tensor, as far as the first chunk that says no."""
    chunks = (tensor.values(lo, hi) for lo, hi in Executor(1).chunks(tensor))
    with np.errstate(over="ignore"):
        return all(np.array_equal(values.astype(codec.dtype).astype(np.float32), values) for values in chunks)


def _as_floats(tensor: Tensor, why: str, otherwise: Plain = F32) -> Step:
    if isinstance(tensor.codec, Plain) or not tensor.codec.can_decode:
        return Step(tensor.codec if tensor.codec.can_decode else F32, why)
    return Step(next((codec for codec in (BF16, F16) if survives(tensor, codec)), otherwise), why)


def for_plain_safetensors(plan: Plan) -> Plan:
    blocks = [name for name, step in plan.steps.items() if not isinstance(step.codec, Plain)]
    note = (
        "Quantized tensors become f32, which is exact. `gguftool dequant --dtype bf16` writes half as much, and "
        "--layout keeps them packed."
    )
    steps = {**plan.steps, **dict.fromkeys(blocks, Step(F32, "safetensors has no such type"))}
    return Plan(plan.model, steps, (*plan.notes, note) if blocks else plan.notes)


def for_gguf(plan: Plan, *, exact: bool = False, keep_codes: bool = False) -> Plan:
    """Give a ggml type to what came from a packed checkpoint. Unless `exact`, what is decoded takes 16 bits."""
    model, steps, unscaled = plan.model, dict(plan.steps), []
    for name, tensor in model.tensors.items():
        step, columns = steps[name], tensor.shape[-1] if tensor.shape else 1
        if not isinstance(tensor.codec, Foreign):
            continue
        if step.codec != tensor.codec:
            if step.codec.fits(columns) and step.codec != NVFP4_BLOCKS and move_between(tensor.codec, step.codec):
                steps[name] = Step(tensor.codec, f"{step.reason}; its codes move", then=step.codec)
            continue
        carrier, why = None, f"no ggml type holds {tensor.codec}"
        if isinstance(tensor.codec, Affine):
            carrier = tensor.codec.ggml_type(columns)
        elif tensor.codec == PAIRED_NVFP4 and not SCALED_NVFP4.fits(columns):
            why = f"it has {columns} columns, and GGUF's nvfp4 needs a multiple of {SCALED_NVFP4.block}"
            if exact:
                raise GGUFToolError(f"{name}: {why}. `gguftool convert` decodes such tensors")
        elif tensor.codec == PAIRED_NVFP4 and (global_scales(tensor) == 1).all():
            carrier = NVFP4_BLOCKS
        elif tensor.codec == PAIRED_NVFP4 and (keep_codes or _may_have_scale(model, name)):
            carrier = SCALED_NVFP4
        elif tensor.codec == PAIRED_NVFP4:
            why = "llama.cpp would not apply its global scale"
            unscaled.append(name)
        kept = Step(tensor.codec, "its codes move")
        steps[name] = replace(kept, then=carrier) if carrier else _as_floats(tensor, why, F32 if exact else F16)
    note = (
        f"llama.cpp is not known to apply nvfp4's global scale to {counted(unscaled)} of "
        f"{model.get('general.architecture')}, so they are decoded: {listing(unscaled)}. For a runtime that does, "
        "`gguftool repack-nvfp4 --keep-codes` keeps them."
    )
    return Plan(model, steps, (*plan.notes, note) if unscaled else plan.notes)


def _may_have_scale(model: Model, name: str) -> bool:
    return llama_applies_scale(model, name) or not has_llama_names(model)


def for_layout(plan: Plan, layout: str, loadable: bool) -> Plan:
    """If it is to be `loadable`, only what transformers and vLLM can hold packed is packed."""
    tensors, steps = plan.model.tensors, dict(plan.steps)
    wanted = [name for name, step in steps.items() if not isinstance(step.codec, Plain)]
    placed = {name for name in wanted if _has_place(name, tensors[name], steps[name].codec, layout, loadable)}
    forms: Forms = {name: _form(plan, name, layout) if name in placed else None for name in tensors}
    unheld = [name for name in wanted if name in placed and not forms[name]]
    _check_policy(plan, layout, unheld)
    notes = list(_meet_runtimes(plan, forms)) if loadable else []
    if not any(forms.values()) or (layout == MODELOPT and PAIRED_NVFP4 not in forms.values()):
        types = ", ".join(sorted({steps[name].codec.name for name in wanted})) or "floats"
        remedy = "nvfp4" if layout == MODELOPT else "q4_sym128"
        raise GGUFToolError(
            f"the {layout} layout can pack none of this model's layers ({types}). "
            + ("They are not linear modules" if wanted and not placed else f"Quantize them with --policy {remedy}")
        )
    if unheld:
        notes.append(f"Floats stand in for {counted(unheld)} that the {layout} layout cannot pack: {listing(unheld)}.")
    for name in wanted:
        if form := forms[name]:
            steps[name] = replace(steps[name], then=form)
        else:
            # What a policy would round only to expand again keeps its values.
            cause = f"no {steps[name].codec}" if name in unheld else "floats here"
            steps[name] = _as_floats(tensors[name], f"the layout has {cause}")
    # The planner's remarks on types that end up nowhere are void.
    unused = {plan.steps[name].codec.name for name in wanted} - {step.codec.name for step in steps.values()}
    return Plan(plan.model, steps, (*(note for note in plan.notes if unused.isdisjoint(note.split())), *notes))


def _has_place(name: str, tensor: Tensor, codec: Codec, layout: str, loadable: bool) -> bool:
    if len(tensor.shape) < 2 or not tensor.size or codec.rows_of(tensor.shape)[1] != tensor.shape[-1]:
        return False
    if loadable:
        return modules.is_linear(name, tensor)
    return layout == OPENVINO or codec.name == _NVFP4 or not modules.is_table(name)


def _form(plan: Plan, name: str, layout: str) -> Codec | None:
    codec = plan.steps[name].codec
    if layout == OPENVINO:
        return openvino.form_of(codec)
    if codec.name == _NVFP4:
        return PAIRED_NVFP4
    if isinstance(codec, ScaledFP8):
        has_input_scale = stem_of(name) + INPUT_SCALE in plan.model.tensors
        known = layout != MODELOPT or modelopt.algorithm_for(codec, has_input_scale)
        return codec if known and plan.model.tensors[name].matrices == 1 and codec.scale.block_bytes > 1 else None
    grid = affine_of(codec) if layout != MODELOPT else None
    return _common([grid]) if grid else None


def _check_policy(plan: Plan, layout: str, unheld: Iterable[str]) -> None:
    """A head in a type that does not pack is usual, and stays as it is. Layers in one defeat the policy."""
    chosen = [name for name in unheld if plan.steps[name].codec != plan.model.tensors[name].codec]
    layers = [name for name in chosen if any(map(str.isdigit, name)) and not fell_back(plan.steps[name])]
    if layers:
        types = " or ".join(sorted({plan.steps[name].codec.name for name in layers}))
        usual = "nvfp4" if layout == MODELOPT else "q4_sym128, q4_asym64 or q8_0"
        raise GGUFToolError(
            f"the {layout} layout has no {types}, which the policy gives to {listing(layers)}. "
            f"Choose a policy such as {usual}; --pure keeps a preset to its own type"
        )


def _common(grids: list[Affine], symmetric: bool = False) -> Affine | None:
    """The smallest of compressed-tensors' integer schemes that holds them all."""
    groups = [grid.group for grid in grids if grid.group]
    group = math.gcd(*groups) if groups else None
    scale = grids[0].scale if len({grid.scale for grid in grids}) == 1 else F32
    # vLLM's kernels have zero points only at 4 bits, so 8 bits without them come first.
    schemes = (Affine(bits, group, zero, scale) for bits in (4, 8) for zero in ([None] if symmetric else [None, U8]))
    return next((scheme for scheme in schemes if all(map(scheme.holds, grids))), None)


def _meet_runtimes(plan: Plan, forms: Forms) -> Iterator[str]:
    """Change the forms so that weights which a runtime holds as one share a scheme. Yield notes on it."""
    groups, before = defaultdict(list), dict(forms)
    for name, tensor in plan.model.tensors.items():
        if modules.is_linear(name, tensor):
            groups[modules.scheme_group(name)].append(name)
    clashing = [name for names in groups.values() for name in _unify(forms, names)]
    # transformers takes one scheme for the experts of all layers.
    _unify(forms, [name for name, form in forms.items() if modules.is_expert(name) and isinstance(form, Affine)])
    if changed := [name for name in forms if forms[name] != before[name]]:
        yield (
            "Runtimes need one scheme for fused layers, and one without zero points for experts. So a wider type, "
            f"with the same values, holds {counted(changed)}: {listing(changed)}."
        )
    # Most loaders expect floats in the head, and some take one scheme for all modules.
    layers = [form for name, form in forms.items() if name != _HEAD]
    if isinstance(forms.get(_HEAD), Affine) and forms[_HEAD] not in layers:
        forms[_HEAD] = forms[_HEAD] if isinstance(plan.steps[_HEAD].codec, Foreign) else None
    if any(modules.is_expert(name) and form == PAIRED_NVFP4 for name, form in forms.items()):
        yield (
            "transformers 5.27 ignores the global scale of nvfp4 experts, whoever wrote them, and computes nonsense. "
            "Run this in vLLM, or `gguftool dequant` it for transformers."
        )
    if clashing:
        yield f"vLLM will not load this, as it fuses layers of which only some are nvfp4: {listing(clashing)}."
    if unshared := _unshared_scales(plan, forms):
        yield (
            f"vLLM fuses these layers under one global scale, but the input gives them several: {listing(unshared)}. "
            "For vLLM, quantize the original with --policy nvfp4, which shares them."
        )


def _unify(forms: Forms, names: list[str]) -> list[str]:
    """Return the names if they cannot agree without giving up NVFP4's codes."""
    distinct = list(dict.fromkeys(forms[name] for name in names))
    grids = [form for form in distinct if isinstance(form, Affine)]
    if grids and len(grids) == len(distinct):
        forms |= dict.fromkeys(names, _common(grids, symmetric=modules.is_expert(names[0])))
    elif len(distinct) > 1 and PAIRED_NVFP4 in distinct:
        return names
    elif len(distinct) > 1:
        forms |= dict.fromkeys(names)
    return []


def _unshared_scales(plan: Plan, forms: Mapping[str, Codec | None]) -> list[str]:
    scales: dict[str, dict[str, float]] = defaultdict(dict)
    for name, tensor in plan.model.tensors.items():
        if forms[name] == PAIRED_NVFP4 and tensor.codec.name == _NVFP4 and modules.fused_name(name) != name:
            scales[modules.fused_name(name)][name] = global_scales(tensor).item()
    return [name for fused in scales.values() if len(set(fused.values())) > 1 for name in fused]


def without_idle_input_scales(plan: Plan) -> Plan:
    """Drop the activation scales of weights that end in a format which has no use for them."""
    idle = set()
    for name, step in plan.steps.items():
        source, final = plan.model.tensors[name].codec, step.final_codec
        had_use = isinstance(source, Foreign) or source.name == _NVFP4
        if had_use and final.name != _NVFP4 and not isinstance(final, ScaledFP8):
            idle.add(stem_of(name) + INPUT_SCALE)
    tensors = {name: tensor for name, tensor in plan.model.tensors.items() if name not in idle}
    return Plan(replace(plan.model, tensors=tensors), {name: plan.steps[name] for name in tensors}, plan.notes)
