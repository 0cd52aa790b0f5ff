"""The options that adjust a policy, declared once for every command that takes --policy."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from gguftool.commands.text_options import DEVICE_HELP
from gguftool.core import Effort

Command = TypeVar("Command", bound=Callable[..., None])

EffortOption = Annotated[
    Effort, typer.Option(case_sensitive=False, help="How hard the encoders search. fast is plain rounding, or nearly.")
]


def _layer_numbers(texts: list[str] | None) -> list[int]:
    try:
        return [int(number) for text in texts or () for number in text.replace(",", " ").split()]
    except ValueError:
        raise typer.BadParameter("give layer numbers with commas between them, such as 20,21,22") from None


def _option(kind: Any, metavar: str | None, text: str, *flags: str, **settings: Any) -> Any:
    return Annotated[kind, typer.Option(*flags, metavar=metavar, help=text, **settings)]


_Texts = list[str] | None

# Named as the fields of gguftool.policies.PolicyOptions.
_OPTIONS = {
    "target_size": _option(
        str | None, "SIZE", "In place of a policy: the best mix of types within this size, such as 95MB or 4GiB."
    ),
    "target_bpw": _option(float | None, "BITS", "In place of a policy: the best mix within these bits per weight."),
    "calibrate": _option(
        Path | None, "TEXT", "Fit the weights to this text, or JSON Lines of texts or chats. Needs gguftool[calibrate]."
    ),
    "calibration_chunks": _option(int | None, "N", "Calibrate on at most N chunks of 512 tokens. Default: 64."),
    "device": _option(str | None, "NAME", DEVICE_HELP),
    "save_policy": _option(Path | None, "FILE.toml", "Save the chosen types as a policy file, in a dry run too."),
    "target_device": _option(str | None, "cpu|gpu|npu", "The device that an OpenVINO policy plans for. Default: cpu."),
    "imatrix": _option(
        str | None, "FILE", "An importance matrix from `gguftool imatrix` or llama-imatrix, GGUF or .dat."
    ),
    "include_weights": _option(_Texts, "TEXT", "Use the imatrix only for tensors with this in their name. Repeatable."),
    "exclude_weights": _option(_Texts, "TEXT", "Use no imatrix for tensors with this in their name. Repeatable."),
    "pure": _option(bool, None, "Give every matrix the preset's base type.", "--pure"),
    "tensor_type": _option(
        _Texts, "REGEX=TYPE", "A type, or keep, for the tensors whose name matches. Repeatable; the first match wins."
    ),
    "tensor_type_file": _option(Path | None, "FILE", "A file of REGEX=TYPE rules, separated by spaces or lines."),
    "output_tensor_type": _option(str | None, "TYPE", "The type of output.weight, or of a tied embedding."),
    "token_embedding_type": _option(str | None, "TYPE", "The type of the token embedding."),
    "leave_output_tensor": _option(bool, None, "Keep output.weight as it is.", "--leave-output-tensor"),
    "like": _option(str | None, "GGUF", "Give each tensor the type that it has in this file, which may be on hf://."),
    "prune_layers": _option(_Texts, "N,N,...", "Remove these layers and renumber the rest.", callback=_layer_numbers),
    "override_kv": _option(_Texts, "KEY=TYPE:VALUE", "Set a metadata key to an int, float, bool or str. Repeatable."),
}


def with_policy_options(command: Command) -> Command:
    """Add the options to a command that ends in `**options`, which it passes on as `PolicyOptions(**options)`."""
    signature = inspect.signature(command, eval_str=True)
    *own, _ = signature.parameters.values()
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=False if kind.__origin__ is bool else None, annotation=kind
        )
        for name, kind in _OPTIONS.items()
    ]
    command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    return command
