"""The result of one run, on either backend."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from epsim.formats.choice import Choice

Outcome = Literal["ok", "abort", "hang", "timeout", "corrupt"]
Evidence = Literal["calibrated", "extrapolated", "measured", "emulated"]
Severity = Literal["fatal", "warning", "info"]
ComparedAspect = Literal["outcome", "cause", "traffic", "time"]


class FrozenModel(BaseModel):
    """The base of epsim's outputs, which cannot be changed once they are made."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Finding(FrozenModel):
    """One thing that is wrong, or worth knowing, about a run."""

    id: str
    severity: Severity = "fatal"
    message: str
    signature: str = ""
    """The line that the user would see in a log. It is empty if the failure prints nothing."""
    fix: str = ""
    source: str = ""
    inferred: bool = False
    """Whether the finding was deduced from upstream source, and not confirmed by a report or a run."""


class Phase(FrozenModel):
    """The times of one call, such as dispatch. A call that did not finish has none."""

    time_us: float | None = None
    """The time of the whole call, on the slowest rank."""
    kernel_us: float | None = None
    """The time of the main kernel alone, on the slowest rank."""
    range_us: tuple[float, float] | None = None
    """The likely range of `time_us`: the error range of a prediction, or p10 to p90 of a measurement."""
    bottleneck: str | None = None
    """The link, memory or group of SMs that was busy for longest."""


class Result(FrozenModel):
    """The answer to one scenario. On a GPU, the outcome, phases and findings are what was observed."""

    format: Literal[1] = 1
    outcome: Outcome
    phases: dict[str, Phase] = {}
    evidence: Evidence
    evidence_notes: tuple[str, ...] = ()
    """How far to trust the times: why they are extrapolated, or what they were measured on."""
    buffer_bytes: int | None = None
    """The GPU memory that the library's buffers take on each rank."""
    findings: tuple[Finding, ...] = ()
    """If the run failed, the first finding is the cause."""
    filled_in: dict[str, Any] = {}
    """The values that were chosen for what the scenario left out, by dotted key."""
    seed: int | None = None
    """The seed of the schedule that gave this outcome, if a random one did."""
    choices: tuple[Choice, ...] | None = None
    """The choices that replay this outcome, if the scenario gave them or an exhaustive search found them."""
    schedules: int = 0
    """The number of schedules that were tried."""
    covers_every_order: bool = False
    """Whether an exhaustive search has covered every order of events, and none failed."""
    coverage: str = ""
    """The bounds of an exhaustive search that found no failure."""
    blocked: tuple[str, ...] = ()
    """In a simulated hang, a line for each blocked role: what it waits for, and who last changed that."""
    predicted: "Result | None" = None
    """In a GPU result, the simulator's result for the same job."""
    agrees: bool | None = None
    """In a GPU result, whether the observation is consistent with the prediction in everything that was compared."""
    compared: tuple[ComparedAspect, ...] = ()
    """What `agrees` covers."""
    disagreements: tuple[str, ...] = ()
    """Each way in which the observation and the prediction differ."""
    comparison_notes: tuple[str, ...] = ()
    """What the comparison does and does not show."""
    machine: dict[str, Any] = {}
    """In a GPU result, the machine that it ran on."""
    unmet: tuple[str, ...] = ()
    """In the command's JSON, each expectation of the scenario that the run did not meet."""

    @property
    def is_scheduled(self) -> bool:
        """Whether this is the outcome of one schedule, and not of the timed run."""
        return self.seed is not None or self.choices is not None


def first_fatal(findings: Iterable[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.severity == "fatal"), None)


def failure_cause(result: Result) -> str | None:
    """Returns the id of the finding that explains a failed run, or None if the run is ok."""
    return None if result.outcome == "ok" else result.findings[0].id
