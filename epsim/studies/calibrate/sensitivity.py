"""How each row's predicted time depends on each constant, found by running the simulation.

Between changes of bottleneck, a time is linear in every *cost*: a constant in microseconds, or the inverse of a
rate or an efficiency. So one set of slopes stands in for the simulation over a wide range, and the fit can try
thousands of values for the price of a dozen runs a row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import numpy as np

from epsim import libraries
from epsim._util.arrays import Floats
from epsim.backends.sim.predict import run_protocol
from epsim.formats.calibration import Calibration
from epsim.inputs.readers.measurement_table import Measurement
from epsim.inputs.resolve import resolve
from epsim.job.constants import Constant
from epsim.studies.calibrate.row_scenarios import runs, scenario_of, time_of
from epsim.studies.parallel import parallel_map

_NUDGE = 1.1


@dataclass(frozen=True)
class Linearised:
    constants: dict[str, Constant]
    """Those that the rows use, by key."""
    values: Floats
    times_us: Floats
    slopes: Floats
    """Rows x constants: the time that a row gains when a cost doubles."""

    def times_at(self, values: Floats) -> Floats:
        costs = (values / self.values) ** np.array([constant.power for constant in self.constants.values()])
        return np.maximum(self.times_us + self.slopes @ (costs - 1), self.times_us / 10)


def linearise(rows: Sequence[Measurement], values: Mapping[str, float], description: str) -> Linearised:
    groups = runs(rows)
    work = [[rows[index] for index in group] for group in groups]
    answers = list(parallel_map(partial(_probe, dict(values)), work, description))
    constants = dict(sorted({key: constant for used, _, _ in answers for key, constant in used.items()}.items()))
    column = {key: index for index, key in enumerate(constants)}
    times_us, slopes = np.zeros(len(rows)), np.zeros((len(rows), len(constants)))
    for group, (_, own_times_us, own_slopes) in zip(groups, answers, strict=True):
        times_us[group] = own_times_us
        for key, slope in own_slopes.items():
            slopes[group, column[key]] = slope
    at = np.array([values.get(key, constant.initial) for key, constant in constants.items()])
    return Linearised(constants, at, times_us, slopes)


def _probe(values: dict[str, float], rows: list[Measurement]) -> tuple[dict[str, Constant], Floats, dict[str, Floats]]:
    job = resolve(scenario_of(rows[0]))
    library = libraries.find(job.stack.library)

    def times_us(changes: dict[str, float]) -> tuple[Floats, dict[str, Constant]]:
        changed = replace(job, calibration=Calibration.model_construct(constants=values | changes))
        phases = run_protocol(changed, library, audit=False).phases
        return np.array([time_of(row, phases) for row in rows]), changed.constants_used

    base_us, used = times_us({})
    # A constant of dispatch and one of combine can be nudged in the same run.
    apart = all(row.phase != "round_trip" for row in rows)
    keys = {phase: [key for key in used if apart and f".{phase}." in key] for phase in ("dispatch", "combine")}
    nudges = [{key: ""} for key in used if key not in keys["dispatch"] + keys["combine"]]
    nudges += [
        {key: phase for key, phase in zip(pair, keys, strict=True) if key} for pair in zip_longest(*keys.values())
    ]
    slopes = {}
    for nudge in nudges:
        changes = {key: values.get(key, used[key].initial) * _NUDGE ** used[key].power for key in nudge}
        gain_us = (times_us(changes)[0] - base_us) / (_NUDGE - 1)
        for key, phase in nudge.items():
            slopes[key] = np.maximum(gain_us, 0) * [phase in ("", row.phase) for row in rows]
    return used, base_us, slopes


def constants_of(rows: Sequence[Measurement]) -> list[Constant]:
    """Those that the rows bear on."""
    used: dict[str, Constant] = {}
    for group in runs(rows):
        job = resolve(scenario_of(rows[group[0]]))
        run_protocol(job, libraries.find(job.stack.library), audit=False)
        used |= job.constants_used
    return [used[name] for name in sorted(used)]
