"""The two exceptions that epsim raises. A scenario that aborts or hangs gives a result, and not an exception."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's input is wrong. The message names the setting, its value and the fix."""


class UnavailableError(RuntimeError):
    """This machine lacks something that the request needs, such as a GPU. The message says how to get it."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the name in `known` closest to `word`, or lists them all if none is close."""
    names = sorted(known)
    # Swapped letters are a common typo, and difflib scores them poorly.
    anagrams = [name for name in names if sorted(name) == sorted(word)]
    if close := get_close_matches(word, anagrams, n=1) or get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
