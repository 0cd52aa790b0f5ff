"""Every way to move codes and scales into another format, those that may round a scale included."""

from __future__ import annotations

from gguftool.core import DATA, LOSS, Codec, Parts, Tensor
from gguftool.formats.affine import Affine, extracted_form, extraction
from gguftool.formats.foreign import PAIRED_NVFP4, FusedNVFP4, Move
from gguftool.formats.fp4 import NVFP4_BLOCKS, SCALED_NVFP4


def move_between(source: Codec, target: Codec) -> Move | None:
    """Unlike `Codec.adopt`, this may round a scale, and then adds a LOSS part. Bare NVFP4 needs global scales of 1."""
    if isinstance(source, Affine) and (move := source.into(target)):
        return move
    if source == PAIRED_NVFP4 and target == SCALED_NVFP4:
        return PAIRED_NVFP4.to_blocks
    if source == PAIRED_NVFP4 and target == NVFP4_BLOCKS:
        return lambda parts: {DATA: PAIRED_NVFP4.to_blocks(parts)[DATA]}
    if isinstance(target, FusedNVFP4):
        paired = dict if source == PAIRED_NVFP4 else PAIRED_NVFP4.adopt(source)
        return (lambda parts: target.rescaled(paired(parts))) if paired else None
    if isinstance(target, Affine) and target == extracted_form(source):
        return extraction(source, target)
    return target.adopt(source)


def moved(tensor: Tensor, codec: Codec) -> Tensor:
    """The tensor in a codec that `move_between` reaches. The loss of an encoding before it is carried along."""
    if codec == tensor.codec:
        return tensor
    move = move_between(tensor.codec, codec)
    assert move is not None

    def read(lo: int, hi: int) -> Parts:
        before = tensor.read(lo, hi)
        after = move({name: part for name, part in before.items() if name != LOSS})
        if LOSS not in before:
            return after
        # Two roundings are independent, so their squared errors add. The norm is the original's.
        return {**after, LOSS: before[LOSS] + after[LOSS] * (1, 0) if LOSS in after else before[LOSS]}

    return Tensor(tensor.shape, codec, read, tensor.origin)
