"""Finds the lines that contain given keywords in a log of any length, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from epsim._util.log_files import read_log_blocks

_MAX_LINE_CHARS = 2**14
_OVERLAP_CHARS = 2**10
# Web pages and containers' JSON logs escape the operators in a failed condition.
_ESCAPES = {"&lt;": "<", "&gt;": ">", "&amp;": "&", "\\u003c": "<", "\\u003e": ">", "\\u0026": "&"}


@dataclass(frozen=True, slots=True)
class LogLine:
    """One line of a log, or one piece of a very long line."""

    path: Path
    number: int
    text: str
    keywords: frozenset[str] = frozenset()
    """The keywords that the line may contain, so that a reader can skip the searches that would find nothing."""

    @property
    def where(self) -> str:
        return f"{self.path.name}:{self.number}"


def find_lines(path: Path, keywords: Iterable[str]) -> Iterator[LogLine]:
    """Yields the lines that contain a keyword, ignoring digits, spaces and letter case.

    A very long line is yielded in overlapping pieces. Raises `InputError` if the file cannot be read as text.
    """
    wanted, unfinished_line = {keyword: _normalize(keyword) for keyword in keywords}, ""
    for first_number, new_text in read_log_blocks(path):
        block = _unescape(unfinished_line + new_text)
        unfinished_line = block[-_OVERLAP_CHARS:].rpartition("\n")[2]
        # Normalized lines repeat a lot, so searching each distinct one once is many times faster than searching all.
        normalized_lines = _normalize(block).split(b"\n")
        distinct = set(normalized_lines)
        joined = b"\n".join(distinct)
        if not (in_block := {keyword: part for keyword, part in wanted.items() if part in joined}):
            continue
        in_line = {line: frozenset(keyword for keyword, part in in_block.items() if part in line) for line in distinct}
        for number, (line, text) in enumerate(zip(normalized_lines, block.split("\n"), strict=True), first_number):
            if in_line[line]:
                for start in range(0, max(len(text) - _OVERLAP_CHARS, 1), _MAX_LINE_CHARS):
                    yield LogLine(path, number, text[start : start + _MAX_LINE_CHARS + _OVERLAP_CHARS], in_line[line])


def _normalize(text: str) -> bytes:
    """Removes digits, spaces and letter case, so that one message is the same from any rank and at any time."""
    return text.encode(errors="replace").translate(None, b"0123456789 \t").lower()


def _unescape(text: str) -> str:
    for escape, character in _ESCAPES.items():
        text = text.replace(escape, character)
    return text
