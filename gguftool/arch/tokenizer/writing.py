"""A Vocabulary as the files that transformers' AutoTokenizer loads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from gguftool.arch.tokenizer import splitting
from gguftool.arch.tokenizer.vocabulary import BYTE_PAIR, ROLES, SENTENCEPIECE, SPACE, WORDPIECE, TokenType, Vocabulary
from gguftool.containers.json_text import json_bytes

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def special_id_settings(vocabulary: Vocabulary | None) -> dict[str, Any]:
    """For config.json, where a missing id would become that of the architecture's first model."""
    ids = vocabulary.special_ids if vocabulary else {}
    listed = [
        *(vocabulary.stop_ids if vocabulary else []),
        *(ids[role] for role in ("eos", "eot", "eom") if role in ids),
    ]
    stops = list(dict.fromkeys(listed))
    eos = stops if len(stops) > 1 else next(iter(stops), None)
    return {"bos_token_id": ids.get("bos"), "eos_token_id": eos, "pad_token_id": ids.get("pad")}


def tokenizer_files(vocabulary: Vocabulary, pre_tokenizer: str | None, generates: bool) -> dict[str, bytes]:
    tokens = _spelled(vocabulary)
    # The first of two equal tokens keeps the name; the order stays that of the ids.
    ids = dict(reversed({tokens[id_]: id_ for id_ in reversed(range(len(tokens)))}.items()))
    special = {role: tokens[id_] for role, id_ in vocabulary.special_ids.items() if role in ROLES}
    if vocabulary.kind == BYTE_PAIR:
        name = splitting.known_name(pre_tokenizer) if pre_tokenizer else vocabulary.pre_tokenizer
        parts = _byte_pair(vocabulary, ids, name)
    elif vocabulary.kind == SENTENCEPIECE:
        parts = _sentencepiece(vocabulary, ids, special.get("unk"))
    else:
        parts = _wordpiece(vocabulary, ids, special.get("unk"))
    tokenizer = {"version": "1.0", "added_tokens": _added_tokens(vocabulary, tokens), **parts}
    tokenizer["post_processor"] = _framing(vocabulary, special, ids)
    files = {
        "tokenizer.json": json_bytes(tokenizer, indent=None),
        "tokenizer_config.json": json_bytes(_settings(vocabulary, special)),
    }
    if generates:
        given = {key: id_ for key, id_ in special_id_settings(vocabulary).items() if id_ is not None}
        files["generation_config.json"] = json_bytes(given)
    return files


def _spelled(vocabulary: Vocabulary) -> list[str]:
    """The tokens as tokenizer.json spells them, without those that only pad the list to the embedding's height."""
    end = len(vocabulary.tokens)
    while end - 1 not in vocabulary.special_ids.values() and end and vocabulary.tokens[end - 1] == f"[PAD{end - 1}]":
        end -= 1
    tokens = vocabulary.tokens[:end]
    if vocabulary.kind != WORDPIECE:
        return tokens
    pieces = zip(tokens, vocabulary.types, strict=False)
    return [_unmarked(token) if kind == TokenType.NORMAL else token for token, kind in pieces]


def _unmarked(piece: str) -> str:
    # Older converters left names such as [unused0] without a mark.
    return piece.removeprefix(SPACE) if piece.startswith(SPACE) or piece[:1] + piece[-1:] == "[]" else f"##{piece}"


def _added_tokens(vocabulary: Vocabulary, tokens: list[str]) -> list[dict[str, Any]]:
    left, right = set(vocabulary.lstrip_ids), set(vocabulary.rstrip_ids)
    flags = {"single_word": False, "normalized": False}
    return [
        {"id": id_, "content": token, "lstrip": id_ in left, "rstrip": id_ in right, **flags}
        | {"special": kind != TokenType.USER_DEFINED}
        for id_, (token, kind) in enumerate(zip(tokens, vocabulary.types, strict=False))
        if kind in _ADDED
    ]


def _byte_pair(vocabulary: Vocabulary, ids: Mapping[str, int], pre_tokenizer: str) -> dict[str, Any]:
    parts, whole_words = splitting.components(pre_tokenizer)
    return parts | {"model": {"type": "BPE", "ignore_merges": whole_words, "vocab": ids, "merges": vocabulary.merges}}


def _sentencepiece(vocabulary: Vocabulary, ids: Mapping[str, int], unknown: str | None) -> dict[str, Any]:
    def replacing(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers, pre_tokenizer = [replacing(" ", SPACE)], None
    decoders = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if vocabulary.adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if scheme := vocabulary.prepend_scheme:
            normalizers = []
            pre_tokenizer = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    model = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {**model, "vocab": ids, "merges": list(_merges_by_score(vocabulary, ids))},
    }


def _merges_by_score(vocabulary: Vocabulary, ids: Mapping[str, int]) -> Iterator[str]:
    """SentencePiece joins any two neighbours that make a token, the best-scoring token first."""
    for token in sorted(ids, key=lambda token: -vocabulary.scores[ids[token]]):
        if vocabulary.types[ids[token]] == TokenType.NORMAL and " " not in token:
            halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
            found = sorted((ids[left], left, right) for left, right in halves if left in ids and right in ids)
            yield from (f"{left} {right}" for _, left, right in found)


def _wordpiece(vocabulary: Vocabulary, ids: Mapping[str, int], unknown: str | None) -> dict[str, Any]:
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    model = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "lowercase": vocabulary.lowercases, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {**model, "unk_token": unknown or "[UNK]", "vocab": ids},
    }


def _framing(vocabulary: Vocabulary, special: Mapping[str, str], ids: Mapping[str, int]) -> dict[str, Any]:
    is_bert = vocabulary.kind == WORDPIECE
    before = special.get("bos") if is_bert or vocabulary.adds_bos else None
    after = special.get("sep") if is_bert else special.get("eos") if vocabulary.adds_eos else None

    def framed(text: str, type_id: int, first: str | None) -> list[dict[str, Any]]:
        pieces = (("SpecialToken", first), ("Sequence", text), ("SpecialToken", after))
        return [{kind: {"id": name, "type_id": type_id}} for kind, name in pieces if name]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0, before),
        "pair": framed("A", 0, before) + framed("B", 1, None if is_bert else before),
        "special_tokens": {
            name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in (before, after) if name
        },
    }


def _settings(vocabulary: Vocabulary, special: Mapping[str, str]) -> dict[str, Any]:
    """The generic class takes tokenizer.json as it is; the classes of particular models rebuild parts of it."""
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    is_bert = vocabulary.kind == WORDPIECE
    for role, token in special.items():
        # Naming an ordinary token here would make transformers cut it out of every word.
        if vocabulary.types[vocabulary.special_ids[role]] != TokenType.NORMAL:
            settings[f"{'cls' if is_bert and role == 'bos' else role}_token"] = token
    settings["model_input_names"] = ["input_ids", *["token_type_ids"] * is_bert, "attention_mask"]
    templates = vocabulary.chat_templates
    if templates:
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        settings["chat_template"] = templates["default"] if templates.keys() == {"default"} else listed
    return settings
