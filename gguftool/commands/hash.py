from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

import gguftool
from gguftool.commands.options import Input, Json, Quiet, Threads
from gguftool.commands.terminal import progress_bar, say, show, show_json
from gguftool.containers.manifest import label_text, manifest_line

if TYPE_CHECKING:
    from gguftool.api.verify import Verification

# llama-gguf-hash's words, by exit status.
_OUTCOMES = {0: "Success", 1: "Failure", 3: "Manifest Missing Entry"}
_ERRORS = {4: "ERROR manifest does not have any known hash format in", 5: "ERROR cannot open manifest"}


def hash(
    source: Input,
    xxh64: Annotated[bool, typer.Option("--xxh64", help="XXH64: fast, not cryptographic. The default.")] = False,
    sha1: Annotated[bool, typer.Option("--sha1", help="SHA-1.")] = False,
    sha256: Annotated[bool, typer.Option("--sha256", help="SHA-256.")] = False,
    uuid: Annotated[bool, typer.Option("--uuid", help="A UUID (version 5) for the whole model.")] = False,
    every: Annotated[bool, typer.Option("--all", help="XXH64, SHA-1 and SHA-256.")] = False,
    content: Annotated[
        bool, typer.Option("--content", help="One digest of names, types, shapes and data, in any order or sharding.")
    ] = False,
    no_layer: Annotated[bool, typer.Option("--no-layer", help="Leave out each tensor's own lines.")] = False,
    check: Annotated[
        str | None, typer.Option("--check", "-c", metavar="MANIFEST", help="Verify against a saved output.")
    ] = None,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Hash the tensor data, in llama-gguf-hash's format, or verify it against a manifest.

    A split model hashes as its merged self. --check exits with 1 on a mismatch, 3 if part of the model is not
    accounted for, 4 if the manifest holds no known hash, and 5 if it cannot be read.

    Example: gguftool hash model.gguf --sha256 > model.manifest
    """
    flags = {
        "xxh64": xxh64 or every,
        "sha1": sha1 or every,
        "sha256": sha256 or every,
        "uuid": uuid,
        "content": content,
    }
    algorithms = [name for name, wanted in flags.items() if wanted]
    if check is None:
        with progress_bar("hash", quiet) as progress:
            hashes = gguftool.hash(source, algorithms, per_tensor=not no_layer, threads=threads, progress=progress)
        if json:
            show_json(hashes)
        else:
            _write(manifest_line(d.algorithm, d.digest, source, d.tensor) + "\n" for d in hashes.digests)
        return
    with progress_bar("verify", quiet) as progress:
        result = gguftool.verify(source, check, algorithms, per_tensor=not no_layer, threads=threads, progress=progress)
    if not (quiet and result.ok):
        for note in result.notes:
            say(note)
    if json:
        show_json(result)
    elif not quiet:
        _write(_verification_lines(result, label_text(check)))
    raise typer.Exit(int(result.status))


def _verification_lines(result: Verification, manifest: str) -> Iterable[str]:
    if result.status in _ERRORS:
        yield f"{_ERRORS[result.status]} {manifest}"
        return
    yield "  ".join(["manifest", manifest, *result.manifest_algorithms]) + "\n"
    for line in result.lines:
        yield f"{manifest_line(line.algorithm, line.digest, line.file, line.tensor)}  -  {line.result}\n"
    yield "\n"
    yield f"Verification results for {manifest} - {_OUTCOMES[result.status]}\n"


def _write(lines: Iterable[str]) -> None:
    """A file gets names byte for byte, as llama-gguf-hash needs them, even those that are not UTF-8."""
    if sys.stdout.isatty():
        for line in lines:
            show(line.removesuffix("\n"))
    else:
        sys.stdout.buffer.writelines(line.encode("utf-8", "surrogateescape") for line in lines)
