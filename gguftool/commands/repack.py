from typing import Annotated, Any

import typer

import gguftool
from gguftool.commands.conversion_options import Lossless, PreTokenizer, Raw, ShardSize, Verify
from gguftool.commands.options import DryRun, Force, Input, Json, Output, Quiet, Threads
from gguftool.commands.report import show_reports
from gguftool.commands.terminal import progress_bar

Layout = Annotated[
    str | None,
    typer.Option(metavar="compressed-tensors|modelopt", help="How safetensors hold it. Default: compressed-tensors."),
]
KeepCodes = Annotated[
    bool,
    typer.Option("--keep-codes", help="Keep NVFP4 as it is, even where a runtime would misread its global scales."),
]


def repack_nvfp4(
    source: Input,
    output: Output = None,
    layout: Layout = None,
    keep_codes: KeepCodes = False,
    raw: Raw = False,
    pre_tokenizer: PreTokenizer = None,
    split_max_size: ShardSize = None,
    lossless: Lossless = False,
    verify: Verify = False,
    dry_run: DryRun = False,
    force: Force = False,
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Move NVFP4 weights between GGUF and vLLM's formats.

    They move bit for bit. The output is NAME.gguf; a folder, which loads as it is; or NAME.safetensors, which
    keeps the input's tensor names and row order, and so works for any GGUF.

    \b
    Examples:
      gguftool repack-nvfp4 model-nvfp4.gguf -o folder/ --verify
      gguftool repack-nvfp4 folder/ -o modelopt/ --layout modelopt
      gguftool repack-nvfp4 modelopt/ -o model.gguf
    """
    options: dict[str, Any] = {"layout": layout, "keep_codes": keep_codes, "raw": raw, "pre_tokenizer": pre_tokenizer}
    options |= {"split_max_size": split_max_size, "lossless": lossless, "verify": verify, "dry_run": dry_run}
    with progress_bar("repack-nvfp4", quiet) as progress:
        report = gguftool.repack_nvfp4(source, output, **options, force=force, threads=threads, progress=progress)
    show_reports([report], as_json=as_json, quiet=quiet, per_tensor=dry_run)
