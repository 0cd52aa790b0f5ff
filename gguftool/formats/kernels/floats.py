"""Convert to and from the 16-bit floats, rounding to nearest even. Plain bit arithmetic, so no CPU lacks it.

f16: sign, 5 exponent bits (bias 15), 10 fraction bits. bf16: the upper half of a float32.
"""

import numpy as np
from numpy import float32, uint32
from numpy.typing import NDArray

from gguftool.formats.kernels.jit import kernel

_REBIAS = (127 - 15) << 23
_F16_SMALLEST_NORMAL = (127 - 14) << 23
_F16_OVERFLOW = (127 + 16) << 23
_INFINITY = 0x7F800000


@kernel
def widen_f16(halves: NDArray[np.uint16], singles: NDArray[uint32]) -> None:
    for i in range(len(halves)):
        magnitude = uint32(halves[i] & 0x7FFF)
        normal = uint32((magnitude << 13) + (2 * _REBIAS if magnitude >= 0x7C00 else _REBIAS))
        subnormal = float32(float32(np.int32(magnitude)) * float32(2.0**-24)).view(uint32)
        singles[i] = (subnormal if magnitude < 0x400 else normal) | uint32((halves[i] & 0x8000) << 16)


@kernel
def narrow_f16(singles: NDArray[uint32], halves: NDArray[np.uint16]) -> None:
    for i in range(len(singles)):
        magnitude = uint32(singles[i] & 0x7FFFFFFF)
        normal = uint32(uint32(magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13)
        # Adding 0.5 leaves the value in the low bits, in units of 2^-24, rounded by the CPU.
        subnormal = uint32(float32(magnitude.view(float32) + float32(0.5)).view(uint32) - 0x3F000000)
        finite = subnormal if magnitude < _F16_SMALLEST_NORMAL else normal
        beyond = uint32(0x7E00 if magnitude > _INFINITY else 0x7C00)
        halves[i] = (finite if magnitude < _F16_OVERFLOW else beyond) | uint32((singles[i] >> 16) & 0x8000)


@kernel
def widen_bf16(halves: NDArray[np.uint16], singles: NDArray[uint32]) -> None:
    for i in range(len(halves)):
        singles[i] = uint32(halves[i]) << 16


@kernel
def narrow_bf16(singles: NDArray[uint32], halves: NDArray[np.uint16]) -> None:
    for i in range(len(singles)):
        bits = singles[i]
        rounded, quiet_nan = uint32(bits + 0x7FFF + ((bits >> 16) & 1)), uint32(bits | 0x400000)
        halves[i] = (quiet_nan if uint32(bits & 0x7FFFFFFF) > _INFINITY else rounded) >> 16
