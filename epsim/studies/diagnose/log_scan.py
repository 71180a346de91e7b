"""Reads the logs in one pass, and keeps the first line and the count of each kind of line that it recognises."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

from epsim._util.log_files import read_log_blocks
from epsim.inputs.readers.benchmark_log import BenchmarkReader
from epsim.inputs.readers.log_search import LogLine, find_lines_in_blocks
from epsim.libraries.log_patterns import HangHint, TimeoutFormat
from epsim.studies.diagnose.error_catalogue import load_catalogue
from epsim.studies.diagnose.library_patterns import LibraryPatterns
from epsim.studies.diagnose.line_reader import LineReader, LineReading, UnlistedError, compile_pattern
from epsim.studies.diagnose.log_progress import LogProgress
from epsim.studies.diagnose.logged_facts import FactReader
from epsim.studies.diagnose.matched_lines import EXCERPT_CHARS, MatchedLines, excerpt
from epsim.studies.diagnose.printing_ranks import PrintingRanks
from epsim.studies.diagnose.rule_matching import RuleMatch, RuleMatcher
from epsim.studies.diagnose.waiting_ranks import WaitingRanks

_MAX_LINES_IN_CHAIN = 10
"""Some software prints an error again at each level of its call stack, within this many lines."""
_MAX_KINDS_KEPT = 32
_DIGITS = str.maketrans("", "", "0123456789")

_KindT = TypeVar("_KindT")


class LogScan:
    """What one run's logs contain. Only the rules of `library` are matched, or those of all libraries if it is None."""

    def __init__(self, library: str | None = None, ep: int | None = None) -> None:
        self.patterns, self.catalogue = LibraryPatterns(), load_catalogue()
        self._rule_matcher = RuleMatcher(library, self.patterns.failed_check)
        self._benchmark_reader = BenchmarkReader()

        self.benchmark = self._benchmark_reader.benchmark
        self.ranks = WaitingRanks(ep=ep)
        self.fact_reader = FactReader(self.catalogue)
        self.last_progress_by_log: dict[Path, LogLine] = {}
        self.rules: dict[RuleMatch, MatchedLines] = {}
        self.errors: dict[str, MatchedLines] = {}
        """The lines of each known error, by its id."""
        self.errors_after_timeout: dict[str, MatchedLines] = {}
        self.assertions: dict[str, MatchedLines] = {}
        """The failed assertions that nothing else explains, by their conditions."""
        self.hang_hints: dict[HangHint, MatchedLines] = {}
        self.timeouts: dict[TimeoutFormat, MatchedLines] = {}
        self.timeout_messages: dict[str, str] = {}
        """One timeout line of each wording."""
        self.unlisted: dict[str, MatchedLines] = {}
        """The other error lines, by their `UnlistedError.kind`."""
        self.errors_by_rank: dict[int, MatchedLines] = {}
        """Each rank's last unknown error."""
        self.preceding_error: MatchedLines | None = None
        """The unknown error just before a log's first timeout or secondary error, or its last if it has neither."""
        self._num_matches = 0

        # These describe the log that is being read.
        self._progress, self._printing = LogProgress(), PrintingRanks()
        self._last_error: MatchedLines | None = None
        self._has_consequence = self._has_timeout = False

    @property
    def timeout_format(self) -> TimeoutFormat | None:
        """The format of the first timeout line, or of the first supplementary one if there is no other."""
        return min(self.timeouts, key=lambda timeout_format: timeout_format.is_supplementary, default=None)

    @property
    def timeout(self) -> MatchedLines | None:
        return self.timeouts[self.timeout_format] if self.timeout_format else None

    @property
    def last_progress(self) -> LogLine | None:
        return next(reversed(self.last_progress_by_log.values()), None)

    @property
    def unknown_error(self) -> MatchedLines | None:
        """The errors that no library's patterns explain, unless the run went on after them."""
        errors = (self.unlisted.get("own"), self.unlisted.get("relayed"))
        return next((error for error in errors if error and not error.was_survived), None)

    def read_log(self, path: Path, blocks: Iterable[tuple[int, str]]) -> None:
        """Adds one log to the scan. `blocks` gives its text, as `read_log_blocks` does."""
        self._last_error, self._has_consequence, self._has_timeout = None, False, False
        self._progress, self._printing = LogProgress(), PrintingRanks()
        patterns, reader = self.patterns, LineReader(self.catalogue, self._rule_matcher)
        progress_keywords = frozenset(keyword for each in self.catalogue.progress_lines for keyword in each.keywords)
        keywords = progress_keywords.union(
            patterns.timeout_keywords,
            patterns.hint_keywords,
            self._benchmark_reader.keywords,
            PrintingRanks.keywords,
            reader.keywords,
        )
        for line in find_lines_in_blocks(path, blocks, lambda: keywords | self.fact_reader.keywords):
            if line.keywords & PrintingRanks.keywords:
                self._printing.follow_traceback(line)
            if line.keywords & self._benchmark_reader.keywords:
                self._read_benchmark(line)
            if line.keywords & self.fact_reader.keywords:
                self.fact_reader.read(line, self._printing)
            if line.keywords & progress_keywords and not self._progress.has_failed:
                self._read_progress(line)
            if line.keywords & patterns.hint_keywords:
                self._read_hints(line)
            is_timeout = bool(line.keywords & patterns.timeout_keywords) and self._read_timeouts(line)
            if not is_timeout and line.keywords & reader.keywords:
                self._add_reading(line, reader.read(line))
        if self._progress.last:
            self.last_progress_by_log[path] = self._progress.last
        if not self._has_consequence:
            self.preceding_error = self.preceding_error or self._last_error

    def _read_benchmark(self, line: LogLine) -> None:
        """A result is progress for the warnings and unknown errors of all logs, since only some ranks print results."""
        if self._benchmark_reader.read_line(line):
            self._last_error = None
            warnings = (lines for name, lines in self.errors.items() if self.catalogue.errors[name].role == "warning")
            for matched in (*self.rules.values(), *warnings, *self.unlisted.values()):
                matched.was_survived = True

    def _read_progress(self, line: LogLine) -> None:
        for progress in self.catalogue.progress_lines:
            if not line.keywords.isdisjoint(progress.keywords) and compile_pattern(progress.pattern).search(line.text):
                self._progress.add_progress(line, may_lag=progress.may_lag)
                self._last_error = None
                if self.errors_by_rank:
                    self._forget_errors_of_ranks(line.path)
                if not progress.may_lag:
                    self.fact_reader.add_progress(line)

    def _forget_errors_of_ranks(self, path: Path) -> None:
        self.errors_by_rank = {rank: each for rank, each in self.errors_by_rank.items() if each.first.path != path}

    def _read_hints(self, line: LogLine) -> None:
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
        self.ranks.add_timeouts(line, starts)
        if any(each.host_error_text and each.host_error_text in line.text for _, each in starts):
            self.ranks.waiting.update(self._printing.of_exception(line))
        position, timeout_format = starts[0]
        self._record(self.timeouts, timeout_format, line, position)
        if len(self.timeout_messages) < _MAX_KINDS_KEPT:
            message = line.text[position : position + EXCERPT_CHARS]
            self.timeout_messages.setdefault(message.translate(_DIGITS), message)
        self._record_consequence(line)
        self._has_timeout = True
        return True

    def _add_reading(self, line: LogLine, reading: LineReading) -> None:
        self._progress.has_failed |= reading.has_ended_process
        if reading.errors:
            self.fact_reader.add_error(line)
        for match in reading.rules:
            self._record(self.rules, match, line, line.text.find(match.rule.text[:12]), reading)
        for error, position in reading.errors:
            self._record(self.errors, error.id, line, position, reading)
            if self._has_timeout and self.ranks.waiting.issuperset(self._printing.of_exception(line)):
                self._record(self.errors_after_timeout, error.id, line, position, reading)
            if error.role == "secondary":
                self._record_consequence(line)
            if error.is_from_waiting_rank:
                self.ranks.waiting.update(self._printing.of_exception(line))
        if reading.unlisted:
            self._add_unlisted(line, reading, reading.unlisted)

    def _add_unlisted(self, line: LogLine, reading: LineReading, error: UnlistedError) -> None:
        if error.kind == "assertion":
            if len(self.assertions) < _MAX_KINDS_KEPT:
                self._record(self.assertions, error.condition, line, error.position, reading)
            return
        self._record(self.unlisted, error.kind, line, error.position, reading)
        if error.kind != "own":
            return
        last = self._last_error
        is_near = last and line.number - last.first.number <= _MAX_LINES_IN_CHAIN and not reading.frame
        if not (last and is_near and error.software and last.reading.software == error.software):
            last = self._last_error = MatchedLines(excerpt(line, error.position), self._num_matches, reading)
        self.errors_by_rank.update(dict.fromkeys(self._printing.of_exception(line), last))

    def _record_consequence(self, line: LogLine) -> None:
        """Notes a timeout or secondary error. If it is the log's first, an error shortly before may have led to it."""
        error = self._last_error
        if error and not self._has_consequence and error.is_near(line):
            self.preceding_error = self.preceding_error or error
        self._has_consequence = True
        self._progress.add_timeout(line)

    def _record(
        self,
        by_kind: dict[_KindT, MatchedLines],
        kind: _KindT,
        line: LogLine,
        position: int,
        reading: LineReading | None = None,
    ) -> None:
        self._num_matches += 1
        if (matched := by_kind.get(kind)) and not matched.was_survived:
            matched.count += 1
        else:
            first, ranks = excerpt(line, position), self._printing.of_exception(line)
            matched = by_kind[kind] = MatchedLines(first, self._num_matches, reading or LineReading(), ranks)
        # Progress in this log says nothing about the same line in an earlier log.
        if matched.first.path == line.path:
            self._progress.add_problem(matched)


def scan_logs(paths: Sequence[Path], *, library: str | None = None, ep: int | None = None) -> LogScan:
    """Scans the logs of one run. Raises `InputError` if one cannot be read as text."""
    scan = LogScan(library, ep)
    for path in paths:
        scan.read_log(path, read_log_blocks(path))
    settings = scan.benchmark.settings
    scan.ranks.resolve_indices(settings.get("scaleout_ranks"), settings.get("scaleup_ranks"))
    return scan
