"""From a file of text, or of JSON Lines, to chunks of tokens, cut as llama.cpp's tools cut them."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from gguftool.calibrate.network import Network
from gguftool.errors import GGUFToolError, about
from gguftool.policies.rules import read_text

_CHUNK_TOKENS = 512
# Tokenizing takes a hundred times a text's size in memory, so no more is read than could be needed.
_MOST_CHARACTERS_PER_TOKEN = 32
_ROLES = {"human": "user", "gpt": "assistant"}


def read_chunks(path: Path, network: Network, length: int | None = None, most: int | None = None) -> torch.Tensor:
    """The first `most` whole chunks, (chunks, length). A text too short for one gives a shorter one."""
    if length is not None and not 4 <= length <= network.context:
        raise GGUFToolError(f"--context must be from 4 to the model's {network.context:,} tokens, not {length:,}")
    if most is not None and most < 1:
        raise GGUFToolError(f"the number of chunks must be at least 1, not {most}")
    length = length or min(_CHUNK_TOKENS, network.context)
    tokenizer = _tokenizer(network)
    opening = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    tokens: list[int] = []
    with about(path):
        for text, is_chat in _documents(path, tokenizer):
            text = text[: most * length * _MOST_CHARACTERS_PER_TOKEN] if most else text
            # A chat template spells out its own special tokens. In other text, what looks like one is just text.
            found = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not is_chat, verbose=False)
            tokens += found if is_chat else opening + found
            if most and len(tokens) >= most * length:
                break
        if len(tokens) < 4:
            raise GGUFToolError("it holds no text to speak of")
    length = min(length, len(tokens))
    chunks = torch.tensor(tokens[: len(tokens) // length * length]).reshape(-1, length)[:most]
    if opening:
        chunks[:, 0] = opening[0]
    return chunks


def _tokenizer(network: Network) -> Any:
    if "tokenizer.json" not in network.files:
        raise GGUFToolError("the model has no tokenizer, so it cannot be run on text")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            Path(folder, name).write_bytes(bytes(network.files[name]))
        return PreTrainedTokenizerFast.from_pretrained(folder)


def _documents(path: Path, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """Each text, and whether it is a rendered chat. JSON Lines are known by the name, or the first line."""
    text = read_text(path)
    if "\0" in text:
        raise GGUFToolError("not UTF-8 text. Save it as UTF-8")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not _is_record(text.lstrip().partition("\n")[0]):
        yield text.removesuffix("\n"), False
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with about(f"line {number}"):
                yield _document(line, tokenizer)


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _document(line: str, tokenizer: Any) -> tuple[str, bool]:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise GGUFToolError("it holds half of a surrogate pair, which is not text") from None
    except json.JSONDecodeError as error:
        raise GGUFToolError(f"not JSON Lines, which has one whole record on each line: {error.msg}") from None
    if isinstance(record, dict):
        record = next(
            (record[key] for key in ("messages", "conversations", "text") if record.get(key)), record.get("text")
        )
    if isinstance(record, str):
        return f"{record}\n\n" if record else "", False
    if not (isinstance(record, list) and record and all(isinstance(message, dict) for message in record)):
        raise GGUFToolError('give each record a "text", or "messages" with a "role" and a "content" each')
    messages = [_message(message) for message in record]
    if not tokenizer.chat_template:
        return "".join(f"{message['content']}\n\n" for message in messages), False
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False), True
    except (TemplateError, TypeError, ValueError) as error:
        raise GGUFToolError(f"the model's chat template refuses these messages: {error}") from None


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form of a message, from that or ShareGPT's."""
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value")) or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    if not isinstance(role, str) or not isinstance(content, str):
        raise GGUFToolError('each message needs a "role", and text as its "content"')
    return {**message, "role": _ROLES.get(role, role), "content": content}
