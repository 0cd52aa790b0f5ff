"""The options of every command that can cross between a checkpoint and GGUF."""

from typing import Annotated

import typer

Raw = Annotated[bool, typer.Option("--raw", help="Carry tensors across under their own names, for any model at all.")]
PreTokenizer = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="llama.cpp's name for the rule that splits text, where it is not recognized."),
]
ShardSize = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Write shards of at most this size, such as 500M. A folder's default is 5G."),
]
