"""Reads the logs in one pass, and keeps the first line and the count of each kind of line that it recognises."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, TypeVar

from epsim import libraries
from epsim.inputs.readers.benchmark_log import BenchmarkReader
from epsim.inputs.readers.log_search import LogLine, find_lines
from epsim.libraries.log_patterns import Explanation, HangHint, KnownMessage, LinePattern, TimeoutFormat
from epsim.libraries.rule import Rule
from epsim.studies.diagnose.diagnosis import Cause
from epsim.studies.diagnose.library_patterns import LibraryPatterns
from epsim.studies.diagnose.rule_matching import RuleMatcher
from epsim.studies.diagnose.waiting_ranks import WaitingRanks, launcher_ranks

_OWN_ERROR = re.compile(
    r"(?:Error|Exception)(?::| *$)|Assertion failed|Segmentation fault|core dumped|oom[_-]kill|\bKilled\b"
    r"|terminate called|Fatal Python error|\[Error\]|error encountered"
)
"""The ways in which a process, or the system on its behalf, reports its own failure."""
_RELAYED_ERROR = (
    r"ChildFailedError|Process\w+Exception|DistBackendError|Traceback \(most|srun: error"
    r"|terminated with|Exited with exit code|CANCELLED"
)
"""The lines of launchers and of Python that say only that something else failed."""
_ERROR_KEYWORDS = frozenset(
    {"error", "exception", "traceback", "assertion", "segmentation", "core dumped"}
    | {"terminate", "kill", "cancelled", "exited"}
)
_MAX_LINES_AFTER_FRAME = 8
"""The most lines between a traceback's last frame and its error. Other ranks' lines may come between them."""
_MAX_LINES_BEFORE_TIMEOUT = 200
"""A server survives many errors, so only an error this shortly before a timeout is taken to have led to it."""
EXCERPT_CHARS = 300

_KindT = TypeVar("_KindT")


@dataclass
class MatchedLines:
    """The lines of one kind in the logs."""

    first: LogLine
    """The first of them, shortened to the part around the match."""
    order: int
    """The position of the first among all matches in all logs."""
    count: int = 1
    was_survived: bool = False
    """Whether a benchmark printed a result after the last of them."""

    @property
    def text(self) -> str:
        return self.first.text

    @property
    def where(self) -> str:
        return self.first.where

    def to_cause(self, explanation: Explanation, *, inferred: bool = False, source: str = "") -> Cause:
        """Returns a cause that quotes the first line."""
        return Cause(**explanation._asdict(), signature=self.text, where=self.where, inferred=inferred, source=source)


class LogScan:
    """What one run's logs contain. Only the rules of `library` are matched, or those of all libraries if it is None."""

    def __init__(self, library: str | None, ep: int | None) -> None:
        self.patterns = LibraryPatterns()
        self._rule_matcher = RuleMatcher([library] if library else libraries.names(), self.patterns.failed_check)
        self._benchmark_reader = BenchmarkReader()
        self._relayed_error = re.compile("|".join([_RELAYED_ERROR, *map(re.escape, self.patterns.relayed_errors)]))
        self._error_keywords = _ERROR_KEYWORDS.union(self.patterns.relayed_errors)

        self.benchmark = self._benchmark_reader.benchmark
        self.ranks = WaitingRanks(ep=ep)
        self.rules: dict[Rule[Any], MatchedLines] = {}
        self.uncertain_rules: dict[Rule[Any], MatchedLines] = {}
        """The rules whose matched text any program might print, with no sign of the library near it."""
        self.messages: dict[KnownMessage, MatchedLines] = {}
        self.hang_hints: dict[HangHint, MatchedLines] = {}
        self.versions: dict[LinePattern, str] = {}
        self.errors_by_rank: dict[int, MatchedLines] = {}
        """Each rank's last unknown error."""
        self.preceding_error: MatchedLines | None = None
        """The unknown error just before a log's first timeout or secondary error, or its last if it has neither."""
        # The key of these two is whether the format is supplementary.
        self._timeouts: dict[bool, MatchedLines] = {}
        self._timeout_formats: dict[bool, TimeoutFormat] = {}
        self._unknown_errors: dict[Literal["own", "relayed"], MatchedLines] = {}
        self._num_matches = 0

        # These three describe the log that is being read.
        self._last_library_frame: int | None = None
        self._last_error: MatchedLines | None = None
        self._has_consequence = False

    @property
    def timeout(self) -> MatchedLines | None:
        """The timeout lines, or the supplementary ones if there are no others."""
        return self._timeouts.get(False) or self._timeouts.get(True)

    @property
    def timeout_format(self) -> TimeoutFormat | None:
        """The format of the first line of `timeout`."""
        return self._timeout_formats.get(False) or self._timeout_formats.get(True)

    @property
    def unknown_error(self) -> MatchedLines | None:
        """The errors that no library's patterns explain, unless a benchmark went on after them."""
        errors = (self._unknown_errors.get("own"), self._unknown_errors.get("relayed"))
        return next((error for error in errors if error and not error.was_survived), None)

    def read_log(self, path: Path) -> None:
        """Adds one log to the scan. Raises `InputError` if it cannot be read as text."""
        self._last_library_frame, self._last_error, self._has_consequence = None, None, False
        patterns = self.patterns
        keywords = patterns.timeout_keywords | patterns.context_keywords | patterns.message_keywords
        keywords |= self._rule_matcher.keywords | self._benchmark_reader.keywords | self._error_keywords
        for line in find_lines(path, keywords):
            if line.keywords & self._benchmark_reader.keywords:
                self._read_benchmark(line)
            if line.keywords & patterns.context_keywords:
                self._read_context(line)
            if line.keywords & patterns.timeout_keywords and self._read_timeouts(line):
                continue
            has_rule, has_message = self._read_rules(line), self._read_known_messages(line)
            if not (has_rule or has_message) and line.keywords & self._error_keywords:
                self._read_unknown_error(line)
        if not self._has_consequence:
            self.preceding_error = self.preceding_error or self._last_error

    def _read_benchmark(self, line: LogLine) -> None:
        if self._benchmark_reader.read_line(line):
            self._last_error = None
            for matched in (*self.rules.values(), *self.messages.values(), *self._unknown_errors.values()):
                matched.was_survived = True

    def _read_context(self, line: LogLine) -> None:
        """Records what is not itself an error: a frame in a library's code, a version, or a hint about a hang."""
        if self.patterns.source_path.search(line):
            self._last_library_frame = line.number
        for version_line, pattern in self.patterns.version_lines.items():
            if version := pattern.search(line):
                self.versions[version_line] = version[1]
        for hint, pattern in self.patterns.hang_hints.items():
            if match := pattern.search(line):
                self._record(self.hang_hints, hint, line, match.start())

    def _read_timeouts(self, line: LogLine) -> bool:
        starts = [
            (match.start(), timeout_format)
            for timeout_format, start in self.patterns.timeouts.items()
            if line.keywords & start.keywords
            for match in start.regex.finditer(line.text)
        ]
        if not starts:
            return False
        starts.sort(key=itemgetter(0))
        self.ranks.add_timeouts(line.text, starts)
        position, timeout_format = starts[0]
        self._record(self._timeouts, timeout_format.is_supplementary, line, position)
        self._timeout_formats.setdefault(timeout_format.is_supplementary, timeout_format)
        self._record_consequence(line)
        return True

    def _read_rules(self, line: LogLine) -> bool:
        """Records the rules that the line matches, and returns whether any of them is certain."""
        if not line.keywords & self._rule_matcher.keywords:
            return False
        frame = self._last_library_frame
        is_in_library = frame is not None and line.number - frame <= _MAX_LINES_AFTER_FRAME
        has_certain_rule = False
        for rule, is_distinctive in self._rule_matcher.find_rules(line.text):
            is_certain = is_distinctive or is_in_library
            has_certain_rule |= is_certain
            self._record(self.rules if is_certain else self.uncertain_rules, rule, line, line.text.find(rule.text[:12]))
        return has_certain_rule

    def _read_known_messages(self, line: LogLine) -> bool:
        if not (texts := line.keywords & self.patterns.message_keywords):
            return False
        positions = {
            message: position
            for text in sorted(texts)
            if (position := line.text.find(text)) >= 0
            for message in self.patterns.messages_by_text[text]
        }
        for message in sorted(positions, key=self.patterns.messages.index):
            self._record(self.messages, message, line, positions[message])
            if message.role == "secondary":
                self._record_consequence(line)
            if message.is_from_waiting_rank:
                self.ranks.waiting.update(launcher_ranks(line.text))
        return bool(positions)

    def _read_unknown_error(self, line: LogLine) -> None:
        if error := self._relayed_error.search(line.text):
            self._record(self._unknown_errors, "relayed", line, error.start())
        elif error := _OWN_ERROR.search(line.text):
            self._record(self._unknown_errors, "own", line, error.start())
            self._last_error = MatchedLines(_excerpt(line, error.start()), self._num_matches)
            for rank in launcher_ranks(line.text):
                self.errors_by_rank[rank] = self._last_error

    def _record_consequence(self, line: LogLine) -> None:
        """Notes a timeout or secondary error. If it is the log's first, an error shortly before may have led to it."""
        error = self._last_error
        if error and not self._has_consequence and line.number - error.first.number <= _MAX_LINES_BEFORE_TIMEOUT:
            self.preceding_error = self.preceding_error or error
        self._has_consequence = True

    def _record(self, by_kind: dict[_KindT, MatchedLines], kind: _KindT, line: LogLine, position: int) -> None:
        self._num_matches += 1
        if matched := by_kind.get(kind):
            matched.count += 1
            matched.was_survived = False
        else:
            by_kind[kind] = MatchedLines(_excerpt(line, position), self._num_matches)


def _excerpt(line: LogLine, position: int) -> LogLine:
    """Returns the line with its text shortened to the part around `position`."""
    start = max(min(position - EXCERPT_CHARS // 2, len(line.text) - EXCERPT_CHARS), 0)
    text = line.text[start : start + EXCERPT_CHARS].strip()
    return LogLine(line.path, line.number, f"... {text}" if start else text)


def scan_logs(paths: Sequence[Path], *, library: str | None = None, ep: int | None = None) -> LogScan:
    """Scans the logs of one run. Raises `InputError` if one cannot be read as text."""
    scan = LogScan(library, ep)
    for path in paths:
        scan.read_log(path)
    settings = scan.benchmark.settings
    scan.ranks.resolve_indices(settings.get("scaleout_ranks"), settings.get("scaleup_ranks"))
    return scan
