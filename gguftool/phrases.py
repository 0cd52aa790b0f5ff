"""Counts, lists and hints, as messages word them."""

from collections.abc import Collection, Sequence


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def suggestion(name: str, names: Collection[str]) -> str:
    """The end of a message about a name that is not among them."""
    from difflib import get_close_matches

    return "".join(f". Did you mean {nearest}?" for nearest in get_close_matches(name, list(names), n=1))
