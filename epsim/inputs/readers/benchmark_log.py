"""Reads the output of the libraries' benchmark scripts, in the formats that each `Library.benchmarks` declares."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.scenario import MAX_RANKS
from epsim.inputs.readers.log_search import LogLine, find_lines
from epsim.libraries.benchmark_format import (
    BenchmarkFormat,
    BenchmarkOutput,
    InconsistentResultError,
    ParsedResult,
    ResultSeries,
)

_MAX_NOTES, _MAX_SERIES = 8, 64
_REPEATED_NOTE = "prints again, as in a second run; each rank's last result is used"


@dataclass
class BenchmarkLog(BenchmarkOutput):
    """The settings and results in the logs of one benchmark run, with any problems that were found in reading them."""

    library: str = ""
    """The name of the library whose script printed the results."""
    layout_us: float | None = None
    """The time of the kernel that computes the dispatch layout."""
    notes: list[str] = field(default_factory=list)
    conflict: str = ""
    """Why the results cannot all be from one run. It is empty if they can."""

    @property
    def test(self) -> str:
        """The name of the script that printed the results. It is empty if there are none."""
        return self.script.name if self.script else ""

    def check_single_run(self) -> None:
        """Raises `InputError` unless the results are from one run."""
        if self.conflict:
            raise InputError(f"{self.conflict}; keep the output of only one run")


class _CompiledFormat:
    """One library's `BenchmarkFormat`, with its patterns compiled."""

    def __init__(self, library: str, declared: BenchmarkFormat) -> None:
        self.library = library
        self.keywords = frozenset(declared.keywords)
        self.settings = [re.compile(re.sub(r"<(\w+)>", r"(?P<\1>\\d{1,9})", regex)) for regex in declared.settings]
        self.results = [(re.compile(regex.replace(" ", r"\s+")), parse) for regex, parse in declared.results.items()]
        self.result_start = re.compile(declared.result_start)
        self.fp8_line = re.compile(declared.fp8_line) if declared.fp8_line else None
        self.layout_ms_line = re.compile(declared.layout_ms_line) if declared.layout_ms_line else None


class BenchmarkReader:
    """Builds a `BenchmarkLog` from the lines of a log that contain one of its `keywords`."""

    def __init__(self) -> None:
        self.benchmark = BenchmarkLog()
        self._formats = [
            _CompiledFormat(library.name, library.benchmarks) for library in libraries.find_all() if library.benchmarks
        ]
        self.keywords = frozenset(keyword for log_format in self._formats for keyword in log_format.keywords)
        self._dispatch_dtype = ""

    def read_line(self, line: LogLine) -> bool:
        """Records the settings and results in the line, and returns whether it held a usable result."""
        has_result = False
        for log_format in self._formats:
            if line.keywords & log_format.keywords:
                self._read_settings(line, log_format)
                has_result |= self._read_results(line, log_format)
        return has_result

    def _read_settings(self, line: LogLine, log_format: _CompiledFormat) -> None:
        for pattern in log_format.settings:
            for match in pattern.finditer(line.text):
                self._add_settings(line, {name: int(value) for name, value in match.groupdict().items() if value})
        if log_format.layout_ms_line and (layout_ms := log_format.layout_ms_line.search(line.text)):
            self.benchmark.layout_us = 1000 * float(layout_ms[1])
        if log_format.fp8_line and (uses_fp8 := log_format.fp8_line.search(line.text)):
            self._dispatch_dtype = "bf16" if uses_fp8[1] in ("0", "False") else "fp8"

    def _read_results(self, line: LogLine, log_format: _CompiledFormat) -> bool:
        if not (num_started := len(log_format.result_start.findall(line.text))):
            return False
        has_result = False
        matches = [(parse, match) for pattern, parse in log_format.results for match in pattern.finditer(line.text)]
        for parse, match in matches:
            try:
                for result in parse(*match.groups()):
                    has_result |= self._add_result(line, log_format.library, result)
            except InconsistentResultError as error:
                self._add_note(line, f"{error}, so the result is left out")
        if num_started > len(matches):
            self._add_note(line, "a result is cut short, and is left out")
        return has_result

    def _add_result(self, line: LogLine, library: str, result: ParsedResult) -> bool:
        """Adds the result to its series, and returns whether it was usable."""
        benchmark, script = self.benchmark, result.script
        if result.settings:
            self._add_settings(line, result.settings)
        metrics = {name: float(value) for name, value in result.metrics.items() if value is not None}
        key = result.phase, self._dispatch_dtype if result.dtype is None else result.dtype
        if benchmark.script and benchmark.script is not script:
            self._add_conflict(line, f"a result of the {script.name} test follows one of the {benchmark.test} test")
            return False
        if int(result.rank or 0) >= benchmark.settings.get("ep", MAX_RANKS):
            self._add_conflict(line, f"there is no rank {result.rank}")
            return False
        if 0 in (metrics.get("time_us"), metrics.get("kernel_us")):
            self._add_note(line, "a time is zero, so the result is left out")
            return False
        if key not in benchmark.series:
            if len(benchmark.series) >= _MAX_SERIES:
                return False
            benchmark.series[key] = ResultSeries(*key, where=line.where, first_line=line.text)

        benchmark.script, benchmark.library = script, library
        by_rank = benchmark.series[key].by_rank
        earlier = by_rank.setdefault(int(result.rank or min(len(by_rank), MAX_RANKS)), {})
        is_repeated = script.prints_once and any(earlier.get(name, value) != value for name, value in metrics.items())
        if is_repeated and not any(note.endswith(_REPEATED_NOTE) for note in benchmark.notes):
            self._add_note(line, f"rank {result.rank} {_REPEATED_NOTE}")
        earlier.update(metrics)
        return True

    def _add_settings(self, line: LogLine, settings: Mapping[str, int]) -> None:
        for name, value in settings.items():
            if (earlier := self.benchmark.settings.setdefault(name, value)) != value:
                self._add_conflict(line, f"{name} is {value} here, but was {earlier} before")

    def _add_note(self, line: LogLine, note: str) -> None:
        if len(self.benchmark.notes) < _MAX_NOTES:
            self.benchmark.notes.append(f"{line.where}: {note}")

    def _add_conflict(self, line: LogLine, conflict: str) -> None:
        self.benchmark.conflict = self.benchmark.conflict or f"{line.where}: {conflict}"


def read_benchmark(paths: Sequence[Path]) -> BenchmarkLog:
    """Reads the logs of one run, such as one per node. Raises `InputError` if they hold several runs."""
    reader = BenchmarkReader()
    for path in paths:
        for line in find_lines(path, reader.keywords):
            reader.read_line(line)
    reader.benchmark.check_single_run()
    return reader.benchmark
