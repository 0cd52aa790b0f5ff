"""The types for models trained to one or two bits: x = d · level."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gguftool.core import Bytes
from gguftool.formats import kernels
from gguftool.formats.blocks import Layout
from gguftool.formats.quantizer import Quantizer, Search
from gguftool.formats.scalar import ScalarBlocks

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Base3(ScalarBlocks):
    """Five codes to a byte, in base 3."""

    def write_codes(self, records: NDArray[Any], codes: Bytes) -> None:
        kernels.trits.pack(codes.reshape(len(records), -1), records.view("u1").reshape(len(records), -1))

    def read_codes(self, records: NDArray[Any]) -> Bytes:
        import numpy as np

        codes = np.empty((len(records), self.block), np.uint8)
        kernels.trits.unpack(records.view("u1").reshape(len(records), -1), codes)
        return codes


# The plain candidate is exact on ternary weights; the others clip, which ordinary weights need.
_TERNARY = Quantizer(256, range(-1, 2), Search(4, 0.0, 5.0), signed=False)

TQ1_0 = Base3("tq1_0", 34, 256, Layout(qs="48u1", qh="4u1", d="f2"), [], _TERNARY, "q8_k")
TQ2_0 = ScalarBlocks("tq2_0", 35, 256, Layout(qs="64u1", d="f2"), [("qs", 2, 32)], _TERNARY, "q8_k")
Q1_0 = ScalarBlocks(
    "q1_0", 41, 128, Layout(d="f2", qs="16u1"), [("qs", 1, 1)],
    Quantizer(128, (-1, 1), Search(0, 0.0, 0.0), signed=False), "q8_0",
)  # fmt: skip
Q2_0 = ScalarBlocks(
    "q2_0", 42, 64, Layout(d="f2", qs="16u1"), [("qs", 2, 1)],
    Quantizer(64, range(-1, 3), Search(3, 0.0, 3.5, both_ends=True)), "q8_0",
)  # fmt: skip

CODECS = (TQ1_0, TQ2_0, Q1_0, Q2_0)
