"""Move bit fields between records, as a few vector shuffles, shifts and masks generated from their description."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any, TypeAlias

from llvmlite import ir
from numpy.typing import NDArray

from gguftool.formats.kernels.jit import kernel, primitive
from gguftool.formats.kernels.lanes import NOTHING, shuffle, vector_at

Move: TypeAlias = tuple[int, int, int, int, int]
"""Source byte, its lowest bit, target byte, its lowest bit, number of bits."""

Mover: TypeAlias = Callable[[NDArray[Any], NDArray[Any]], None]
"""Takes a source and a target, both contiguous, of any type."""

_BYTE = ir.IntType(8)
_PIECE_BYTES = 32


@cache
def mover(moves: tuple[Move, ...], source_bytes: int, target_bytes: int, flip_source: int, flip_target: int) -> Mover:
    """A kernel that makes the moves for each pair of records. It overwrites every target byte that a move names."""

    @primitive(NOTHING)
    def move_record(builder: Any, source: Any, target: Any, record: Any) -> None:
        source, target = (
            builder.gep(builder.bitcast(array, _BYTE.as_pointer()), [builder.mul(record, record.type(size))])
            for array, size in ((source, source_bytes), (target, target_bytes))
        )
        results = [
            (piece, _gather(builder, source, piece, moves, source_bytes, flip_source)) for piece in _pieces(moves)
        ]
        for piece, result in results:
            pointer = vector_at(builder, target, record.type(piece.start), result.type)
            builder.store(builder.xor(result, _bytes([flip_target] * len(piece))), pointer, align=1)

    def move_all(source: NDArray[Any], target: NDArray[Any]) -> None:
        for record in range(source.nbytes // source_bytes):
            move_record(source, target, record)

    # The cache file is named after the function.
    description = repr((moves, source_bytes, target_bytes, flip_source, flip_target))
    move_all.__name__ = f"move_{hashlib.sha256(description.encode()).hexdigest()[:16]}"
    return kernel(move_all)


def _bytes(values: list[int]) -> Any:
    return ir.Constant(ir.VectorType(_BYTE, len(values)), values)


def _pieces(moves: tuple[Move, ...]) -> Iterator[range]:
    """The target bytes, as runs that are whole vectors: LLVM would handle any other length a byte at a time."""
    targets = sorted({target for _, _, target, _, _ in moves})
    for _, run in groupby(enumerate(targets), key=lambda pair: pair[1] - pair[0]):
        start, *rest = (target for _, target in run)
        end = start + len(rest) + 1
        while start < end:
            # The odd lengths go first, as ggml's short fields do.
            length = min(_PIECE_BYTES, (end - start) & (start - end))
            yield range(start, start + length)
            start += length


def _gather(builder: Any, source: Any, piece: range, moves: tuple[Move, ...], size: int, flip: int) -> Any:
    """Emit one piece of the target: the OR of a term for each set of moves that shift alike."""
    terms: dict[tuple[int, int, int], dict[int, int]] = defaultdict(dict)
    for origin, source_bit, target, target_bit, bits in moves:
        if target in piece:
            terms[source_bit, target_bit, bits][target] = origin
    result = _bytes([0] * len(piece))
    for (source_bit, target_bit, bits), origins in terms.items():
        first, last = min(origins.values()), max(origins.values())
        length = min(size, 1 << (last - first).bit_length())
        first, window = min(first, size - length), _bytes([flip] * length)
        loaded = builder.load(vector_at(builder, source, ir.IntType(64)(first), window.type), align=1)
        term = shuffle(builder, builder.xor(loaded, window), [origins.get(target, first) - first for target in piece])
        shift = builder.shl if target_bit > source_bit else builder.lshr
        term = shift(term, _bytes([abs(target_bit - source_bit)] * len(piece)))
        mask = ((1 << bits) - 1) << target_bit
        result = builder.or_(result, builder.and_(term, _bytes([mask if target in origins else 0 for target in piece])))
    return result
