"""The output of DeepEP's `test_low_latency.py`, `test_intranode.py`, `test_internode.py`, `test_ep.py` and
`test_engram.py`. Ranks share one stream, so a result is searched for anywhere in a line, and must be whole."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from epsim._util.errors import InputError
from epsim.formats.scenario import MAX_RANKS
from epsim.inputs.readers.log_lines import Line, lines_with

_N, _X = r"(\d{1,9})", r"(\d{1,12}(?:\.\d+)?)"
_RANK = rf"\[rank {_N}\] "
_SPLIT = rf"send/recv time: (?:{_X} = )?{_X}(?: \+ {_X})? us"
_CHUNKS = rf"SMs {_N}, NVL chunk (\w+)(?:, RDMA chunk (\w+))?[:,] "
_TIMES = rf"(?:{_X} \+ {_X} us, |transmit: {_X} us, notify: {_X} us, BW: )?"
_PATTERNS = {
    "round_trip": rf"{_RANK}Dispatch \+ combine bandwidth: {_X} GB/s, avg_t={_X} us, min_t={_X} us, max_t={_X} us",
    "kernels": rf"{_RANK}Dispatch bandwidth: {_X} GB/s, avg_t={_X} us \| Combine bandwidth: {_X} GB/s, avg_t={_X} us",
    "halves": rf"{_RANK}Dispatch {_SPLIT} \| Combine {_SPLIT}",
    "best": rf"\[tuning\] Best (dispatch|combine)(?: \((FP8|BF16)\))?: {_CHUNKS}{_TIMES}"
    rf"(?:{_X} GB/s \(RDMA\), )?{_X} GB/s \(NVL\)(?:, t: {_X} us|(?!,))",
    "elastic": rf"EP:\s*{_N}/{_N} \| ((?:[a-z]+ )?(?:dispatch|combine)): {_X} GB/s \(SO\), {_X} GB/s \(SU\), {_X} us, "
    rf"{_X} bytes \| (?:copy|reduce): {_X} GB/s, {_X} us",
    "engram": rf"> Rank\s*{_N}/{_N} \| issue: {_X} us, wait: {_X} us, {_X} GB/s, bytes: {_X} MB, {_X} MPPS "
    rf"\({_N} B/msg\)",
}
_RESULTS = {kind: re.compile(pattern.replace(" ", r"\s+")) for kind, pattern in _PATTERNS.items()}
_RESULT_START = re.compile(r"\[rank \d+\]\s+Dispatch|\[tuning\]\s+Best|[-*#@+]\s+EP:\s*\d|>\s+Rank\s*\d+/")
_SETTINGS = [
    re.compile(re.sub(r"<(\w+)>", r"(?P<\1>\\d{1,9})", pattern))
    for pattern in (
        r"\[config\] num_tokens=<tokens>, hidden=<hidden>, (?:num_topk_groups=<topk_groups>, )?num_topk=<topk>",
        r"> Ranks: <scaleout_ranks> x <scaleup_ranks>",
        r"> Experts: <topk>/<experts>",
        r"> Tokens: \d+ \(max: <tokens>\), hidden: <hidden>",
        r"> #SM: <sms>, #QPs: <qps>/",
        r"Allocating buffer size: <buffer_mb>(?:\.\d+)? MB",
    )
]
_LAYOUT = re.compile(rf"\[layout\] Kernel performance: {_X} ms")
_USES_FP8 = re.compile(r"Testing with .*?use_fp8_dispatch=(\w+)")
NEEDLES = frozenset(
    {"[rank 0] Dispatch", "[tuning] Best", "EP: 0/", "> Rank", "[layout]", "use_fp8_dispatch="}
    | {"[config]", "> Experts", "> Tokens", "> #SM", "Allocating buffer"}
)
_MAX_NOTES = 8
_REPEATED = "prints again, as in a second run; each rank's last result is taken"


@dataclass
class Series:
    """One kind of result, from each rank that printed it. A later result of a rank replaces its earlier one."""

    phase: str
    """dispatch, combine or round_trip, with any word that the test puts before it; or engram."""
    dtype: str
    first: Line
    by_rank: dict[int, dict[str, float]] = field(default_factory=dict)
    """`Best` lines name no rank, and are numbered as they come."""

    @property
    def name(self) -> str:
        return f"{self.phase.replace('round_trip', 'dispatch + combine')}{f' ({self.dtype})' * bool(self.dtype)}"

    def values(self, key: str) -> dict[int, float]:
        return {rank: figures[key] for rank, figures in self.by_rank.items() if key in figures}

    def mean(self, key: str) -> float | None:
        return fmean(values.values()) if (values := self.values(key)) else None


@dataclass
class Benchmark:
    """Takes a log's lines one by one."""

    test: str = ""
    """low_latency, intranode, internode, elastic or engram; empty while there is no result."""
    settings: dict[str, int] = field(default_factory=dict)
    series: dict[tuple[str, str], Series] = field(default_factory=dict)
    layout_us: float | None = None
    last_result: Line | None = None
    notes: list[str] = field(default_factory=list)
    conflict: str = ""
    """Why the results are not of one run."""
    _dispatch_dtype: str = ""

    @property
    def ranks(self) -> list[int]:
        """Those that printed a result, where the test names them."""
        named = self.test not in ("intranode", "internode")
        return sorted({rank for series in self.series.values() for rank in series.by_rank if named})

    def take(self, line: Line) -> None:
        text = line.text
        for pattern in _SETTINGS:
            for found in pattern.finditer(text):
                self._set(line, **{key: int(value) for key, value in found.groupdict().items() if value})
        if layout := _LAYOUT.search(text):
            self.layout_us = 1000 * float(layout[1])
        if case := _USES_FP8.search(text):
            self._dispatch_dtype = "bf16" if case[1] in ("0", "False") else "fp8"
        if started := len(_RESULT_START.findall(text)):
            results = [(kind, found) for kind, pattern in _RESULTS.items() for found in pattern.finditer(text)]
            for kind, found in results:
                getattr(self, f"_{kind}")(line, *found.groups())
            if started > len(results):
                self._note(f"{line.where}: a result is cut short, and left out")

    def check(self) -> None:
        """Raises `InputError` unless the results are of one run."""
        if self.conflict:
            raise InputError(f"{self.conflict}; keep the output of one run")

    def _note(self, note: str) -> None:
        if len(self.notes) < _MAX_NOTES:
            self.notes.append(note)

    def _set(self, line: Line, **settings: int) -> None:
        for key, value in settings.items():
            if self.settings.setdefault(key, value) != value:
                self.conflict = self.conflict or f"{line.where}: {key} is {value} here, and {self.settings[key]} before"

    def _add(self, line: Line, test: str, phase: str, dtype: str, rank: str | None, **figures: str | None) -> None:
        numbers = {key: float(value) for key, value in figures.items() if value is not None}
        if self.test not in ("", test):
            self.conflict = self.conflict or f"{line.where}: a result of the {test} test follows one of {self.test}"
        elif int(rank or 0) >= self.settings.get("ep", MAX_RANKS):
            self.conflict = self.conflict or f"{line.where}: there is no rank {rank}"
        elif 0 in (numbers.get("time_us"), numbers.get("kernel_us")):
            self._note(f"{line.where}: a time of zero, which is left out")
        elif (phase, dtype) in self.series or len(self.series) < 64:
            self.test, self.last_result = test, line
            series = self.series.setdefault((phase, dtype), Series(phase, dtype, line))
            known = series.by_rank.setdefault(int(rank or min(len(series.by_rank), MAX_RANKS)), {})
            # V2 prints once for each of its cases.
            is_again = test == "low_latency" and any(known.get(key, value) != value for key, value in numbers.items())
            if is_again and not any(note.endswith(_REPEATED) for note in self.notes):
                self._note(f"{line.where}: rank {rank} {_REPEATED}")
            known.update(numbers)

    def _round_trip(self, line: Line, rank: str, gbytes_s: str, mean: str, least: str, most: str) -> None:
        if float(least) <= float(mean) <= float(most):
            self._add(line, "low_latency", "round_trip", "", rank, time_us=mean, gbytes_s=gbytes_s)
        else:
            self._note(f"{line.where}: avg_t is not between min_t and max_t, so the result is left out")

    def _kernels(self, line: Line, rank: str, *figures: str) -> None:
        for phase, (gbytes_s, time_us) in (("dispatch", figures[:2]), ("combine", figures[2:])):
            self._add(line, "low_latency", phase, "", rank, kernel_us=time_us, gbytes_s=gbytes_s)

    def _halves(self, line: Line, rank: str, *figures: str | None) -> None:
        for phase, (_, first, second) in (("dispatch", figures[:3]), ("combine", figures[3:])):
            times = {"send_us": first, "recv_us": second} if second else {"send_and_recv_us": first}
            self._add(line, "low_latency", phase, "", rank, **times)

    def _best(self, line: Line, phase: str, dtype: str | None, sms: str, *figures: str | None) -> None:
        nvl_chunk, rdma_chunk, notify, kernel, old_kernel, old_notify, rdma, nvl, call = figures
        if not float(nvl or 0) or (rdma_chunk and not float(rdma or 0)):
            self._note(f"{line.where}: a bandwidth is missing or zero, so the result is left out")
            return
        self._set(line, sms=int(sms))
        self._add(
            line,
            "internode" if rdma else "intranode",
            phase,
            (dtype or "").lower(),
            None,
            time_us=call,
            kernel_us=kernel or old_kernel,
            notify_us=notify or old_notify,
            rdma_gbytes_s=rdma,
            nvl_gbytes_s=nvl,
            nvl_chunk=nvl_chunk if (nvl_chunk or "").isdecimal() else None,
            rdma_chunk=rdma_chunk if (rdma_chunk or "").isdecimal() else None,
        )

    def _elastic(self, line: Line, rank: str, ep: str, phase: str, *figures: str) -> None:
        scaleout, scaleup, kernel, size_bytes, _, epilogue = figures
        if (
            abs(float(scaleup) * float(kernel) * 1000 - float(size_bytes))
            > 1000 * float(kernel) + float(size_bytes) / 10
        ):
            self._note(f"{line.where}: its bandwidth and time do not give its bytes, so the result is left out")
            return
        self._set(line, ep=int(ep))
        dtype = self._dispatch_dtype if phase.endswith("dispatch") else ""
        rates = {"so_gbytes_s": scaleout, "su_gbytes_s": scaleup}
        self._add(
            line, "elastic", " ".join(phase.split()), dtype, rank, kernel_us=kernel, epilogue_us=epilogue, **rates
        )

    def _engram(self, line: Line, rank: str, ep: str, issue: str, wait: str, gbytes_s: str, *rest: str) -> None:
        size_mib, _, entry_bytes = rest
        self._set(line, ep=int(ep), entry_bytes=int(entry_bytes))
        time_us = str(float(issue) + float(wait))
        times = {"time_us": time_us, "issue_us": issue, "wait_us": wait}
        self._add(line, "engram", "engram", "", rank, gbytes_s=gbytes_s, size_mib=size_mib, **times)


def read_benchmark(paths: Sequence[Path]) -> Benchmark:
    """The logs of one run's nodes. Raises `InputError`."""
    benchmark = Benchmark()
    for path in paths:
        for line in lines_with(path, NEEDLES):
            benchmark.take(line)
    benchmark.check()
    return benchmark
