"""Finds the lines that matter in a log of any length, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from epsim.files import read_blocks

MAX_LINE_CHARS = 2**14


@dataclass(frozen=True, slots=True)
class Line:
    path: Path
    number: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.path.name}:{self.number}"


def shape_of(text: str) -> bytes:
    """Text without its digits or letter case, so that the same message from any rank, at any time, is equal."""
    return text.encode(errors="replace").translate(None, b"0123456789").lower()


def lines_with(path: Path, needles: Iterable[str]) -> Iterator[Line]:
    """The lines whose shape holds a needle's. A very long line comes in overlapping pieces. Raises `InputError`."""
    wanted = {shape_of(needle) for needle in needles}
    for first, block in read_blocks(path):
        # A log repeats a few shapes, so searching each once is many times faster than searching its text.
        shapes = shape_of(block).split(b"\n")
        distinct = set(shapes)
        joined = b"\n".join(distinct)
        present = [needle for needle in wanted if needle in joined]
        found = {shape for shape in distinct if any(needle in shape for needle in present)} if present else set()
        for number, (shape, text) in enumerate(zip(shapes, block.split("\n"), strict=True) if found else (), first):
            if shape in found:
                for start in range(0, max(len(text) - MAX_LINE_CHARS // 16, 1), MAX_LINE_CHARS):
                    yield Line(path, number, text[start : start + MAX_LINE_CHARS * 17 // 16])
