"""What-ifs: a scenario with some of its keys varied, and each setting beside the first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario
from epsim.formats.validation import error_context
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.studies.run_summary import RunSummary
from epsim.studies.simulation_pool import SimulationPool

Axes = Mapping[str, Sequence[object]]
"""The values to try, by dotted key. None leaves the key unstated."""
Settings = dict[str, object]

MAX_POINTS = 100_000
CASE = "case"


@dataclass(frozen=True, kw_only=True)
class Grid:
    vary: Axes
    """Compared with one another. The first values are the baseline."""
    by: Axes = field(default_factory=dict)
    """Each combination is a comparison of its own, as prefill and decode are."""
    over: Axes = field(default_factory=dict)
    """Summed up as the median and the worst, as seeds are."""
    each: bool = False
    """Change one key of `vary` at a time, and not all in every combination."""

    def __post_init__(self) -> None:
        keys = [*self.vary, *self.by, *self.over]
        if not keys:
            raise InputError("there is nothing to sweep. Give --vary KEY=A,B, such as cluster.nic_gbit=400,200")
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{twice[0]} is swept twice")
        lengths = [len(values) for values in self.vary.values()]
        variants = 1 + sum(lengths) - len(lengths) if self.each else math.prod(lengths)
        if (size := variants * math.prod(map(len, (*self.by.values(), *self.over.values())))) > MAX_POINTS:
            raise InputError(f"this sweep has {size:,} points, and the limit is {MAX_POINTS:,}")

    def variants(self) -> list[Settings]:
        if not self.each:
            return _combinations(self.vary)
        first = {key: values[0] for key, values in self.vary.items()}
        return [first, *(first | {key: value} for key, values in self.vary.items() for value in values[1:])]


@dataclass(frozen=True, eq=False)
class Variant:
    group: Settings
    settings: Settings
    job: AnyJob
    samples: list[tuple[Settings, RunSummary]]
    """One for each combination of `over`, from the fastest to the slowest, and then those that fail."""

    @property
    def point(self) -> RunSummary:
        """The median, or the slower of the middle two."""
        return self.samples[len(self.samples) // 2][1]

    @property
    def worst(self) -> RunSummary:
        return self.samples[-1][1]


@dataclass(frozen=True)
class Sweep:
    scenario: Scenario
    grid: Grid
    groups: list[list[Variant]]
    """Each starts with its baseline."""

    def as_json(self) -> dict[str, Any]:
        return {"format": 1, "rows": [_document(variant, group[0]) for group in self.groups for variant in group]}


def run_sweep(scenario: Scenario, grid: Grid, simulator: SimulationPool) -> Sweep:
    """A scenario's cases are compared apart. Every point is resolved before the first is simulated."""
    variants, samples = grid.variants(), _combinations(grid.over)
    rows = [
        (({CASE: name} if name else {}) | group, variant, [_job(case, group | variant | each) for each in samples])
        for name, case in (scenario.cases() or {"": scenario}).items()
        for group in _combinations(grid.by)
        for variant in variants
    ]
    points = iter(simulator.run([job for _, _, jobs in rows for job in jobs]))
    found = [
        Variant(group, variant, jobs[0], sorted(((each, next(points)) for each in samples), key=_slowness))
        for group, variant, jobs in rows
    ]
    return Sweep(scenario, grid, [found[at : at + len(variants)] for at in range(0, len(found), len(variants))])


def slowdown(point: RunSummary, baseline: RunSummary) -> float | None:
    return point.time_us.value / baseline.time_us.value if point.time_us and baseline.time_us else None


def _combinations(axes: Axes) -> list[Settings]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _job(scenario: Scenario, settings: Settings) -> AnyJob:
    # A library's option has no None to stand for its default, so there the key is left out.
    stated = {key: value for key, value in settings.items() if value is not None or key.count(".") < 2}
    with error_context(", ".join(f"{key}={value}" for key, value in settings.items())):
        return resolve(scenario.override(stated))


def _slowness(sample: tuple[Settings, RunSummary]) -> float:
    time_us = sample[1].time_us
    return time_us.value if time_us else math.inf


def _document(variant: Variant, baseline: Variant) -> dict[str, Any]:
    point, worst = variant.point, variant.worst
    return {
        "settings": variant.group | variant.settings,
        "total_us": point.time_us and point.time_us.value,
        "total_range_us": point.time_us and point.time_us[1:],
        "slowdown": slowdown(point, baseline.point),
        "worst_us": worst.time_us and worst.time_us.value,
        "worst_slowdown": slowdown(worst, baseline.point),
        "limit": point.limit,
        "num_sms": point.num_sms,
        "max_over_mean_load": point.max_over_mean_load,
        "samples": [
            {"settings": settings, "outcome": each.result.outcome, "total_us": each.time_us and each.time_us.value}
            for settings, each in variant.samples
            if settings
        ],
    } | point.result.model_dump(mode="json")
