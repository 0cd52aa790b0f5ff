"""ggml's codebook types: each run of 4 or 8 weights is a point of a fixed grid, times its group's scale."""

from gguftool.formats.blocks import BlockCodec, Layout

CODECS = (
    BlockCodec("IQ2_XXS", 16, 256, Layout(d="f2", qs="16u4"), "Q8_K"),
    BlockCodec("IQ2_XS", 17, 256, Layout(d="f2", qs="32u2", scales="8u1"), "Q8_K"),
    BlockCodec("IQ3_XXS", 18, 256, Layout(d="f2", qs="64u1", signs_and_scales="8u4"), "Q8_K"),
    BlockCodec("IQ1_S", 19, 256, Layout(d="f2", qs="32u1", qh="8u2"), "Q8_K"),
    BlockCodec("IQ3_S", 21, 256, Layout(d="f2", qs="64u1", qh="8u1", signs="32u1", scales="4u1"), "Q8_K"),
    BlockCodec("IQ2_S", 22, 256, Layout(d="f2", qs="32u1", signs="32u1", qh="8u1", scales="8u1"), "Q8_K"),
    BlockCodec("IQ1_M", 29, 256, Layout(qs="32u1", qh="16u1", scales="4u2"), "Q8_K"),
)
