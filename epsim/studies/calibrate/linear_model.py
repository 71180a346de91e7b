"""Measures how each row's predicted time depends on each constant, by finite differences of the simulation.

The *cost* of a constant is the constant itself if it is a time, and its inverse if it is a rate or an efficiency. While
the bottleneck stays the same, a predicted time is linear in every cost. One set of slopes therefore approximates the
simulation over a wide range, and the fit can try thousands of values after about a dozen simulations per row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from epsim import libraries
from epsim._util.arrays import Bools, Floats
from epsim.backends.sim.predict import run_protocol
from epsim.engine.world import World
from epsim.formats.calibration import Calibration
from epsim.inputs.readers.measurement_table import Measurement
from epsim.inputs.resolve import resolve
from epsim.job.time_model_constants import Constant
from epsim.studies.calibrate.row_scenarios import group_by_simulation, row_to_scenario, states_chunks, timer_reading_us
from epsim.studies.parallel import parallel_map

_PERTURBATION_FACTOR = 1.1
_MAX_DRIFT = 0.08
"""Slopes are measured again once the constants have changed this share of a row's time."""


@dataclass(frozen=True)
class LinearModel:
    """The rows' predicted times as a linear function of the constants' costs."""

    constants: dict[str, Constant]
    """The constants that the rows depend on, by key."""
    values: Floats
    """[num_constants] The values at which the slopes were measured."""
    times_us: Floats
    """[num_rows] The simulated times at those values."""
    slopes_us: Floats
    """[num_rows, num_constants] The increase in a row's time when a constant's cost doubles."""

    def predict_us(self, values: Floats) -> Floats:
        """Returns the approximate time of each row at other values of the constants."""
        # The lower limit keeps the times positive, since the fit takes their logarithms.
        return np.maximum(self.times_us + self.slopes_us @ (self._costs(values) - 1), self.times_us / 10)

    def log_slopes_us(self, values: Floats) -> Floats:
        """Returns the derivative of each row's time by the logarithm of each constant, at those values."""
        return self.slopes_us * (self._powers * self._costs(values))

    def select(self, rows: Bools) -> "LinearModel":
        return replace(self, times_us=self.times_us[rows], slopes_us=self.slopes_us[rows])

    def _costs(self, values: Floats) -> Floats:
        return (values / self.values) ** self._powers

    @cached_property
    def _powers(self) -> Floats:
        return np.array([float(constant.power) for constant in self.constants.values()])


class _RunSlopes(NamedTuple):
    """The part of a `LinearModel` for the rows that share one simulation."""

    constants: dict[str, Constant]
    values: dict[str, float]
    times_us: Floats
    slopes_us: dict[str, Floats]

    def costs(self, values: Mapping[str, float]) -> dict[str, float]:
        """Returns each constant's cost at `values`, as a multiple of its cost when the slopes were measured."""
        return {
            key: (values.get(key, constant.initial) / self.values[key]) ** constant.power
            for key, constant in self.constants.items()
        }

    def holds_at(self, values: Mapping[str, float]) -> bool:
        """Returns whether the values are so near that the bottlenecks are unlikely to have moved."""
        costs = self.costs(values)
        drift_us = sum(abs(costs[key] - 1) * slope_us for key, slope_us in self.slopes_us.items())
        rates = [cost for key, cost in costs.items() if self.constants[key].power < 0]
        return bool(np.all(drift_us < _MAX_DRIFT * self.times_us)) and max(rates, default=1) < 1 + 2 * _MAX_DRIFT


class SlopeCache:
    """The slopes of a table's rows. A row is simulated again only when the constants have moved far from its last."""

    def __init__(self, rows: Sequence[Measurement]) -> None:
        self._rows, self._groups = rows, group_by_simulation(rows)
        self._runs: dict[int, _RunSlopes] = {}

    def linearise(self, values: Mapping[str, float], description: str) -> LinearModel:
        """Returns the linear model of the rows around `values`. `description` labels the progress bar."""
        stale = [n for n in range(len(self._groups)) if not (n in self._runs and self._runs[n].holds_at(values))]
        tasks = [[self._rows[index] for index in self._groups[n]] for n in stale]
        self._runs |= zip(stale, parallel_map(partial(_measure_slopes, dict(values)), tasks, description), strict=True)
        constants = dict(
            sorted({key: each for run in self._runs.values() for key, each in run.constants.items()}.items())
        )
        column = {key: index for index, key in enumerate(constants)}
        times_us, slopes_us = np.zeros(len(self._rows)), np.zeros((len(self._rows), len(constants)))
        for number, run in self._runs.items():
            group, costs = self._groups[number], run.costs(values)
            times_us[group] = run.times_us
            for key, slope_us in run.slopes_us.items():
                times_us[group] += slope_us * (costs[key] - 1)
                slopes_us[group, column[key]] = slope_us * costs[key]
        current = np.array([values.get(key, constant.initial) for key, constant in constants.items()])
        return LinearModel(constants, current, times_us, slopes_us)


def _measure_slopes(values: dict[str, float], rows: list[Measurement]) -> _RunSlopes:
    job = resolve(row_to_scenario(rows[0]))
    library = libraries.find(job.stack.library)

    def simulate_with(changes: dict[str, float]) -> tuple[Floats, dict[str, Constant]]:
        changed = replace(job, calibration=Calibration.model_construct(constants=values | changes))
        world = World(changed)
        if states_chunks(rows[0]) and rows[0].phase != "round_trip":
            world.call_names = (rows[0].phase,)  # No row needs the other phase, and leaving it out halves the time.
        phases = run_protocol(changed, library, world, audit=False).phases
        return np.array([timer_reading_us(row, phases) for row in rows]), changed.constants_used

    base_us, used = simulate_with({})
    slopes_us = {}
    for phase_by_key in _plan_perturbations(list(used), rows):
        changes = {
            key: values.get(key, used[key].initial) * _PERTURBATION_FACTOR ** used[key].power for key in phase_by_key
        }
        increase_us = (simulate_with(changes)[0] - base_us) / (_PERTURBATION_FACTOR - 1)
        for key, phase in phase_by_key.items():
            is_affected = [phase in (None, row.phase) for row in rows]
            slopes_us[key] = np.where(is_affected, np.maximum(increase_us, 0), 0.0)
    return _RunSlopes(used, {key: values.get(key, each.initial) for key, each in used.items()}, base_us, slopes_us)


def _plan_perturbations(keys: list[str], rows: list[Measurement]) -> list[dict[str, str | None]]:
    """Returns the constants to perturb in each simulation, with the phase that each affects, or None for both.

    A constant of dispatch and a constant of combine share a simulation, unless a row times both phases together.
    """
    can_share = all(row.phase != "round_trip" for row in rows)
    by_phase = {phase: [key for key in keys if can_share and f".{phase}." in key] for phase in ("dispatch", "combine")}
    perturbations: list[dict[str, str | None]] = [
        {key: None} for key in keys if key not in by_phase["dispatch"] + by_phase["combine"]
    ]
    timed = {phase: own_keys for phase, own_keys in by_phase.items() if any(row.phase == phase for row in rows)}
    for pair in zip_longest(*timed.values()):
        perturbations.append({key: phase for key, phase in zip(pair, timed, strict=True) if key})
    return perturbations
