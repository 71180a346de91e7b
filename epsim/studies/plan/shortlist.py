"""Picks the deployments that can be the best, from one simulation of each, so that only those are searched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from epsim.job.compute.memory import kv_cache_bytes
from epsim.studies.plan.batch_search import last_that
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment
from epsim.studies.plan.selection import group_by

_MARGIN = 1.1
"""An estimate from one simulation may be off by this factor."""
_TIE_FACTOR = 1.05
"""Two libraries on the same GPUs whose estimates are this close are both searched."""


class _Score(NamedTuple):
    """The lower score is the better one."""

    misses_at_every_batch: bool
    """Whether every batch seems to miss the target or not to fit."""
    ms_per_token: float
    """The estimate at the best batch."""


@dataclass(frozen=True, eq=False)
class Screened:
    """A deployment that was simulated at one batch, and what that promises for its best batch."""

    candidate: Candidate

    @property
    def runs(self) -> bool:
        return not self.candidate.step.whole.fatal_finding

    @cached_property
    def plain(self) -> _Score:
        """The score with one batch."""
        return _estimate_score(self.candidate, splits=False)

    @cached_property
    def perfect(self) -> _Score:
        """The score with two micro-batches that overlap perfectly."""
        return _estimate_score(self.candidate, splits=True)


def choose_shortlist(screened: Sequence[Screened], *, keeps_every_ep: bool) -> set[Deployment]:
    """Returns, for each EP size, the libraries that promise most with one batch, and with two that overlap perfectly.

    An EP size is dropped if even a perfect overlap leaves it behind another of its topology. A deployment that failed
    stays, since the search may find a batch that its library accepts.
    """
    shortlist = [each for each in screened if not each.runs]
    for rivals in group_by((each for each in screened if each.runs), lambda each: each.candidate.topology).values():
        # The recommendation may go to a candidate that is sure to run, or that was measured, ahead of a cheaper one.
        kinds = group_by(rivals, lambda each: (each.candidate.may_not_run, each.candidate.run.result.evidence))
        shortlist += [min(kind, key=lambda each: each.plain) for kind in kinds.values()]
        safe = [each for each in rivals if not each.candidate.may_not_run] or rivals
        best_misses, best_score = min(each.plain for each in safe)
        for group in group_by(safe, lambda each: each.candidate.deployment.ep).values():
            group_misses, group_score = min(each.plain for each in group)
            leaders = [each for each in group if each.plain <= (group_misses, _TIE_FACTOR * group_score)]
            leaders.append(min(group, key=lambda each: each.perfect))
            shortlist += [
                each for each in leaders if keeps_every_ep or each.perfect <= (best_misses, _MARGIN * best_score)
            ]
    return {each.candidate.deployment for each in shortlist}


def _estimate_score(candidate: Candidate, *, splits: bool) -> _Score:
    request, memory, step_ms = candidate.request, candidate.memory, partial(_estimate_step_ms, candidate, splits=splits)

    def works(batch: int) -> bool:
        shape = candidate.step.whole.setup.with_batch(batch).shape
        growth_bytes = kv_cache_bytes(request.model, shape) - memory.kv_cache_bytes if memory.kv_cache_bytes else 0
        meets_target = not request.target_ms or candidate.latency_ms_of(step_ms(batch), batch) <= request.target_ms
        return growth_bytes <= memory.free_bytes and meets_target

    batch = last_that(works, range(request.min_batch, request.max_batch + 1))
    return _Score(batch is None, step_ms(batch or request.min_batch) / (batch or request.min_batch))


def _estimate_step_ms(candidate: Candidate, batch: int, *, splits: bool) -> float:
    """Communication is taken to be proportional to the batch. If it `splits`, two micro-batches overlap perfectly."""
    step, scale = candidate.step, batch / candidate.tokens
    saved_us = (step.plain.layer_us - step.fastest.layer_us) * min(scale, 1)
    if splits and step.schedules:
        saved_us = max(saved_us, step.whole.most_saved_by_splitting_us(batch))
    return step.whole.guess_step_ms(batch, step.whole.communication_us * scale, saved_us)
