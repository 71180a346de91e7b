"""The types with which a library describes its benchmark scripts: what they print, and which scenario they run.

`epsim inspect`, `epsim diagnose` and `epsim calibrate` read a benchmark's log through these. Every pattern is a regular
expression in a string, which is compiled only when a log is read.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from epsim.job.job import AnyJob

INT, FLOAT = r"(\d{1,9})", r"(\d{1,12}(?:\.\d+)?)"
"""Groups for a number in a pattern. Their length is limited, so that a garbled line cannot give a huge value."""
WORKLOAD_SIZES = ("ep", "tokens", "hidden", "experts", "topk")
"""The settings of a log that are also keys of a scenario's workload."""

ScenarioKeys = Mapping[str, Any]
"""Values of a scenario by dotted key, such as {"workload.ep": 16}."""


@dataclass
class ResultSeries:
    """The results of one phase and data type, from each rank that printed them."""

    phase: str
    """The name of a call, such as "dispatch", or "round_trip" for all calls together. A variant of a call has one more
    word before it, as in "cached dispatch"."""
    dtype: str
    where: str
    """The file and line number of the first result."""
    first_line: str
    by_rank: dict[int, dict[str, float]] = field(default_factory=dict)
    """Each rank's latest metrics. Results that name no rank are numbered in the order in which they come."""

    @property
    def name(self) -> str:
        phase = self.phase.replace("round_trip", "dispatch + combine")
        return f"{phase} ({self.dtype})" if self.dtype else phase

    def values(self, metric: str) -> dict[int, float]:
        """Returns the metric by rank, for the ranks that printed it."""
        return {rank: metrics[metric] for rank, metrics in self.by_rank.items() if metric in metrics}

    def mean(self, metric: str) -> float | None:
        values = self.values(metric).values()
        return math.fsum(values) / len(values) if values else None


@dataclass
class BenchmarkOutput:
    """What the logs of one benchmark run state."""

    script: "BenchmarkScript | None" = None
    """The script that printed the results, or None if there are none."""
    settings: dict[str, int] = field(default_factory=dict)
    """epsim itself uses `WORKLOAD_SIZES`, "sms" (the library's `num_sms` option), "scaleout_ranks" and "scaleup_ranks".
    Any other setting is for the script's own `infer_scenario`."""
    series: dict[tuple[str, str], ResultSeries] = field(default_factory=dict)
    """The results by phase and data type."""

    @property
    def ranks(self) -> list[int]:
        """The ranks that printed a result. It is empty if the script's results name no rank."""
        if not (self.script and self.script.prints_rank):
            return []
        return sorted({rank for series in self.series.values() for rank in series.by_rank})


class InferredScenario(NamedTuple):
    """What a script adds to the scenario keys that the log's settings and the user give."""

    implied: ScenarioKeys = {}
    """Values that follow from the log for certain. They replace the user's, with a note."""
    defaults: ScenarioKeys = {}
    """Values for the keys that nothing else gives. The diagnosis lists those that it uses as assumed."""
    hard_coded: ScenarioKeys = {}
    """Values that the script always runs with. They replace the user's, and are not reported."""
    notes: Sequence[str] = ()
    contradictions: Sequence[str] = ()
    """Sentences that say how the log's figures disagree with the scenario."""


class BenchmarkScript(NamedTuple):
    """One benchmark program of a library."""

    name: str
    """What `epsim inspect` reports as the test."""
    mode: str
    """The `workload.mode` that it runs."""
    infer_scenario: Callable[[BenchmarkOutput, ScenarioKeys], InferredScenario]
    """Takes the log's contents, and the keys that the log's settings and the user give."""
    prints_rank: bool = True
    prints_once: bool = False
    """Whether a rank prints each result only once, so that a repeated result suggests a second run."""
    can_calibrate: bool = True
    """Whether the simulation of this script has constants that `epsim calibrate` can fit."""
    implied_time_us: Callable[[ResultSeries, AnyJob], float | None] | None = None
    """Derives the time of a result that has only a bandwidth. It returns None if the job does not determine one."""


class ParsedResult(NamedTuple):
    """One rank's result for one phase, with its numbers as they were printed."""

    script: BenchmarkScript
    phase: str
    rank: str | None
    metrics: Mapping[str, str | None]
    """A diagnosis judges "time_us" (the whole call) or "kernel_us" (its main kernel), "notify_us" (what precedes that
    kernel), and the keys of `BenchmarkFormat.bandwidth_units`. Other metrics are only shown, and None is left out."""
    dtype: str | None = ""
    """The data type that was dispatched. None means the type that the latest `BenchmarkFormat.fp8_line` gave."""
    settings: Mapping[str, int] = {}
    """The settings that the result's line also states."""


class InconsistentResultError(Exception):
    """Raised by a result's parser if the numbers cannot be right, as when the output of two ranks is interleaved."""


@dataclass(frozen=True, kw_only=True)
class BenchmarkFormat:
    """The lines that one library's benchmark scripts print.

    The output of several ranks may be joined on one line, so every pattern is searched for anywhere in a line.
    """

    keywords: Sequence[str]
    """Every line of interest contains one of these. They are compared without digits, spaces or letter case."""
    results: Mapping[str, Callable[..., Sequence[ParsedResult]]]
    """Maps the pattern of a whole result to a parser, which takes the pattern's groups as its arguments. A space in
    the pattern matches any run of white space."""
    result_start: str
    """A pattern for the start of any result. If the rest of a result does not follow, it is reported as cut short."""
    settings: Sequence[str] = ()
    """Patterns for the lines that state settings. In them, `<name>` matches the integer value of that setting."""
    bandwidth_units: Mapping[str, str] = field(default_factory=dict)
    """The label of each metric that is a bandwidth. A diagnosis shows the predicted time in these units too."""
    fp8_line: str = ""
    """A pattern whose group says whether the results that follow dispatch FP8. "0" and "False" mean BF16."""
    layout_ms_line: str = ""
    """A pattern whose group is the time of the kernel that computes the dispatch layout, in milliseconds."""
    option_columns: Mapping[str, str] = field(default_factory=dict)
    """Maps a column of a table of measurements to the library's option that fills it."""
    tuned_options: Callable[[str, int, int, int], Mapping[str, object]] | None = None
    """Estimates the options that the scripts' sweeps find best, from the mode, EP size, tokens and number of SMs."""
    slowdown_fixes: Mapping[str, str] = field(default_factory=dict)
    """The library's own fix for a cause of slowness, by the cause's id. It replaces the general one."""
