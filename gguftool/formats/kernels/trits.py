"""TQ1_0's codes. A byte is a fraction in base 3, scaled to 256: multiplying by 3 brings out the next digit.

bytes  0-31  five digits each: codes   0-159, 32 apart
bytes 32-47  five digits each: codes 160-239, 16 apart
bytes 48-51  four digits each: codes 240-255,  4 apart
"""

from numpy import uint8, uint16

from gguftool.core import Bytes
from gguftool.formats.kernels.jit import helper, kernel


@helper
def pack_run(codes: Bytes, blocks: Bytes, block: int, first_byte: int, count: int, digits: int) -> None:
    for i in range(count):
        number = uint16(0)
        for digit in range(5):
            number = uint16(number * 3 + (codes[block, 5 * first_byte + digit * count + i] if digit < digits else 0))
        blocks[block, first_byte + i] = uint16(number * 256 + 242) // uint16(243)


@helper
def unpack_run(blocks: Bytes, codes: Bytes, block: int, first_byte: int, count: int, digits: int) -> None:
    power = 1
    for digit in range(digits):
        for i in range(count):
            codes[block, 5 * first_byte + digit * count + i] = (uint8(blocks[block, first_byte + i] * power) * 3) >> 8
        power *= 3


@kernel
def pack(codes: Bytes, blocks: Bytes) -> None:
    for block in range(len(blocks)):
        pack_run(codes, blocks, block, 0, 32, 5)
        pack_run(codes, blocks, block, 32, 16, 5)
        pack_run(codes, blocks, block, 48, 4, 4)


@kernel
def unpack(blocks: Bytes, codes: Bytes) -> None:
    for block in range(len(blocks)):
        unpack_run(blocks, codes, block, 0, 32, 5)
        unpack_run(blocks, codes, block, 32, 16, 5)
        unpack_run(blocks, codes, block, 48, 4, 4)
