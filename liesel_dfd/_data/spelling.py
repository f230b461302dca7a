"""Which spellings of a cell are one value, and which only look alike."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

type Key = float | str
"""A cell without its spelling: a number, or text in lower case without surrounding spaces."""

_OPPOSITES = (
    ("no", "yes"),
    ("n", "y"),
    ("f", "t"),
    ("off", "on"),
    ("absent", "present"),
    ("negative", "positive"),
    ("low", "high"),
    ("-", "+"),
)
_LOGICAL = {"false": 0, "true": 1}
_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "missing", "?", "."}
# Beside numbers or yes/no these mark a gap; beside other words they are labels.
_MISSING_OR_LABEL = {"None", "-", "–", "—"}
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_PLAIN_WHOLE_NUMBER = re.compile(r"[+−-]?(0|[1-9]\d{0,14})([.,]0*)?")
# Case carries meaning in symbols, and in genotypes such as Rr and AABB.
_SYMBOL = re.compile(r".{1,2}|((.)\2)+")


def text_of(value: Any) -> str:
    """The text of a cell, with single spaces and composed accents."""
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def key_of(value: Any, name: str) -> Key:
    if isinstance(value, Real | Decimal | np.bool_):
        return float(value)
    if not isinstance(value, str):
        raise ValueError(
            f"Column {name!r} holds {value!r}, which is neither a number nor text. "
            "Convert or drop the column."
        )
    text = text_of(value).casefold()
    number = text.replace("−", "-")
    if _THOUSANDS_OR_DECIMAL.fullmatch(number):
        raise ValueError(
            f"Column {name!r} holds {value!r}, whose comma may mark decimals or thousands. "
            "Read the file with decimal=',' or thousands=','."
        )
    if _NUMBER.fullmatch(number):
        return float(number.replace(",", "."))
    return _LOGICAL.get(text, text)


def spelling_of(value: Any, key: Key) -> Any:
    """How a value is shown."""
    if isinstance(key, str):
        return text_of(value)
    if text_of(value).casefold() in _LOGICAL:
        return bool(key)
    return int(key) if key.is_integer() else key


def opposites(keys: Iterable[Key]) -> tuple[str, str] | None:
    """The pair of words, such as no and yes, that all these values belong to."""
    present = set(keys)
    return next((pair for pair in _OPPOSITES if present <= set(pair)), None)


def gaps_among(values: Iterable[Any]) -> set[str]:
    """The texts, of those in a column, that stand for a missing cell."""
    texts = {text_of(value) for value in values}
    gaps = {text for text in texts if text.casefold() in _MISSING}
    others = {text.casefold() for text in texts - gaps - _MISSING_OR_LABEL}
    words = {text for text in others if not _NUMBER.fullmatch(text.replace("−", "-"))}
    plain = others and words <= {"no", "yes", "n", "y", *_LOGICAL}
    return gaps | _MISSING_OR_LABEL if plain else gaps


def variants(values: Iterable[Any], name: str) -> list[list[str]]:
    """The groups of texts that share a key, other than evident ones such as yes/YES or 1/1.0."""
    groups: dict[Key, dict[str, None]] = {}
    for value in values:
        groups.setdefault(key_of(value, name), {})[text_of(value)] = None
    if len(groups) == 2 and opposites(groups):
        return []

    def evident(key: Key, texts: Iterable[str]) -> bool:
        if isinstance(key, str):
            return key in _MISSING or key in ("no", "yes")
        numbers = [text for text in texts if text.casefold() not in _LOGICAL]
        same = len({text.replace(",", ".").replace("−", "-") for text in numbers}) == 1
        return same or all(map(_PLAIN_WHOLE_NUMBER.fullmatch, numbers))

    return [[*texts] for key, texts in groups.items() if len(texts) > 1 and not evident(key, texts)]


def is_one_word(texts: list[str]) -> bool:
    """Whether these are an ordinary word, typed in lower case, in capitals or capitalised."""
    word = texts[0].lower()
    usual = {word, word.upper(), word.capitalize(), word.title()}
    return set(texts) <= usual and not _SYMBOL.fullmatch(word) and not re.search(r"\d", word)


def in_evident_order(levels: Iterable[Any]) -> bool:
    """Whether a reader knows, without being told, that the second of two levels is coded 1."""
    low, high = (level.casefold() if isinstance(level, str) else level for level in levels)
    if isinstance(low, str) or isinstance(high, str):
        return (low, high) in _OPPOSITES
    return bool(low < high)
