"""Decides whether the lines that a library really printed show a predicted finding's signature."""

import re
from collections.abc import Sequence

_LABEL = r"(?i:\b\w*(?:rank|channel|expert|thread|gpu|node|peer|qp|rdma|nvl|lane|src|dst)(?:_idx)?)(?::| =)? "
_VARYING = re.compile(
    rf"(?P<anything>\.\.\.)|(?P<file><file>)|(?P<line><line>)|(?P<label>{_LABEL})\d+\b|(?P<macro>\b[A-Z]+(?:_[A-Z]+)+\b)"
)
"""The parts of a signature that may differ in the printed line."""
_PLACEHOLDERS = {"anything": ".*", "file": ".+", "line": r"\d+"}


def prints_signature(signature: str, lines: Sequence[str]) -> bool:
    """Returns whether `lines` show `signature`. No lines show an empty signature.

    A printed line may have a prefix, such as a launcher's label of the rank. It must end where the signature does, or
    go on with a new sentence, so that a failed condition never matches a longer one. These may differ: `<file>`,
    `<line>`, the number after a word such as "rank" or "channel", a macro's prefix, and anything in place of "...".
    If the signature has several lines, they must be printed in that order.
    """
    patterns = [_line_pattern(line) for line in _tidy_lines([signature])]
    remaining = iter(_tidy_lines(lines))
    return bool(patterns) and all(any(map(pattern.search, remaining)) for pattern in patterns)


def _tidy_lines(texts: Sequence[str]) -> list[str]:
    """Returns the lines that are not blank, with single spaces between their words."""
    return [" ".join(words) for text in texts for line in text.splitlines() if (words := line.split())]


def _line_pattern(signature: str) -> re.Pattern[str]:
    pattern, position = r"(?<!\w)", 0
    for part in _VARYING.finditer(signature):
        pattern += re.escape(signature[position : part.start()]) + _varying_pattern(part)
        position = part.end()
    return re.compile(pattern + re.escape(signature[position:]) + r"(?:\.?$|\. )")


def _varying_pattern(part: re.Match[str]) -> str:
    if part["label"]:
        return re.escape(part["label"]) + r"\d+"
    if part["macro"]:
        return f"(?:[A-Z]+_)?{part['macro']}"
    return _PLACEHOLDERS[part.lastgroup or ""]
