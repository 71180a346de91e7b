"""The two ways in which epsim refuses to answer. A scenario that fails is a result, not an error."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's input is wrong. The message names the setting, its value and the mend."""


class UnavailableError(RuntimeError):
    """This machine lacks what was asked for. The message says how to get it."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that helps someone who typed `word` and meant one of `known`."""
    names = sorted(known)
    transposed = [name for name in names if sorted(name) == sorted(word)]
    if close := get_close_matches(word, transposed, n=1) or get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
