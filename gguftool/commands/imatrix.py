from typing import Annotated

import typer

import gguftool
from gguftool.commands.options import Force, Input, Json, Output, Quiet, Threads
from gguftool.commands.terminal import progress_bar, show, show_json
from gguftool.commands.text_options import Chunks, Context, Text, TorchDevice
from gguftool.phrases import count_of

ProcessOutput = Annotated[
    bool, typer.Option("--process-output", help="Add an entry for the output layer, or a tied embedding.")
]


def imatrix(
    source: Input,
    text: Text,
    output: Output = None,
    context: Context = None,
    chunks: Chunks = None,
    process_output: ProcessOutput = False,
    device: TorchDevice = None,
    force: Force = False,
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Make an importance matrix, for --imatrix or for llama-quantize.

    The output is INPUT-imatrix.gguf. This needs the extra gguftool[calibrate].

    \b
    Example:
      gguftool imatrix model.gguf --text calibration.txt --chunks 64
    """
    with progress_bar("imatrix", quiet) as progress:
        report = gguftool.imatrix(
            source,
            text,
            output,
            context=context,
            chunks=chunks,
            process_output=process_output,
            device=device,
            force=force,
            threads=threads,
            progress=progress,
        )
    if as_json:
        show_json(report)
    elif not quiet:
        for note in report.notes:
            show(note, style="yellow")
        measured = f"{count_of(report.entries, 'tensor')}, from {count_of(report.chunks, 'chunk')} of {report.context}"
        show(f"Wrote {report.file} ({measured} tokens)", style="bold")
