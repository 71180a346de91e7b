"""What a run answers, on either backend."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Outcome = Literal["ok", "abort", "hang", "timeout", "corrupt"]
Evidence = Literal["calibrated", "extrapolated", "measured", "emulated"]
Severity = Literal["fatal", "warning", "info"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Finding(_Record):
    """One thing that is wrong, or worth knowing, about a run."""

    id: str
    severity: Severity = "fatal"
    message: str
    signature: str = ""
    """The line that the user would see in a log; empty where the failure is silent."""
    fix: str = ""
    source: str = ""
    inferred: bool = False
    """Deduced from upstream source, and not confirmed by a report or a run."""


def first_fatal(findings: Iterable[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.severity == "fatal"), None)


class Phase(_Record):
    """One call, such as dispatch. A phase that did not finish has no times."""

    time_us: float | None = None
    """The whole call, on the slowest rank."""
    kernel_us: float | None = None
    """The main kernel alone, on the slowest rank."""
    range_us: tuple[float, float] | None = None
    """Where `time_us` is likely to lie: the error range of a prediction, or p10 to p90 of a measurement."""
    bottleneck: str | None = None
    """The link, memory or group of SMs that was busy for longest."""


class Result(_Record):
    """The outcome of one scenario. Findings come cause first."""

    format: Literal[1] = 1
    outcome: Outcome
    phases: dict[str, Phase] = {}
    evidence: Evidence
    evidence_notes: tuple[str, ...] = ()
    """How far to trust the times: why they are extrapolated, or what they were measured on."""
    buffer_bytes: int | None = None
    """GPU memory that the library's buffers take on each rank."""
    findings: tuple[Finding, ...] = ()
    filled_in: dict[str, Any] = {}
    """The values chosen for what the scenario left out, by dotted key."""
    seed: int | None = None
    """The schedule that gave this outcome; None for program order."""
    schedules: int = 0
    """How many were tried."""
    predicted: "Result | None" = None
    """Beside a measured result: the simulation of the same machine."""
    agrees: bool | None = None
    disagreements: tuple[str, ...] = ()
    """Each way in which the prediction and the measurement differ."""
    machine: dict[str, Any] = {}
    """What a measured result was measured on."""
    unmet: tuple[str, ...] = ()
    """From the command line: each way in which the run fell short of its `[expect]`."""
