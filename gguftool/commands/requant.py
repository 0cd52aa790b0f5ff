from typing import Annotated, Any

import typer

import gguftool
from gguftool.commands.conversion_options import Layout, Lossless, PreTokenizer, Raw, Verify
from gguftool.commands.options import DryRun, Force, Input, Json, Output, Quiet, Scheduler, SplitMaxSize, Threads
from gguftool.commands.policy_options import EffortOption, with_policy_options
from gguftool.commands.report import show_reports
from gguftool.commands.terminal import progress_bar
from gguftool.core import Effort
from gguftool.errors import GGUFToolError


@with_policy_options
def requant(
    source: Input,
    stray: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            "--policy", "-p", metavar="NAME", help="A name from `gguftool policies`, or a .toml file. Repeatable."
        ),
    ] = None,
    output: Output = None,
    layout: Layout = None,
    raw: Raw = False,
    pre_tokenizer: PreTokenizer = None,
    effort: EffortOption = Effort.NORMAL,
    split_max_size: SplitMaxSize = None,
    keep_split: Annotated[bool, typer.Option("--keep-split", help="Write the same shards as the input has.")] = False,
    lossless: Lossless = False,
    verify: Verify = False,
    dry_run: DryRun = False,
    force: Force = False,
    threads: Threads = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Quantize a model, or change how it is quantized.

    The output is INPUT-POLICY.gguf. With several policies the input is read once, and each policy's name is added to
    the name given with -o.

    \b
    Examples:
      gguftool requant model.gguf --policy q4_asym64
      gguftool requant model.gguf --policy q4_k_m --policy q8_0 --imatrix imatrix.gguf
      gguftool requant model.gguf --policy q4_sym128 --layout compressed-tensors -o folder/
      gguftool requant model.gguf --policy q4_k_m --tensor-type attn_v=q8_0 --dry-run
    """
    if stray:  # llama-quantize's order of arguments
        raise GGUFToolError(f"unexpected {stray[-1]}. Write it as: gguftool requant INPUT --policy NAME -o OUTPUT")
    with progress_bar("requant", quiet) as progress:
        reports = gguftool.requant(
            source,
            policy,
            output,
            layout=layout,
            raw=raw,
            pre_tokenizer=pre_tokenizer,
            effort=effort,
            split_max_size=split_max_size,
            keep_split=keep_split,
            lossless=lossless,
            verify=verify,
            dry_run=dry_run,
            force=force,
            threads=threads,
            scheduler=scheduler,
            progress=progress,
            **options,
        )
    show_reports(reports, as_json=as_json, quiet=quiet)
