"""Fits how wide a range must be, to the errors of rows whose whole team, GPU or network was left out."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from epsim.backends.sim.evidence import judge_trust
from epsim.backends.sim.nearest_measurements import Nearness, cover_series, find_nearness
from epsim.formats.calibration import Coverage, RangeCheck, RangeModel
from epsim.studies.calibrate.prediction_errors import RowPrediction

FoldKey = Callable[[RowPrediction], Hashable]
"""Returns the group with which a row is left out, or None for a row that is never left out."""

_TAIL = 0.05
"""The share of the fitted rows that may lie outside their range. More of a new team's do, as they share a bias."""


@dataclass(frozen=True)
class HeldOutRow:
    prediction: RowPrediction
    """The prediction of a fit that left the row's group out."""
    nearness: Nearness
    """How far the row is from the series that this fit had."""

    @property
    def log_error(self) -> float:
        """The logarithm of measured / predicted, which is above 0 if the real time was longer."""
        return -math.log1p(self.prediction.error or 0.0)


def cover(
    rows: Sequence[RowPrediction], series_left_out: Sequence[RowPrediction]
) -> list[tuple[RowPrediction, Coverage]]:
    """Returns what each measured series covers, together with one of its rows."""
    errors = {each.row: math.log1p(each.error) for each in series_left_out if each.error is not None}
    groups = defaultdict[Hashable, list[RowPrediction]](list)
    for each in rows:
        if each.setup:
            groups[each.setup.kind, each.setup.network, each.row.series].append(each)
    return [
        (
            group[0],
            cover_series(
                [each.setup for each in group if each.setup],
                [errors[each.row] for each in group if each.row in errors],
            ),
        )
        for _, group in sorted(groups.items(), key=lambda entry: str(entry[0]))
    ]


def locate(
    held_out: Sequence[RowPrediction], fold_key: FoldKey, series: Sequence[tuple[RowPrediction, Coverage]]
) -> list[HeldOutRow]:
    """Finds how far each row was from the series outside its own fold."""
    folds = {fold_key(each) for each in held_out}
    others = {fold: [coverage for sample, coverage in series if fold_key(sample) != fold] for fold in folds}
    return [HeldOutRow(each, find_nearness(each.setup, others[fold_key(each)])) for each in held_out if each.setup]


def fit_range_model(rows: Sequence[HeldOutRow]) -> RangeModel:
    """Fits the linear function, with no coefficient below 0, that only `_TAIL` of the |log errors| exceed.

    This is quantile regression, as a linear program. A team of n rows has the total weight sqrt(n).
    """
    features = np.array([(1, row.nearness.distance, row.nearness.nearby_error) for row in rows])
    team_sizes, identity = Counter(row.prediction.row.team for row in rows), sparse.identity(len(rows))
    weights = np.array([team_sizes[row.prediction.row.team] ** -0.5 for row in rows])
    costs = np.concatenate([np.zeros(features.shape[1]), (1 - _TAIL) * weights, _TAIL * weights])
    errors = [abs(row.log_error) for row in rows]
    solution = linprog(costs, A_eq=sparse.hstack([features, identity, -identity]), b_eq=errors)
    base, per_distance, per_nearby_error = solution.x[: features.shape[1]].round(4).tolist()
    return RangeModel(base=base, per_distance=per_distance, per_nearby_error=per_nearby_error)


def check_ranges(held_out: Mapping[str, Sequence[HeldOutRow]], kind: str) -> dict[str, RangeCheck]:
    """Returns, by label, how many of one kind of held-out rows their ranges hold.

    Each team's ranges come from a model that was fitted without that team's errors.
    """
    pool, outcomes = [row for rows in held_out.values() for row in rows], defaultdict(list)
    for team in dict.fromkeys(row.prediction.row.team for row in held_out[kind]):
        model = fit_range_model([row for row in pool if row.prediction.row.team != team])
        for row in (row for row in held_out[kind] if row.prediction.row.team == team):
            trust = judge_trust(row.nearness, list(row.prediction.effects), model)
            low, high = trust.range_us(1.0)
            outcomes[trust.evidence].append((low <= math.exp(row.log_error) <= high, low, high))
    checks: dict[str, RangeCheck] = {}
    for label, results in sorted(outcomes.items()):
        is_held, lows, highs = np.array(results).T
        low, high = np.median([lows, highs], axis=1).round(3).tolist()
        checks[label] = RangeCheck(rows=len(results), held=round(float(is_held.mean()), 4), median_range=(low, high))
    return checks
