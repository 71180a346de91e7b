"""Finds the lines that contain given keywords in a log of any length, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from epsim._util.log_files import read_log_blocks

_MAX_LINE_CHARS = 2**14
_OVERLAP_CHARS = 2**10
_WINDOW_BYTES, _HASH_BITS = 6, 22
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
    wanted = frozenset(keywords)
    return find_lines_in_blocks(path, read_log_blocks(path), lambda: wanted)


def find_lines_in_blocks(
    path: Path, blocks: Iterable[tuple[int, str]], get_keywords: Callable[[], frozenset[str]]
) -> Iterator[LogLine]:
    """Does what `find_lines` does, on blocks of text that each come with the number of their first line.

    The keywords are asked for before each block, so that a reader can drop those that it no longer needs.
    """
    unfinished_line = ""
    for first_number, new_text in blocks:
        block = _unescape(unfinished_line + new_text)
        unfinished_line = block[-_OVERLAP_CHARS:].rpartition("\n")[2]
        # Normalized lines repeat a lot, so searching each distinct one once is many times faster than searching all.
        normalized_lines = _normalize(block).split(b"\n")
        if not (in_line := _index_keywords(get_keywords()).search(set(normalized_lines))):
            continue
        for number, (line, text) in enumerate(zip(normalized_lines, block.split("\n"), strict=True), first_number):
            if line in in_line:
                for start in range(0, max(len(text) - _OVERLAP_CHARS, 1), _MAX_LINE_CHARS):
                    yield LogLine(path, number, text[start : start + _MAX_LINE_CHARS + _OVERLAP_CHARS], in_line[line])


class _KeywordIndex:
    """Searches for thousands of keywords at once.

    A text can contain a keyword only if it has each of the keyword's windows of a few bytes. One pass hashes the text's
    windows, which leaves few keywords to search for.
    """

    def __init__(self, keywords: frozenset[str]) -> None:
        self._parts = [(keyword, part) for keyword in keywords if (part := _normalize(keyword))]
        self._hashes = _hash_windows(b"".join(part for _, part in self._parts))
        lengths = np.array([len(part) for _, part in self._parts], dtype=np.intp)
        self._starts = np.cumsum(lengths) - lengths
        self._ends = self._starts + np.maximum(lengths - _WINDOW_BYTES + 1, 0)

    def search(self, lines: set[bytes]) -> dict[bytes, frozenset[str]]:
        """Returns the keywords in each of the normalized lines that has any."""
        text = b"\n".join(lines) + b"\n"
        is_in_text = np.zeros(2**_HASH_BITS, dtype=bool)
        is_in_text[_hash_windows(text)] = True
        num_missing = np.concatenate(([0], np.cumsum(~is_in_text[self._hashes])))
        found = defaultdict(list)
        for index in np.flatnonzero(num_missing[self._ends] == num_missing[self._starts]):
            (keyword, part), end = self._parts[index], 0
            while (position := text.find(part, end)) >= 0:
                end = text.index(b"\n", position)
                found[text[text.rfind(b"\n", 0, position) + 1 : end]].append(keyword)
        return {line: frozenset(keywords) for line, keywords in found.items()}


_index_keywords = lru_cache(maxsize=8)(_KeywordIndex)


def _hash_windows(text: bytes) -> NDArray[np.int64]:
    """Returns a hash of the window that starts at each byte."""
    words: NDArray[np.uint64] = np.ndarray(len(text), "<u8", text + bytes(8), strides=(1,))
    # This is Fibonacci hashing, with a factor that also shifts out the bytes past the window.
    hashes = words * np.uint64((0x9E3779B97F4B << 8 * (8 - _WINDOW_BYTES)) % 2**64)
    hashes >>= np.uint64(64 - _HASH_BITS)
    return hashes.view(np.int64)


def _normalize(text: str) -> bytes:
    """Removes digits, spaces and letter case, so that one message is the same from any rank and at any time."""
    return text.encode(errors="replace").translate(None, b"0123456789 \t").lower()


def _unescape(text: str) -> str:
    for escape, character in _ESCAPES.items():
        text = text.replace(escape, character)
    return text
