"""The record of one kind of line in the logs, and the ways in which a diagnosis shortens a line to quote it."""

import re
from dataclasses import dataclass

from epsim.inputs.readers.log_search import LogLine
from epsim.studies.diagnose.line_reader import LineReading

EXCERPT_CHARS = 300
_MAX_LINES_IN_FAILURE = 200
"""A server survives many errors, so only an error this shortly before a timeout is taken to have led to it."""
_PREFIXES = re.compile(
    r"(?:\(\w{1,60} pid=\d+\) *"  # The name of a server's process.
    r"|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]{5,10} [\d:.]{8,15} (?:\[\S{1,100}\] *)?"
    r"|\[[^\]]{0,20}\d\d:\d\d:\d\d[^\]]{0,80}\] *"  # A time in brackets, with whatever a logger adds to it.
    r"|\S{1,80}:\d+:\d+ \[\d+\] *)*"  # A host, a process, a thread and a GPU.
)
_SOURCE_FOLDERS = re.compile(r"(?<![\w./-])[\w./-]{0,300}/(?=[\w-]{1,80}\.(?:c|cc|cpp|cu|cuh|h|hpp|py)(?:[:(]\w|\"))")


@dataclass
class MatchedLines:
    """The lines of one kind in the logs. If the run survived some and then printed more, these are the later ones."""

    first: LogLine
    """The first of them, shortened to the part around the match."""
    order: int
    """The position of the first among all matches in all logs."""
    reading: LineReading
    ranks: tuple[int, ...] = ()
    """The ranks that printed the first, if a prefix names them."""
    count: int = 1
    was_survived: bool = False
    """Whether the run made progress after the last of them."""

    @property
    def text(self) -> str:
        return self.first.text

    @property
    def where(self) -> str:
        return self.first.where

    def is_near(self, line: LogLine) -> bool:
        """Returns whether the line is in another node's log, or close enough to the first to be part of one failure."""
        return line.path != self.first.path or abs(line.number - self.first.number) <= _MAX_LINES_IN_FAILURE


def excerpt(line: LogLine, position: int) -> LogLine:
    """Returns the line with its text shortened to the part around `position`."""
    start = max(min(position - EXCERPT_CHARS // 2, len(line.text) - EXCERPT_CHARS), 0)
    text = line.text[start : start + EXCERPT_CHARS].strip()
    return LogLine(line.path, line.number, f"... {text}" if start else text)


def strip_prefixes_and_folders(text: str) -> str:
    """Returns a line without what a server's logger put before it, and without the folders of source files."""
    return _SOURCE_FOLDERS.sub("", _PREFIXES.sub("", text, count=1)) or text
