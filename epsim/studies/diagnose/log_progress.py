"""Follows a run's progress through one log, to tell which warnings and errors it survived."""

from epsim.inputs.readers.log_search import LogLine
from epsim.studies.diagnose.matched_lines import MatchedLines


class LogProgress:
    """The progress in one log. Another node's log does not show what came after a line of this one."""

    def __init__(self) -> None:
        self.last: LogLine | None = None
        """The last line that shows progress."""
        self.has_failed = False
        """Whether a process has ended or timed out. Later progress is that of other ranks, or of a restart."""
        self._awaiting: dict[int, MatchedLines] = {}
        self._in_doubt: list[MatchedLines] = []

    def add_problem(self, lines: MatchedLines) -> None:
        """Notes a warning or an error that the run may survive."""
        if not self.has_failed:
            self._awaiting[id(lines)] = lines

    def add_progress(self, line: LogLine, *, may_lag: bool) -> None:
        if not may_lag:
            self._in_doubt.clear()
        elif self.last:
            # Nothing stalled before the first progress, so only what came after it is in doubt.
            self._in_doubt = [each for each in (*self._in_doubt, *self._awaiting.values()) if each.is_near(line)]
        for lines in self._awaiting.values():
            lines.was_survived = True
        self._awaiting.clear()
        self.last = line

    def add_timeout(self, line: LogLine) -> None:
        """Notes a timeout, which shows that the lagging lines just before it were no progress."""
        for lines in self._in_doubt:
            if lines.reading.errors and lines.is_near(line):
                lines.was_survived = False
        self._in_doubt.clear()
        self.has_failed = True
