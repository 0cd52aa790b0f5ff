from typing import Annotated

import typer

import gguftool
from gguftool.commands.hints import with_hints
from gguftool.commands.options import Force, Input, Json, Output, Quiet, Threads
from gguftool.commands.terminal import progress_bar, show, show_json, show_notes
from gguftool.commands.text_options import Chunks, Context, Text, TorchDevice
from gguftool.core.messages import count_of

ProcessOutput = Annotated[
    bool, typer.Option("--process-output", help="Add an entry for the output layer, or a tied embedding.")
]
NoFisher = Annotated[
    bool, typer.Option("--no-fisher", help="Skip the backward pass, whose results only gguftool uses.")
]


@with_hints(
    "There is one INPUT. Name the text with --text, and the output with -o",
    {"-m --model VALUE": "Write it as: gguftool imatrix MODEL --text FILE", "--file VALUE": "Write --text FILE"},
)
def imatrix(
    source: Input,
    text: Text,
    output: Output = None,
    context: Context = None,
    chunks: Chunks = None,
    process_output: ProcessOutput = False,
    no_fisher: NoFisher = False,
    device: TorchDevice = None,
    force: Force = False,
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Make an importance matrix from sample text.

    The output is INPUT-imatrix.gguf, for --imatrix or for llama-quantize. This needs the extra gguftool[calibrate].

    \b
    Examples:
      gguftool imatrix model.gguf --text calibration.txt --chunks 64
      gguftool imatrix model.gguf --text auto
    """
    with progress_bar("imatrix", quiet) as progress:
        report = gguftool.imatrix(
            source,
            text,
            output,
            context=context,
            chunks=chunks,
            process_output=process_output,
            no_fisher=no_fisher,
            device=device,
            force=force,
            threads=threads,
            progress=progress,
        )
    show_notes(report.notes, quiet=quiet, as_json=as_json)
    if as_json:
        show_json(report)
    elif not quiet:
        measured = f"{count_of(report.entries, 'tensor')}, from {count_of(report.chunks, 'chunk')} of {report.context}"
        show(f"Wrote {report.file} ({measured} tokens)", style="bold")
