"""Normalises labels, group names and column names across spellings and Unicode forms."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

# Soft hyphens, zero-width spaces and directional marks, which are common in pasted text.
_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
_INTEGER_WITH_DECIMALS = re.compile(r"^(\d+)[.,]0+$")


def normalise_text(text: str) -> str:
    """Applies NFC, collapses whitespace and removes invisible characters."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", text)).split())


def normalise_number(text: str) -> str:
    """Removes the `.0` that spreadsheets and pandas write after an integer."""
    return _INTEGER_WITH_DECIMALS.sub(r"\1", text)


def get_label_key(text: str) -> str:
    """Returns a key that ignores Unicode form and spaces, except between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", normalise_text(unicodedata.normalize("NFKC", text)))


def get_group_key(text: str) -> str:
    """Like `get_label_key`, but also ignores case, a final period and `.0` after an integer."""
    text = normalise_number(get_label_key(text).casefold())
    return text.rstrip(".") or text


def canonicalise_labels(names: Sequence[str]) -> list[str]:
    return _unify_spellings(names, get_label_key, normalise_text)


def canonicalise_groups(names: Sequence[str]) -> list[str]:
    return _unify_spellings(
        names, get_group_key, lambda name: normalise_number(normalise_text(name))
    )


def get_column_key(name: str) -> str:
    """Returns a key that ignores case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def _unify_spellings(
    names: Sequence[str], get_key: Callable[[str], str], normalise: Callable[[str], str]
) -> list[str]:
    """Maps each name to its most frequent spelling. Ties prefer NFKC form, then the first."""
    counts = Counter(names)
    ranks = {name: (-counts[name], not unicodedata.is_normalized("NFKC", name)) for name in counts}
    spelling_by_key: dict[str, str] = {}
    spellings = {
        name: spelling_by_key.setdefault(get_key(name), normalise(name))
        for name in sorted(counts, key=ranks.__getitem__)
    }
    return [spellings[name] for name in names]
