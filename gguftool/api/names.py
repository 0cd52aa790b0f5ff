"""Find the tensors and keys that a user names."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from gguftool.errors import GGUFToolError


def matching_tensors(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """The names, in their own order, that the patterns give exactly or with wildcards; all if there are no patterns."""
    wanted: set[str] = set()
    for pattern in patterns:
        matched = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matched:
            raise GGUFToolError(f"no tensor is named {pattern}{suggestion(pattern, names)}")
        wanted.update(matched)
    return [name for name in names if name in wanted or not patterns]


def suggestion(name: str, names: Collection[str]) -> str:
    """The end of a message about a name that is not among them."""
    from difflib import get_close_matches

    return "".join(f". Did you mean {nearest}?" for nearest in get_close_matches(name, list(names), n=1))
