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
Layout = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Keep weights packed in safetensors: compressed-tensors, modelopt or openvino."),
]
Lossless = Annotated[bool, typer.Option("--lossless", help="Fail rather than round any value.")]
Verify = Annotated[
    bool, typer.Option("--verify", help="Read the output back, decode both sides, and exit with 1 if they differ.")
]
