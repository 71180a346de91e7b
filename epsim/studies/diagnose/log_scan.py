"""One pass over the logs, which keeps the first line and the count of each kind of sign."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epsim import libraries
from epsim.inputs.readers import benchmark_log
from epsim.inputs.readers.benchmark_log import Benchmark
from epsim.inputs.readers.log_lines import Line, lines_with
from epsim.libraries.rule import Rule
from epsim.studies.diagnose import waiting_ranks
from epsim.studies.diagnose.diagnosis import Cause
from epsim.studies.diagnose.known_messages import SYMPTOMS, Symptom
from epsim.studies.diagnose.rule_signatures import Signatures
from epsim.studies.diagnose.waiting_ranks import Waits

_OWN_ERROR = re.compile(
    r"(?:Error|Exception)(?::| *$)|Assertion failed|Segmentation fault|core dumped|oom[_-]kill|\bKilled\b"
    r"|terminate called|Fatal Python error|\[Error\]|error encountered"
)
_RELAYED_ERROR = re.compile(
    r"ChildFailedError|Process\w+Exception|DistBackendError|Traceback \(most|non-zero status|srun: error"
    r"|terminated with|Exited with exit code|CANCELLED"
)
"""These say only that something else failed."""
_ERROR_NEEDLES = frozenset(
    {"error", "exception", "traceback", "assertion", "segmentation", "non-zero", "core dumped"}
    | {"terminate", "kill", "cancelled", "exited"}
)
_SYMPTOM_OF = {text: symptom for symptom in SYMPTOMS for text in symptom.texts}
_LIBRARY_FILE = re.compile(r"(?:deep|hybrid)_?ep[/\\.]\w", re.IGNORECASE)
_LIBRARY_NEEDLES = frozenset(f"{name}{end}" for name in ("deep_ep", "deepep", "hybrid_ep") for end in "/\\.")
_FRAME_LINES = 8
"""From a traceback's last frame to its error, with other ranks' lines between."""
_LEAD_LINES = 200
"""A server survives many errors, so only one this shortly before a timeout is taken to have led to it."""
_NVSHMEM_VERSION = re.compile(r"NVSHMEM v(\d{1,3}\.\d{1,3}\.\d{1,3})")
_SKIPS_DUMP = re.compile(r"GIN/GDAKI.*\bmcst=0")
_SHOWN_CHARS = 300


@dataclass
class Sighting:
    first: Line
    order: int
    count: int = 1
    is_outlived: bool = False
    """A benchmark printed a result after it."""

    @property
    def text(self) -> str:
        return self.first.text

    def cause(self, **keys: Any) -> Cause:
        """One that rests on this line."""
        return Cause(signature=self.text, where=self.first.where, **keys)


@dataclass
class Scan:
    benchmark: Benchmark = field(default_factory=Benchmark)
    waits: Waits = field(default_factory=Waits)
    rules: dict[Rule[Any], Sighting] = field(default_factory=dict)
    doubtful_rules: dict[Rule[Any], Sighting] = field(default_factory=dict)
    """Any program might print their text, and nothing near it is the library's."""
    symptoms: dict[Symptom, Sighting] = field(default_factory=dict)
    others: dict[str, Sighting] = field(default_factory=dict)
    """Under "timeout", "counters" (printed beside one), "error" and "relayed" (of no known kind), and "skips dump"."""
    errors_by_rank: dict[int, Sighting] = field(default_factory=dict)
    leading_error: Sighting | None = None
    """An error of no known kind that a log has just before its first timeout or echo, or instead of any."""
    nvshmem: str | None = None
    _seen: int = 0
    _library_line: int | None = None
    _last_error: Sighting | None = None
    _has_followed: bool = False

    @property
    def timeout(self) -> Sighting | None:
        return self.others.get("timeout") or self.others.get("counters")

    @property
    def error(self) -> Sighting | None:
        """The first error of no known kind, unless a benchmark went on after it."""
        sightings = (self.others.get(key) for key in ("error", "relayed"))
        return next((seen for seen in sightings if seen and not seen.is_outlived), None)

    def read(self, lines: Iterable[Line], signatures: Signatures) -> None:
        """One log's lines."""
        self._library_line, self._last_error, self._has_followed = None, None, False
        for line in lines:
            self._take_context(line)
            if not (self._take_timeout(line) or self._take_known(line, signatures)) and line.needles & _ERROR_NEEDLES:
                self._take_error(line)
        if not self._has_followed:
            self.leading_error = self.leading_error or self._last_error

    def _take_context(self, line: Line) -> None:
        if line.needles & benchmark_log.NEEDLES:
            self.benchmark.take(line)
            if self.benchmark.last_result is line:
                self._last_error = None
                for sighting in (*self.rules.values(), *self.symptoms.values(), *self.others.values()):
                    sighting.is_outlived = True
        if line.needles & _LIBRARY_NEEDLES and _LIBRARY_FILE.search(line.text):
            self._library_line = line.number
        if version := _NVSHMEM_VERSION.search(line.text):
            self.nvshmem = version[1]
        if hint := _SKIPS_DUMP.search(line.text):
            self._see(self.others, "skips dump", line, hint.start())

    def _take_timeout(self, line: Line) -> bool:
        if not (line.needles & waiting_ranks.NEEDLES and (timeout := waiting_ranks.TIMEOUT.search(line.text))):
            return False
        self.waits.take(line.text)
        self._see(self.others, "counters" if timeout[0].startswith("Global") else "timeout", line, timeout.start())
        self._follow(line)
        return True

    def _take_known(self, line: Line, signatures: Signatures) -> bool:
        is_known = False
        in_library = self._library_line is not None and line.number - self._library_line <= _FRAME_LINES
        for match in signatures.matches(line.text) if line.needles & signatures.needles else ():
            is_sure = match.is_distinctive or in_library
            is_known |= is_sure
            self._see(
                self.rules if is_sure else self.doubtful_rules, match.rule, line, line.text.find(match.rule.text[:12])
            )
        starts = {
            _SYMPTOM_OF[text]: start
            for text in sorted(line.needles & _SYMPTOM_OF.keys())
            if (start := line.text.find(text)) >= 0
        }
        for symptom in sorted(starts, key=SYMPTOMS.index):
            self._see(self.symptoms, symptom, line, starts[symptom])
            if symptom.role == "echo":
                self._follow(line)
        if "Watchdog caught" in line.text:
            self.waits.take_launcher_rank(line.text)
        return is_known or bool(starts)

    def _take_error(self, line: Line) -> None:
        if error := _RELAYED_ERROR.search(line.text):
            self._see(self.others, "relayed", line, error.start())
        elif error := _OWN_ERROR.search(line.text):
            self._see(self.others, "error", line, error.start())
            self._last_error = Sighting(_excerpt(line, error.start()), self._seen)
            for rank in waiting_ranks.launcher_ranks(line.text):
                self.errors_by_rank[rank] = self._last_error

    def _follow(self, line: Line) -> None:
        """`line` is of a kind that follows from a failure."""
        error = self._last_error
        if error and not self._has_followed and line.number - error.first.number <= _LEAD_LINES:
            self.leading_error = self.leading_error or error
        self._has_followed = True

    def _see(self, seen: dict[Any, Sighting], key: object, line: Line, position: int) -> None:
        self._seen += 1
        if key in seen:
            seen[key].count += 1
            seen[key].is_outlived = False
        else:
            seen[key] = Sighting(_excerpt(line, position), self._seen)


def _excerpt(line: Line, position: int) -> Line:
    start = max(min(position - _SHOWN_CHARS // 2, len(line.text) - _SHOWN_CHARS), 0)
    return Line(line.path, line.number, "... " * bool(start) + line.text[start : start + _SHOWN_CHARS].strip())


def scan(paths: Sequence[Path], *, library: str | None = None, ep: int | None = None) -> Scan:
    """Raises `InputError`."""
    signatures = Signatures([library] if library else libraries.names())
    needles = {*signatures.needles, *benchmark_log.NEEDLES, *waiting_ranks.NEEDLES, *_ERROR_NEEDLES}
    needles |= {*_LIBRARY_NEEDLES, *_SYMPTOM_OF, "NVSHMEM v", "mcst="}
    found = Scan(waits=Waits(ep=ep))
    for path in paths:
        found.read(lines_with(path, needles), signatures)
    settings = found.benchmark.settings
    found.waits.settle(settings.get("scaleout_ranks"), settings.get("scaleup_ranks"))
    return found
