"""What a diagnosis answers."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from epsim.formats.result import Finding


class Cause(Finding):
    """A finding whose `signature` is the line of the log that it rests on."""

    where: str = ""
    """That line's file and number."""
    check: str = ""
    """What tells this cause from the others."""
    misfit: float | None = None
    """For a slow benchmark, how far the simulation of this cause is from the log, as a share."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Comparison(_Record):
    """One figure of a benchmark, in that benchmark's own unit."""

    name: str
    unit: str
    measured: float
    expected: float
    range: tuple[float, float]


class Echo(_Record):
    """A line that follows from a failure, and does not explain it."""

    where: str
    line: str
    count: int


class Diagnosis(_Record):
    format: Literal[1] = 1
    verdict: Literal["healthy", "slow", "failed", "warnings", "unknown"]
    summary: str
    causes: tuple[Cause, ...] = ()
    """Likeliest first."""
    warnings: tuple[Cause, ...] = ()
    """Lines that also appear in runs that work."""
    echoes: tuple[Echo, ...] = ()
    silent_ranks: tuple[int, ...] = ()
    complaining_ranks: tuple[int, ...] = ()
    figures: tuple[Comparison, ...] = ()
    evidence: str | None = None
    assumed: dict[str, Any] = {}
    """What neither the log nor the scenario states, by dotted key."""
    notes: tuple[str, ...] = ()
