"""One pass over the logs, which keeps the first line and the count of each kind of sign."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epsim import libraries
from epsim.diagnose import waits
from epsim.diagnose.signatures import Signatures
from epsim.diagnose.symptoms import SYMPTOMS, Symptom
from epsim.diagnose.waits import Waits
from epsim.libraries.rules import Rule
from epsim.readers import benchmark_log
from epsim.readers.benchmark_log import Benchmark
from epsim.readers.logs import Line, lines_with

_ERROR = re.compile(
    r"\b\w*(?:Error|Exception)(?::| *$)|Traceback \(most|Assertion failed|Segmentation fault|non-zero status"
    r"|srun: error|terminated with|Exited with exit code|CANCELLED|\[Error\]|error encountered|\bKilled\b"
)
_ERROR_NEEDLES = (
    *("error", "exception", "traceback", "assertion", "segmentation", "non-zero"),
    *("terminated", "killed", "cancelled", "exited"),
)
_LIBRARY = re.compile(r"deep_?ep|hybrid_?ep", re.IGNORECASE)
_NVSHMEM_VERSION = re.compile(r"NVSHMEM v(\d{1,3}\.\d{1,3}\.\d{1,3})")
_SKIPS_DUMP = re.compile(r"GIN/GDAKI.*\bmcst=0")
_SHOWN_CHARS = 300


@dataclass
class Sighting:
    first: Line
    order: int
    count: int = 1
    is_distinctive: bool = True
    is_outlived: bool = False
    """A benchmark printed a result after it."""

    @property
    def text(self) -> str:
        return self.first.text


@dataclass
class Scan:
    benchmark: Benchmark = field(default_factory=Benchmark)
    waits: Waits = field(default_factory=Waits)
    rules: dict[Rule[Any], Sighting] = field(default_factory=dict)
    symptoms: dict[Symptom, Sighting] = field(default_factory=dict)
    others: dict[str, Sighting] = field(default_factory=dict)
    """Under "timeout", "counters" (printed beside one), "error" (not a known one), "traceback" and "skips dump"."""
    nvshmem: str | None = None
    names_a_library: bool = False
    _seen: int = 0

    @property
    def timeout(self) -> Sighting | None:
        return self.others.get("timeout") or self.others.get("counters")

    @property
    def error(self) -> Sighting | None:
        """The first error of no known kind, unless a benchmark went on after it."""
        sightings = (self.others.get(key) for key in ("error", "traceback"))
        return next((seen for seen in sightings if seen and not seen.is_outlived), None)

    def take(self, line: Line, signatures: Signatures) -> None:
        text, before = line.text, self._seen
        self.benchmark.take(line)
        if self.benchmark.last_result is line:
            for sighting in (*self.rules.values(), *self.symptoms.values(), *self.others.values()):
                sighting.is_outlived = True
        self.names_a_library = self.names_a_library or bool(_LIBRARY.search(text))
        if version := _NVSHMEM_VERSION.search(text):
            self.nvshmem = version[1]
        if hint := _SKIPS_DUMP.search(text):
            self._see(self.others, "skips dump", line, hint.start())
        if timeout := waits.TIMEOUT.search(text):
            self.waits.take(text)
            self._see(self.others, "counters" if timeout[0].startswith("Global") else "timeout", line, timeout.start())
            return
        for match in signatures.matches(text):
            self._see(
                self.rules, match.rule, line, text.find(match.rule.text[:12])
            ).is_distinctive = match.is_distinctive
        for symptom in SYMPTOMS:
            if starts := [text.find(needle) for needle in symptom.texts if needle in text]:
                self._see(self.symptoms, symptom, line, starts[0])
        if "Watchdog caught" in text:
            self.waits.take_launcher_rank(text)
        is_weak = all(not match.is_distinctive for match in signatures.matches(text))
        if (self._seen == before or (is_weak and signatures.matches(text))) and (error := _ERROR.search(text)):
            self._see(self.others, "traceback" if "Traceback" in text else "error", line, error.start())

    def _see(self, seen: dict[Any, Sighting], key: object, line: Line, position: int) -> Sighting:
        self._seen += 1
        if key in seen:
            seen[key].count += 1
            seen[key].is_outlived = False
        else:
            start = max(min(position - _SHOWN_CHARS // 2, len(line.text) - _SHOWN_CHARS), 0)
            shown = "... " * bool(start) + line.text[start : start + _SHOWN_CHARS].strip()
            seen[key] = Sighting(Line(line.path, line.number, shown), self._seen)
        return seen[key]


def scan(paths: Sequence[Path], *, library: str | None = None, ep: int | None = None) -> Scan:
    """Raises `InputError`."""
    signatures = Signatures([library] if library else libraries.names())
    needles = {*signatures.needles, *benchmark_log.NEEDLES, *waits.NEEDLES, *_ERROR_NEEDLES}
    needles |= {"deep_ep", "deepep", "hybrid_ep", "NVSHMEM v", "mcst="} | {t for s in SYMPTOMS for t in s.texts}
    found = Scan(waits=Waits(ep=ep))
    for path in paths:
        for line in lines_with(path, needles):
            found.take(line, signatures)
    settings = found.benchmark.settings
    found.waits.settle(settings.get("scaleout_ranks"), settings.get("scaleup_ranks"))
    return found
