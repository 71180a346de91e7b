"""Marks the parts of a word that only running the script would give, such as `$(hostname)` or a variable of the caller.

The mark is a private character, so such a word passes through quoting, splitting and YAML like any other.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

_EDGE = "\ue000"
_MARKED = re.compile(f"{_EDGE}([^{_EDGE}]*){_EDGE}")
_MAX_SOURCE_CHARS = 60


class UnknownValue(NamedTuple):
    source: str
    """The text that stands for it in the file."""
    candidates: tuple[str, ...] = ()
    """If a condition decides it, the words that it may hold."""


def mark_unknown(source: str, candidates: Iterable[str] = ()) -> str:
    """Returns a word that stands for an unknown value. It has no spaces, and no character that YAML would read."""
    words = dict.fromkeys(word for each in candidates for word in _MARKED.sub(_candidate_words, each).split())
    return (
        _EDGE + "\0".join([" ".join(source.split())[:_MAX_SOURCE_CHARS], *words]).encode(errors="replace").hex() + _EDGE
    )


def find_unknown(value: object) -> UnknownValue | None:
    """Returns the first unknown part of a word, or of the words in a list or a table."""
    if isinstance(value, dict | list):
        return next(filter(None, map(find_unknown, value.values() if isinstance(value, dict) else value)), None)
    match = _MARKED.search(value) if isinstance(value, str) else None
    return _decode(match) if match else None


def show_unknown(word: str) -> str:
    """Returns the word with each unknown part as the file has it."""
    return _MARKED.sub(lambda match: _decode(match).source, word)


def remove_marks(text: str) -> str:
    """Removes the private character from a user's text, where it could pass for a mark."""
    return text.replace(_EDGE, "")


def _decode(match: re.Match[str]) -> UnknownValue:
    try:
        source, *candidates = bytes.fromhex(match[1]).decode().split("\0")
    except ValueError:
        return UnknownValue("?")  # An escape sequence in YAML or JSON can spell the private character.
    return UnknownValue(source, tuple(candidates))


def _candidate_words(match: re.Match[str]) -> str:
    return " ".join(_decode(match).candidates) or "?"
