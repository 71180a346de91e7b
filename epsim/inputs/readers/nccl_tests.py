"""Reads the output of nccl-tests, such as `alltoall_perf`, in the column layouts of all its releases."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from epsim._util.errors import InputError
from epsim._util.log_files import read_log_blocks
from epsim._util.pasted_output import strip_line_prefixes
from epsim.inputs.readers.nccl_tests_run import COLLECTIVES, ELEMENT_BYTES, CollectiveRun, RankDevice, SizeResult

MAX_RUNS, MAX_ROWS = 256, 50_000
_MAX_LINE_CHARS, _MAX_NOTES = 1000, 8
_NUM_COLUMNS = 4
"""The columns of one measurement: time, algbw, busbw, and the wrong values or the largest error."""

# Matches a row up to its root: 1024  256  float  sum
_ROW_START = re.compile(
    rf"^[ \t|]{{0,40}}(\d{{1,15}})[ \t|]+(\d{{1,15}})[ \t|]+({'|'.join(ELEMENT_BYTES)})"
    r"(?:[ \t|]+(none|sum|prod|max|min|avg|mulsum))?(?![ \t]*[,;])",
    re.MULTILINE,
)
# A line of NCCL's own log may follow a number with no space between them.
_NUMBER = re.compile(r"[ \t|]+(-?\d{1,12}(?:\.\d{1,9})?(?:e[+-]\d\d)?|N/A|inf|-?nan)(?![\d.:,-])")
_COLUMN_NAMES = re.compile(r"\b(size +count|bytes +N) +type\b.*\balgbw +busbw")
_SETTINGS = re.compile(r"\bnThread \d+ nGpus \d+ minBytes \d+ maxBytes (\d{1,18})")
# Matches: Rank  3 Group  0 Pid 41 on gpu7 device  3 [0x4b] NVIDIA H100 80GB HBM3
_RANK = re.compile(r"\bRank +(\d{1,6}) +(?:Group +(\d{1,6}) +)?(?:Pid +\d+ +)?on +(\S+) +device +\d+ +\[\S*\] *(.*)")
_PROGRAM = re.compile(rf"(?<![a-z_])({'|'.join(COLLECTIVES)})_perf")
_FOOTER = re.compile(r"Out of bounds values *: *(\d{1,9})|Avg bus bandwidth")
_FAILURE = re.compile(r"Test (?:(?:NCCL |CUDA )?failure|timeout)")
_LINE_OF_INTEREST = re.compile(r"^[ \t|]*(?:-?\d|N/A)|algbw|nThread|Rank |_perf|Out of bounds|Avg bus|Test ")


def read_nccl_tests(paths: Sequence[Path]) -> list[CollectiveRun]:
    """Returns the runs in the logs, or none if they hold no such output. Raises `InputError`."""
    runs: list[CollectiveRun] = []
    for path in paths:
        reader, has_started = _RunReader(path), False
        for first_number, block in read_log_blocks(path):
            # Only a short paste lacks the header, so the other blocks of a long log need no closer look.
            has_started = has_started or "algbw" in block or "nThread" in block or "Using devices" in block
            if has_started or (first_number == 1 and re.search(r" (?:float|half|bfloat16|double|u?int\d+) ", block)):
                lines = strip_line_prefixes(block.expandtabs(1), mix_processes=True).split("\n")
                for number, line in enumerate(lines, first_number):
                    if _LINE_OF_INTEREST.search(line := line[:_MAX_LINE_CHARS]):
                        reader.read_line(number, line)
        runs += reader.finish()
    return runs


class _RunReader:
    """Builds the runs of one file from its lines."""

    def __init__(self, path: Path) -> None:
        self._path, self._num_rows, self._program = path, 0, ""
        self._runs: list[CollectiveRun] = []
        self._row: tuple[int, re.Match[str], list[str]] | None = None
        """The line number, the start and the numbers of the latest row. NCCL's log may break it over several lines."""

    def read_line(self, number: int, line: str) -> None:
        if start := _ROW_START.match(line):
            self._end_row()
            self._row = number, start, _numbers(line, start.end())
            self._count_row()
        elif self._row and len(self._row[2]) <= _NUM_COLUMNS + 1 and (more := _numbers(f" {line}", 0))[1:]:
            self._row[2].extend(more)
        elif settings := _SETTINGS.search(line):
            self._run_for_header(number, is_repeated=lambda run: bool(run.max_bytes)).max_bytes = int(settings[1])
        elif rank := _RANK.search(line):
            run = self._run_for_header(number, is_repeated=lambda run: int(rank[1]) in run.devices)
            self._count_row()
            run.devices[int(rank[1])] = RankDevice(rank[3], rank[4].strip(), int(rank[2] or 0))
        elif _COLUMN_NAMES.search(line):
            run = self._run_for_header(number, is_repeated=lambda run: bool(run.columns))
            run.columns = tuple(line.lstrip("# ").split())
        elif (program := _PROGRAM.search(line)) and "concluded" not in line:
            self._program = program[1]
        elif self._runs or self._row:
            self._read_ending(number, line)

    def finish(self) -> list[CollectiveRun]:
        self._end_row()
        # A line about a rank, or one row that cannot be read, is too little to be sure of the format.
        return [run for run in self._runs if run.rows or run.max_bytes or run.columns]

    def _count_row(self) -> None:
        self._num_rows += 1
        if self._num_rows > MAX_ROWS:
            raise InputError(f"{self._path}: the limit is {MAX_ROWS:,} rows of nccl-tests, including those of ranks")

    def _read_ending(self, number: int, line: str) -> None:
        if footer := _FOOTER.search(line):
            self._end_row()
            self._runs[-1].is_finished = True
            self._runs[-1].failed_checks += int(footer[1] or 0)
        elif _FAILURE.search(line):
            self._end_row()
            self._runs[-1].failure = self._runs[-1].failure or (f"{self._path.name}:{number}", line.strip())

    def _run_for_header(self, number: int, is_repeated: Callable[[CollectiveRun], bool]) -> CollectiveRun:
        """Returns the run that a line of a header belongs to, which is a new one if the last is past that line."""
        self._end_row()
        last = self._runs[-1] if self._runs else None
        return last if last and not (last.rows or last.is_finished or is_repeated(last)) else self._start_run(number)

    def _start_run(self, number: int) -> CollectiveRun:
        if len(self._runs) >= MAX_RUNS:
            raise InputError(f"{self._path}: the limit is {MAX_RUNS} runs of nccl-tests in one file")
        self._runs.append(CollectiveRun(self._path.name, number, self._program))
        self._program = ""
        return self._runs[-1]

    def _end_row(self) -> None:
        if not self._row:
            return
        (number, start, numbers), self._row = self._row, None
        run = self._runs[-1] if self._runs and not self._runs[-1].is_finished else self._start_run(number)
        if not int(start[1]) or not int(start[2]):
            return  # A size below 16 bytes per rank is rounded down to nothing.
        try:
            row, problem = _parse_row(f"{self._path.name}:{number}", start, numbers, run.columns)
        except ValueError as error:
            row, problem = None, f"{error}, so the row is left out"
        if row and run.rows and row.shape != run.rows[-1].shape:
            columns, run = run.columns, self._start_run(number)
            run.columns = columns
        run.rows += [row] if row else []
        if problem and len(run.notes) < _MAX_NOTES:
            run.notes.append(f"{self._path.name}:{number}: {problem}")


def _numbers(line: str, position: int) -> list[str]:
    numbers = []
    while number := _NUMBER.match(line, position):
        numbers.append(number[1])
        position = number.end()
    return numbers


def _parse_row(where: str, start: re.Match[str], numbers: list[str], columns: Sequence[str]) -> tuple[SizeResult, str]:
    """Returns the row, and any problem that it survives. Raises `ValueError` if it has no usable time."""
    # A time is printed without decimals only if it has five digits or more.
    root = int(numbers.pop(0)) if numbers and re.fullmatch(r"-1|\d{1,4}", numbers[0]) else None
    if len(numbers) < _NUM_COLUMNS:
        raise ValueError("the row is cut short")
    # Options add the same further columns to the out-of-place half and to the in-place half.
    has_in_place = len(numbers) >= 2 * _NUM_COLUMNS and not len(numbers) % 2
    halves = [numbers[:_NUM_COLUMNS], *([numbers[len(numbers) // 2 :][:_NUM_COLUMNS]] if has_in_place else [])]
    size_bytes, (algbw, busbw) = int(start[1]), map(float, numbers[1:3])
    times_us = [float(half[0]) * (1000 if "bytes" in columns else 1) for half in halves]  # The oldest print ms.
    if "cputime" in columns:
        times_us = [size_bytes / float(half[1]) / 1000 if float(half[1]) else 0 for half in halves]
    if not all(0 < time_us < 1e12 for time_us in times_us) or not 0 <= busbw < 1e12:
        raise ValueError("its time or bandwidth is zero or not a number")
    # Some releases leave a rank's own block out of algbw, which halves it at most.
    gbytes_s = size_bytes / times_us[0] / 1000
    if not 0.45 * gbytes_s - 0.01 <= algbw <= 1.1 * gbytes_s + 0.01 and "bytes" not in columns:
        raise ValueError("its size and time do not give its algbw")
    checks = [half[3] for half in halves]
    # Before NCCL 2.13, this column is the largest error, such as 1e-07. The footer then says whether it is too large.
    are_counts = "#wrong" in columns if columns else root is not None and not any("e" in check for check in checks)
    counts = [float(check) for check in checks if check[0].isdecimal()] if are_counts else []
    row = SizeResult(
        where=where,
        line=" ".join(start.string.split()),
        size_bytes=size_bytes,
        count=int(start[2]),
        dtype=start[3],
        reduction=start[4] if start[4] != "none" else None,
        root=root,
        time_us=times_us[0],
        algbw_gbytes_s=algbw,
        busbw_gbytes_s=busbw,
        in_place_time_us=times_us[1] if has_in_place else None,
        wrong_values=int(sum(counts)) if counts else None,
        checks=tuple(checks),
    )
    lacks_in_place = not has_in_place and (not columns or columns.count("algbw") > 1)
    return row, "the row is cut short after its out-of-place time" if lacks_in_place else ""
