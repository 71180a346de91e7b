"""Makes a plan: simulates every deployment at every batch, and sorts the candidates from best to worst."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from epsim.job.compute.step_shape import StepPhase
from epsim.libraries.vendor import broken_rule
from epsim.studies.plan.batch_search import best_batch, choose_next_batch
from epsim.studies.plan.buffer_limit import BufferLimit, find_buffer_limit
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment, list_deployments
from epsim.studies.plan.request import PlanRequest
from epsim.studies.plan.screening import screen_promising
from epsim.studies.plan.selection import are_tied, best_per_topology, comparison_json, group_by, rank, sort_best_first
from epsim.studies.plan.shortlist import Screened, choose_shortlist
from epsim.studies.simulation_pool import SimulationPool
from epsim.studies.step.step_time import simulate_steps

_CURVE_BATCH_FACTORS = (1 / 8, 1 / 4, 1 / 2, 0.7, 1, 1.4, 2)
_MAX_CURVE_TOKENS = 2**14

_Work = Sequence[tuple[Deployment, int, StepPhase]]
"""Deployments to simulate, each with a batch and a phase."""


@dataclass(frozen=True)
class Plan:
    """The results of `epsim plan`."""

    request: PlanRequest
    candidates: list[Candidate]
    """Every deployment at every requested batch, unless screening skipped it. Within a batch, the best comes first."""
    at_largest_batch: list[Candidate]
    """Each deployment at its largest batch that fits and meets the target, best first, if that was searched for."""
    searched: list[Candidate]
    """Every candidate of the recommended phase that was simulated."""
    buffer_limits: dict[Deployment, BufferLimit]
    """The limit for each deployment that works. It is empty without `--memory`."""
    needless: set[Deployment]
    """The deployments that decode in normal mode although their library's low-latency mode is allowed."""

    @cached_property
    def usable(self) -> list[Candidate]:
        """The candidates that work and meet the target, at their best batches if those were searched for."""
        if self.request.searches_batches:
            return self.at_largest_batch
        return [each for each in self.candidates if each.meets_target and each.shape.phase == self.request.phase]

    @cached_property
    def eligible(self) -> list[Candidate]:
        """Those of them that can be recommended, best first. A floor cannot, and nor can a layer of training."""
        whole = (each for each in self.usable if not each.step.is_floor and each.shape.phase != "training")
        return rank(each for each in whole if each.deployment not in self.needless)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "recommendation": [
                _recommendation_json(each, self.eligible[0]) for each in best_per_topology(self.eligible)
            ],
            "candidates": self._json_rows(self.candidates, ties_across_batches=False),
            "at_largest_batch": self._json_rows(self.at_largest_batch, ties_across_batches=True),
        }

    def _json_rows(self, candidates: list[Candidate], *, ties_across_batches: bool) -> list[dict[str, Any]]:
        largest_batches = {each.deployment: each.tokens for each in self.at_largest_batch if self.request.target_ms}
        working = {index: each for index, each in enumerate(candidates) if not each.failure}

        def is_comparable(one: Candidate, other: Candidate) -> bool:
            return one.step.is_floor == other.step.is_floor and (ties_across_batches or one.tokens == other.tokens)

        return [
            each.as_json()
            | {
                "largest_batch": largest_batches.get(each.deployment),
                "largest_max_tokens": (limit := self.buffer_limits.get(each.deployment)) and limit.max_tokens,
                "indistinguishable_from": [
                    index
                    for index, other in working.items()
                    if not each.failure and is_comparable(each, other) and are_tied(each, other)
                ],
            }
            for each in candidates
        ]


def _recommendation_json(candidate: Candidate, best: Candidate) -> dict[str, Any]:
    row = candidate.as_json()
    keys = ("topology", "library", "mode", "ep", "tokens", "replicas", "tpot_ms", "tokens_s_gpu", "evidence")
    cost = {"cost_per_hour": candidate.price and candidate.price * candidate.replicas * candidate.deployment.ep}
    return {key: row[key] for key in (*keys, "cost_per_million_tokens")} | cost | comparison_json(candidate, best)


def make_plan(request: PlanRequest, pool: SimulationPool, *, with_buffer_limits: bool = False) -> Plan:
    """Simulates the request's candidates. With a target, it also searches for each deployment's largest batch."""
    deployments = list_deployments(request)
    needless = _find_needless_modes(request, deployments)
    if uses_shortlist := request.searches_batches and request.scope != "every library":
        deployments = [each for each in deployments if each not in needless]
    work = [(each, batch, request.phase_of(batch)) for batch in request.batches for each in deployments]
    if uses_shortlist:
        candidates, shortlist = _screen(request, work, pool)
        shortlisted = [each for each in work if each[0] in shortlist and each[2] == request.phase]
        to_search = _simulate(request, shortlisted, pool)
    else:
        candidates = _simulate(request, work, pool)
        to_search = [each for each in candidates if each.shape.phase == request.phase]
    tried = group_by(to_search, lambda each: each.deployment)
    largest = _search_largest_batches(request, tried, pool) if request.searches_batches else []
    working = group_by((each for each in (*candidates, *largest) if not each.failure), lambda each: each.deployment)
    by_batch = group_by(candidates, lambda each: each.tokens)
    return Plan(
        request,
        candidates=[each for batch in by_batch.values() for each in sort_best_first(batch, needless)],
        at_largest_batch=sort_best_first(largest, needless),
        searched=[each for group in tried.values() for each in group],
        buffer_limits={key: find_buffer_limit(group[0]) for key, group in working.items() if with_buffer_limits},
        needless=needless,
    )


def _screen(request: PlanRequest, work: _Work, pool: SimulationPool) -> tuple[list[Candidate], set[Deployment]]:
    """Simulates `work` without micro-batches. Returns its candidates, and the deployments that are worth a search."""
    deployments, keeps_every_ep = list(dict.fromkeys(each[0] for each in work)), request.scope == "every EP size"
    if keeps_every_ep or request.ep_sizes or len(request.batches) > 1:  # The answer then mentions each of them.
        candidates = _simulate(request, work, pool, with_seconds=False)
        screened = [Screened(each) for each in candidates if each.shape.phase == request.phase][: len(deployments)]
    else:
        screened = screen_promising(
            deployments,
            lambda chosen: _simulate(request, [each for each in work if each[0] in chosen], pool, with_seconds=False),
        )
        candidates = [each.candidate for each in screened]
    return candidates, choose_shortlist(screened, keeps_every_ep=keeps_every_ep)


def _find_needless_modes(request: PlanRequest, deployments: list[Deployment]) -> set[Deployment]:
    """Returns `Plan.needless`. Their steps cannot be CUDA graphs, so the real ones are slower than predicted."""
    if request.phase != "decode" or request.communication_only:
        return set()
    low_latency = (each for each in deployments if each.mode == "low_latency")
    allowed = (
        each for each in low_latency if not broken_rule(each.make_setup(request, request.batches[0], "decode").job)
    )
    return {replace(each, mode="normal") for each in allowed}


def simulate_batch_curves(plan: Plan, chosen: Sequence[Candidate], pool: SimulationPool) -> list[list[Candidate]]:
    """Simulates the first chosen deployment of each topology over a range of batches. Returns a list per topology."""
    if plan.request.phase == "training":
        return []
    # A topology that misses the target is drawn too, to show by how much it misses.
    nearest = sorted(
        (each for each in plan.searched if not (each.failure or each.step.is_floor)),
        key=lambda each: each.step.fastest.step_ms,
    )
    work = [
        (each.deployment, batch, each.shape.phase)
        for each in best_per_topology([*chosen, *nearest])
        for batch in sorted({math.ceil(each.tokens * factor) for factor in _CURVE_BATCH_FACTORS})
        if batch <= max(each.tokens, _MAX_CURVE_TOKENS)
    ]
    working = (each for each in _simulate(plan.request, work, pool) if not each.failure)
    return list(group_by(working, lambda each: each.deployment).values())


def _simulate(request: PlanRequest, work: _Work, pool: SimulationPool, *, with_seconds: bool = True) -> list[Candidate]:
    """Returns a candidate for each item of `work`."""
    setups = [deployment.make_setup(request, batch, phase) for deployment, batch, phase in work]
    steps = simulate_steps(setups, pool, with_seconds=with_seconds)
    return [Candidate(request, deployment, step) for (deployment, _, _), step in zip(work, steps, strict=True)]


def _search_largest_batches(
    request: PlanRequest, tried: dict[Deployment, list[Candidate]], pool: SimulationPool
) -> list[Candidate]:
    """Returns each deployment at its largest batch that meets the target, and adds what it simulates to `tried`.

    The searches of all deployments advance in the same rounds, so that each round keeps all cores busy.
    """
    searching = list(tried)
    while work := [(key, batch, request.phase) for key in searching if (batch := choose_next_batch(tried[key]))]:
        searching = [deployment for deployment, _, _ in work]
        for candidate in _simulate(request, work, pool):
            tried[candidate.deployment].append(candidate)
    return [best for group in tried.values() if (best := best_batch(group))]
