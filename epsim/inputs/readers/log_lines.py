"""Finds the lines that matter in a log of any length, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from epsim._util.files import read_blocks

MAX_LINE_CHARS = 2**14
_OVERLAP_CHARS = 2**10
# As web pages and containers' JSON logs write the signs of a failed condition.
_ESCAPES = {"&lt;": "<", "&gt;": ">", "&amp;": "&", "\\u003c": "<", "\\u003e": ">", "\\u0026": "&"}


@dataclass(frozen=True, slots=True)
class Line:
    path: Path
    number: int
    text: str
    needles: frozenset[str] = frozenset()
    """Those that it may hold, so that a reader can skip the searches that would find nothing."""

    @property
    def where(self) -> str:
        return f"{self.path.name}:{self.number}"


def shape_of(text: str) -> bytes:
    """Text without digits, spaces or letter case, so that one message from any rank, at any time, is equal."""
    return text.encode(errors="replace").translate(None, b"0123456789 \t").lower()


def lines_with(path: Path, needles: Iterable[str]) -> Iterator[Line]:
    """The lines whose shape holds a needle's. A very long line comes in overlapping pieces. Raises `InputError`."""
    wanted, unfinished = {needle: shape_of(needle) for needle in needles}, ""
    for first, read in read_blocks(path):
        block = _unescaped(unfinished + read)
        unfinished = block[-_OVERLAP_CHARS:].rpartition("\n")[2]
        # A log repeats a few shapes, so searching each once is many times faster than searching its text.
        shapes = shape_of(block).split(b"\n")
        distinct = set(shapes)
        joined = b"\n".join(distinct)
        if not (present := {needle: shape for needle, shape in wanted.items() if shape in joined}):
            continue
        held = {shape: frozenset(needle for needle, part in present.items() if part in shape) for shape in distinct}
        for number, (shape, text) in enumerate(zip(shapes, block.split("\n"), strict=True), first):
            if held[shape]:
                for start in range(0, max(len(text) - _OVERLAP_CHARS, 1), MAX_LINE_CHARS):
                    yield Line(path, number, text[start : start + MAX_LINE_CHARS + _OVERLAP_CHARS], held[shape])


def _unescaped(text: str) -> str:
    for escape, sign in _ESCAPES.items():
        text = text.replace(escape, sign)
    return text
