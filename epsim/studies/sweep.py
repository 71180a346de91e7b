"""The study behind `epsim sweep`. It varies keys of a scenario, and compares each variant with a baseline."""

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

SweepAxes = Mapping[str, Sequence[object]]
"""The values to try for each dotted scenario key. The value None leaves the key unset."""
Overrides = dict[str, object]
"""One value for each of some dotted scenario keys."""

MAX_RUNS = 100_000


@dataclass(frozen=True, kw_only=True)
class SweepGrid:
    """The keys and values of a sweep. Each field is named after its flag.

    Raises InputError if there are no keys, if a key appears twice, or if the sweep has more than `MAX_RUNS` runs.
    """

    vary: SweepAxes
    """The keys whose values are compared with one another. Their first values form the baseline."""
    by: SweepAxes = field(default_factory=dict)
    """Each combination of these values gets its own comparison and baseline, as prefill and decode need."""
    over: SweepAxes = field(default_factory=dict)
    """The runs over these values, such as seeds, are reduced to their median and their worst."""
    each: bool = False
    """Whether to change one key of `vary` at a time, instead of trying every combination."""

    def __post_init__(self) -> None:
        keys = [*self.vary, *self.by, *self.over]
        if not keys:
            raise InputError("there is nothing to sweep. Give --vary KEY=A,B, such as cluster.nic_gbit=400,200")
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{repeated[0]} is swept twice. Give it to only one of --vary, --by and --over")
        lengths = [len(values) for values in self.vary.values()]
        num_variants = 1 + sum(lengths) - len(lengths) if self.each else math.prod(lengths)
        num_runs = num_variants * math.prod(map(len, (*self.by.values(), *self.over.values())))
        if num_runs > MAX_RUNS:
            raise InputError(f"this sweep has {num_runs:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values")

    def variant_settings(self) -> list[Overrides]:
        """Returns the values of the `vary` keys for each variant, with the baseline first."""
        if not self.each:
            return _combinations(self.vary)
        baseline = {key: values[0] for key, values in self.vary.items()}
        return [baseline, *(baseline | {key: value} for key, values in self.vary.items() for value in values[1:])]


@dataclass(frozen=True, eq=False)
class Variant:
    """One row of a sweep's table: one choice of the `vary` keys, with a run for each choice of the `over` keys."""

    group_settings: Overrides
    """The values of the `by` keys, and the name of the case if the scenario has cases."""
    settings: Overrides
    """The values of the `vary` keys."""
    job: AnyJob
    """The job for the first values of the `over` keys."""
    samples: list[tuple[Overrides, RunSummary]]
    """The values of the `over` keys with their runs, from the fastest to the slowest. Failed runs come last."""

    @property
    def median(self) -> RunSummary:
        """The median run. With an even number of runs, it is the slower of the middle two."""
        return self.samples[len(self.samples) // 2][1]

    @property
    def worst(self) -> RunSummary:
        """A failed run if there is one, and otherwise the slowest."""
        return self.samples[-1][1]


@dataclass(frozen=True)
class Sweep:
    """The results of a sweep."""

    scenario: Scenario
    grid: SweepGrid
    groups: list[list[Variant]]
    """One list for each case and each combination of the `by` keys. A list starts with its baseline."""

    @property
    def variants(self) -> list[Variant]:
        """The variants of all groups."""
        return [variant for group in self.groups for variant in group]

    def as_json(self) -> dict[str, Any]:
        return {"format": 1, "rows": [_json_row(variant, group[0]) for group in self.groups for variant in group]}


def run_sweep(scenario: Scenario, grid: SweepGrid, pool: SimulationPool) -> Sweep:
    """Simulates the whole grid. Each case of the scenario gets its own comparison.

    Every job is resolved before the first is simulated, so a bad value raises InputError at once.
    """
    variant_settings, sample_settings = grid.variant_settings(), _combinations(grid.over)
    rows = [
        (
            ({"case": name} if name else {}) | group,
            settings,
            [_resolve_job(case, group | settings | sample) for sample in sample_settings],
        )
        for name, case in (scenario.cases() or {"": scenario}).items()
        for group in _combinations(grid.by)
        for settings in variant_settings
    ]
    runs = iter(pool.run([job for _, _, jobs in rows for job in jobs]))
    variants = [
        Variant(group, settings, jobs[0], sorted(((each, next(runs)) for each in sample_settings), key=_sample_time_us))
        for group, settings, jobs in rows
    ]
    group_size = len(variant_settings)
    groups = [variants[start : start + group_size] for start in range(0, len(variants), group_size)]
    return Sweep(scenario, grid, groups)


def slowdown(run: RunSummary, baseline: RunSummary) -> float | None:
    """Returns the run's time divided by the baseline's, or None if either has no time."""
    return run.total_us.value / baseline.total_us.value if run.total_us and baseline.total_us else None


def _combinations(axes: SweepAxes) -> list[Overrides]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _resolve_job(scenario: Scenario, settings: Overrides) -> AnyJob:
    # A library's option, such as stack.options.num_sms, does not accept None. Leaving it out selects its default.
    overrides = {key: value for key, value in settings.items() if value is not None or key.count(".") < 2}
    with error_context(", ".join(f"{key}={value}" for key, value in settings.items())):
        return resolve(scenario.override(overrides))


def _sample_time_us(sample: tuple[Overrides, RunSummary]) -> float:
    total_us = sample[1].total_us
    return total_us.value if total_us else math.inf


def _json_row(variant: Variant, baseline: Variant) -> dict[str, Any]:
    median, worst = variant.median, variant.worst
    return {
        "settings": variant.group_settings | variant.settings,
        "total_us": median.total_us and median.total_us.value,
        "total_range_us": median.total_us and median.total_us[1:],
        "slowdown": slowdown(median, baseline.median),
        "worst_us": worst.total_us and worst.total_us.value,
        "worst_slowdown": slowdown(worst, baseline.median),
        "limit": median.bottleneck_kind,
        "num_sms": median.num_sms,
        "max_over_mean_load": median.max_over_mean_load,
        "samples": [
            {"settings": settings, "outcome": run.result.outcome, "total_us": run.total_us and run.total_us.value}
            for settings, run in variant.samples
            if settings
        ],
    } | median.result.model_dump(mode="json")
