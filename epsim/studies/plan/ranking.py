"""Tries every deployment at every batch, and ranks what works."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from epsim.studies.plan.batch_limits import Ceiling, buffer_ceiling, next_batch
from epsim.studies.plan.candidate import Candidate, halve, room_bytes
from epsim.studies.plan.deployments import Deployment, deployments
from epsim.studies.plan.request import PlanRequest
from epsim.studies.simulation_pool import SimulationPool

Key = TypeVar("Key", bound=Hashable)

_CURVE = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)


@dataclass(frozen=True)
class Plan:
    request: PlanRequest
    candidates: list[Candidate]
    """At the batches asked for, each batch ranked."""
    largest: list[Candidate]
    """With a target: each deployment at the largest batch that meets it, ranked."""
    ceilings: dict[Deployment, Ceiling]

    @property
    def contenders(self) -> list[Candidate]:
        """Those among which to choose, the best first. If no batch that was asked for will do, their own largest."""
        fit = [each for each in self.candidates if each.meets_target]
        if self.request.is_about_communication:
            return [each for each in fit if each.tokens == fit[0].tokens]
        return ranked(fit) or self.largest

    def as_json(self) -> dict[str, Any]:
        largest = {each.deployment: each.tokens for each in self.largest}

        def documents(candidates: list[Candidate], *, across_batches: bool) -> list[dict[str, Any]]:
            return [
                each.summary()
                | {
                    "largest_batch": largest.get(each.deployment),
                    "largest_max_tokens": (ceiling := self.ceilings.get(each.deployment)) and ceiling.max_tokens,
                    "indistinguishable_from": [
                        index
                        for index, other in enumerate(candidates)
                        if (across_batches or other.tokens == each.tokens) and alike(each, other)
                    ],
                }
                | each.point.result.model_dump(mode="json")
                for each in candidates
            ]

        return {
            "format": 1,
            "candidates": documents(self.candidates, across_batches=False),
            "at_largest_batch": documents(self.largest, across_batches=True),
        }


def make_plan(request: PlanRequest, simulator: SimulationPool, *, with_ceilings: bool = False) -> Plan:
    choices = deployments(request)
    candidates = _try(request, [(each, tokens) for tokens in request.batches for each in choices], simulator)
    by_batch = grouped(candidates, lambda each: each.tokens)
    working = grouped((each for each in candidates if not each.obstacle), lambda each: each.deployment)
    return Plan(
        request,
        candidates=[each for batch in by_batch.values() for each in ranked(batch)],
        largest=ranked(_largest(candidates, simulator)) if request.target_ms else [],
        ceilings={key: buffer_ceiling(tried[0]) for key, tried in working.items() if with_ceilings},
    )


def batch_curves(plan: Plan, simulator: SimulationPool) -> list[list[Candidate]]:
    """Each topology's best deployment over a range of batches, to draw."""
    batches = plan.request.batches
    if len(batches) < 3:
        batches = [*batches, *(max(round(batches[0] * factor), 1) for factor in _CURVE if batches[0] * factor <= 2**14)]
    # A topology that misses the target is drawn too, to show by how much.
    leaders = best_of([*plan.contenders, *plan.largest, *plan.candidates], lambda each: each.deployment.topology)
    work = [(each.deployment, tokens) for each in leaders for tokens in sorted(set(batches))]
    return list(grouped(_try(plan.request, work, simulator), lambda each: each.deployment).values())


def ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda each: (2, 0.0) if each.obstacle else (not each.meets_target, each.score.value))


def alike(one: Candidate, other: Candidate) -> bool:
    """Both work, and their ranges overlap."""
    return one is not other and not (one.obstacle or other.obstacle) and one.score.overlaps(other.score)


def grouped(candidates: Iterable[Candidate], key: Callable[[Candidate], Key]) -> dict[Key, list[Candidate]]:
    groups: dict[Key, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(key(candidate), []).append(candidate)
    return groups


def best_of(candidates: Iterable[Candidate], key: Callable[[Candidate], Hashable]) -> list[Candidate]:
    """Of ranked candidates, the first that works for each value of `key`."""
    return [group[0] for group in grouped((each for each in candidates if not each.obstacle), key).values()]


def _try(
    request: PlanRequest, work: Sequence[tuple[Deployment, int]], simulator: SimulationPool, *, frugal: bool = False
) -> list[Candidate]:
    """With `frugal`, two-batch overlap is worked out only where it may be the faster."""
    jobs = [deployment.job(request, tokens) for deployment, tokens in work]
    candidates = [
        Candidate(request, deployment, job, point)
        for (deployment, _), job, point in zip(work, jobs, simulator.run(jobs), strict=True)
    ]
    if request.is_floor or not request.overlap:
        return candidates
    split = [each for each in candidates if each.tokens > 1 and (each.overlap_may_pay if frugal else each.plain)]
    half_jobs = [each.deployment.job(request, halve(each.tokens)) for each in split]
    halves = dict(zip(split, simulator.run(half_jobs, "Simulating half batches"), strict=True))
    return [replace(each, half=halves.get(each)) for each in candidates]


def _largest(candidates: Sequence[Candidate], simulator: SimulationPool) -> list[Candidate]:
    """All deployments take their steps together, so that each round fills the cores."""
    request = candidates[0].request
    hopeful = (each for each in candidates if room_bytes(request, each.job) > 0)
    tried = grouped(hopeful, lambda each: each.deployment)
    while work := [(key, tokens) for key, known in tried.items() if (tokens := next_batch(known))]:
        for candidate in _try(request, work, simulator, frugal=True):
            tried[candidate.deployment].append(candidate)
    within = ([each for each in known if each.meets_target] for known in tried.values())
    return [max(known, key=lambda each: each.tokens) for known in within if known]
