"""Ranks the hypotheses for a slow benchmark by how well their simulations fit its times."""

import math
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from epsim.studies.diagnose.diagnosis import Cause
from epsim.studies.diagnose.matched_lines import EXCERPT_CHARS
from epsim.studies.diagnose.slowdown_hypotheses import Hypothesis
from epsim.studies.parallel import parallel_map

_POOR_FIT_ERROR, _NOISE_ERROR = 0.3, 0.1
_MIN_DIFFERENCE = 0.03
"""Two errors that differ by less than this fit equally well, however small they are."""
_MAX_SHARE_OF_HEALTHY_ERROR = 0.9
"""A cause is listed only if its error is below this share of a healthy cluster's."""
_NO_FIT_NOTE = "none of the usual causes fits well alone"


class SlowRun(NamedTuple):
    """The times that are to be explained."""

    misfit_with: Callable[[dict[str, Any]], float]
    """Simulates the run with some keys overridden, and returns its `fit_error`. Worker processes call it."""
    healthy_misfit: float
    num_times: int
    where: str
    line: str
    """The slowest result's line of the log."""


class RankedCauses(NamedTuple):
    causes: tuple[Cause, ...] = ()
    remark: str = ""
    """The clause to add to the summary if the first causes fit equally well."""
    notes: tuple[str, ...] = ()


def fit_error(ratios: Iterable[float]) -> float:
    """Returns the root-mean-square relative error, given each of the log's times over the predicted one."""
    return round(math.expm1(math.sqrt(fmean(math.log(ratio) ** 2 for ratio in ratios))), 3)


def rank_causes(hypotheses: list[Hypothesis], run: SlowRun, library_fixes: Mapping[str, str]) -> RankedCauses:
    """Ranks the hypotheses by their best variants. They are given with the most common first, which settles ties.

    Only those that fit better than a healthy cluster are kept, and after the first two only those close to the best.
    """
    scores = _score_causes(hypotheses, run, library_fixes)
    if not scores:
        return RankedCauses(notes=(_NO_FIT_NOTE,))
    best = min(scores, key=scores.__getitem__)
    # What even the best cause leaves unexplained is the simulation's own error, so a smaller difference means nothing.
    margin = 1 + max(best.misfit or 0, _MIN_DIFFERENCE)
    tied = [cause for cause in scores if 1 + scores[cause] <= (1 + scores[best]) * margin]
    if any(hypothesis.is_stated_by_log and hypothesis.id == best.id for hypothesis in hypotheses):
        tied = [best]
    ranked = tied + sorted((cause for cause in scores if cause not in tied), key=scores.__getitem__)
    shown = max(len(tied), 2)
    causes = ranked[:shown] + [cause for cause in ranked[shown:] if scores[cause] < scores[best] + _POOR_FIT_ERROR]
    *others, last = (cause.id for cause in tied)
    remark = f"; the times cannot tell {', '.join(others)} and {last} apart, so the most common comes first"
    notes = (_NO_FIT_NOTE,) if (best.misfit or 0) > _POOR_FIT_ERROR else ()
    return RankedCauses(tuple(causes), remark if others else "", notes)


def _score_causes(hypotheses: list[Hypothesis], run: SlowRun, library_fixes: Mapping[str, str]) -> dict[Cause, float]:
    """Returns each hypothesis as the cause of its best variant, with a score of which less is better."""
    tasks = [keys for hypothesis in hypotheses for keys in hypothesis.variants.values()]
    all_errors = iter(list(parallel_map(run.misfit_with, tasks, "Simulating causes")))
    scores: dict[Cause, float] = {}
    for hypothesis in hypotheses:
        errors = {message: next(all_errors) for message in hypothesis.variants}
        message = min(errors, key=errors.__getitem__, default=None)
        if message is None or errors[message] >= _MAX_SHARE_OF_HEALTHY_ERROR * run.healthy_misfit:
            continue
        score = errors[message]
        fits_trivially = hypothesis.is_sized_from_log and run.num_times == 1
        if fits_trivially:
            score += _POOR_FIT_ERROR
        if hypothesis.is_stated_by_log:
            score -= _NOISE_ERROR
        cause = Cause(
            id=hypothesis.id,
            severity="warning",
            message=message + ("; the log has only one time, and some delay fits any time" if fits_trivially else ""),
            signature=run.line.strip()[:EXCERPT_CHARS],
            where=run.where,
            check=hypothesis.check,
            fix=library_fixes.get(hypothesis.id, hypothesis.fix),
            misfit=errors[message],
            inferred=True,
        )
        scores[cause] = score
    return scores
