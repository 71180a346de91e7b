"""The result of `epsim diagnose`. The names of the fields are the keys of its JSON output."""

from typing import Any, Literal

from epsim.formats.result import Finding, FrozenModel

Verdict = Literal["healthy", "slow", "failed", "warnings", "unknown"]


class Cause(Finding):
    """A possible cause of a failure or of slowness. Its `signature` is the line of the log that suggests it."""

    where: str = ""
    """The file and number of that line."""
    check: str = ""
    """How the user can tell this cause from the others."""
    meaning: str = ""
    """What the line itself says, if this is one of its possible causes."""
    supported_by: tuple[str, ...] = ()
    """The evidence for this cause of a failure."""
    weakened_by: tuple[str, ...] = ()
    """The evidence that makes it less likely."""
    misfit: float | None = None
    """For a slow benchmark, the root-mean-square relative error between the log and a simulation of this cause."""


class RuledOutCause(FrozenModel):
    """A cause that could explain a line, but that the evidence contradicts."""

    id: str
    message: str
    reason: str


class ComparedFigure(FrozenModel):
    """A time or bandwidth that a benchmark printed, beside the prediction and its range in the same unit."""

    name: str
    unit: str
    measured: float
    expected: float
    range: tuple[float, float]


class SecondaryError(FrozenModel):
    """A line that follows from a failure and does not explain it, with the number of lines of its kind."""

    where: str
    line: str
    count: int


class Diagnosis(FrozenModel):
    """What the logs of one run show."""

    format: Literal[1] = 1
    verdict: Verdict
    summary: str
    causes: tuple[Cause, ...] = ()
    """The possible causes, likeliest first."""
    tied_causes: tuple[str, ...] = ()
    """The ids of the leading causes of a failure, if the evidence cannot tell them apart."""
    warnings: tuple[Cause, ...] = ()
    """The lines that also appear in runs that work, and the errors that this run survived."""
    ruled_out: tuple[RuledOutCause, ...] = ()
    """The causes that the evidence contradicts."""
    echoes: tuple[SecondaryError, ...] = ()
    """The secondary errors."""
    silent_ranks: tuple[int, ...] = ()
    """The ranks that others seem to have waited for, and that reported no timeout themselves."""
    complaining_ranks: tuple[int, ...] = ()
    """The ranks that reported a timeout."""
    figures: tuple[ComparedFigure, ...] = ()
    evidence: str | None = None
    """How far the prediction can be trusted, as in a result."""
    assumed: dict[str, Any] = {}
    """The values that neither the log nor the scenario states, by dotted key."""
    notes: tuple[str, ...] = ()
