import gguftool
from gguftool.commands.options import Json
from gguftool.commands.terminal import show_json, show_table


def types(json: Json = False) -> None:
    """List the number formats, with their traits.

    Bits are per weight once packed, for rows of 4096. "Activations" is the type that ggml multiplies it with.

    Example: gguftool types
    """
    listed = gguftool.list_types()
    if json:
        show_json(listed)
        return
    headings = ["type", ">id", "stored as", ">block", ">bytes", ">bits", "decode", "encode", "activations"]
    rows = [
        (
            t.name,
            t.ggml_id,
            t.stored_as,
            t.block,
            t.block_bytes,
            f"{t.bits_per_weight:.3f}",
            t.decode,
            t.encode,
            t.activation,
        )
        for t in listed
    ]
    show_table(headings, ([_cell(value) for value in row] for row in rows))


def _cell(value: object) -> object:
    return "-" if value is None else ("yes" if value else "no") if isinstance(value, bool) else value
