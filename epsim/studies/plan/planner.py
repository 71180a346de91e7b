"""Makes a plan: simulates every deployment at every batch, and sorts the candidates from best to worst."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from epsim.studies.plan.batch_search import choose_next_batch
from epsim.studies.plan.buffer_limit import BufferLimit, find_buffer_limit
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment, list_deployments
from epsim.studies.plan.gpu_memory import buffer_budget_bytes
from epsim.studies.plan.request import PlanRequest
from epsim.studies.plan.selection import are_tied, best_per_topology, group_by, sort_best_first
from epsim.studies.simulation_pool import SimulationPool

_CURVE_BATCH_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
_MAX_CURVE_TOKENS = 2**14


@dataclass(frozen=True)
class Plan:
    """The results of `epsim plan`."""

    request: PlanRequest
    candidates: list[Candidate]
    """Every deployment at every requested batch. Within each batch, the best candidate comes first."""
    at_largest_batch: list[Candidate]
    """Each deployment at the largest batch that meets the target, best first. It is empty without a target."""
    buffer_limits: dict[Deployment, BufferLimit]
    """The limit for each deployment that works. It is empty without `--memory`."""

    @property
    def eligible(self) -> list[Candidate]:
        """The candidates from which the recommendation is chosen, best first.

        They work and meet the target. If none does so at a requested batch, this is `at_largest_batch`. If the request
        gives no way to compare batches, only the first batch at which something works is considered.
        """
        within_target = [each for each in self.candidates if each.meets_target]
        if not self.request.compares_batches:
            return [each for each in within_target if each.tokens == within_target[0].tokens]
        return sort_best_first(within_target) or self.at_largest_batch

    def as_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "candidates": self._json_rows(self.candidates, ties_across_batches=False),
            "at_largest_batch": self._json_rows(self.at_largest_batch, ties_across_batches=True),
        }

    def _json_rows(self, candidates: list[Candidate], *, ties_across_batches: bool) -> list[dict[str, Any]]:
        largest_batches = {each.deployment: each.tokens for each in self.at_largest_batch}
        return [
            each.as_json()
            | {
                "largest_batch": largest_batches.get(each.deployment),
                "largest_max_tokens": (limit := self.buffer_limits.get(each.deployment)) and limit.max_tokens,
                "indistinguishable_from": [
                    index
                    for index, other in enumerate(candidates)
                    if (ties_across_batches or other.tokens == each.tokens) and are_tied(each, other)
                ],
            }
            | each.run.result.model_dump(mode="json")
            for each in candidates
        ]


def make_plan(request: PlanRequest, pool: SimulationPool, *, with_buffer_limits: bool = False) -> Plan:
    """Simulates the request's candidates. With a target, it also searches for each deployment's largest batch."""
    deployments = list_deployments(request)
    candidates = _simulate(request, [(each, tokens) for tokens in request.batches for each in deployments], pool)
    by_batch = group_by(candidates, lambda each: each.tokens)
    working = group_by((each for each in candidates if not each.failure), lambda each: each.deployment)
    return Plan(
        request,
        candidates=[each for batch in by_batch.values() for each in sort_best_first(batch)],
        at_largest_batch=sort_best_first(_search_largest_batches(candidates, pool)) if request.target_ms else [],
        buffer_limits={key: find_buffer_limit(group[0]) for key, group in working.items() if with_buffer_limits},
    )


def simulate_batch_curves(plan: Plan, pool: SimulationPool) -> list[list[Candidate]]:
    """Simulates each topology's best deployment over a range of batches, for the chart. Returns a list per topology."""
    batches = plan.request.batches
    if len(batches) < 3:
        scaled = (batches[0] * factor for factor in _CURVE_BATCH_FACTORS)
        batches = [*batches, *(max(round(tokens), 1) for tokens in scaled if tokens <= _MAX_CURVE_TOKENS)]
    # A topology that misses the target is drawn too, to show by how much it misses.
    best = best_per_topology([*plan.eligible, *plan.at_largest_batch, *plan.candidates])
    work = [(each.deployment, tokens) for each in best for tokens in sorted(set(batches))]
    return list(group_by(_simulate(plan.request, work, pool), lambda each: each.deployment).values())


def _simulate(
    request: PlanRequest,
    work: Sequence[tuple[Deployment, int]],
    pool: SimulationPool,
    *,
    skip_slower_overlap: bool = False,
) -> list[Candidate]:
    """Returns a candidate for each pair of a deployment and a batch in `work`.

    With `skip_slower_overlap`, half batches are simulated only where two-batch overlap may be faster.
    """
    jobs = [deployment.make_job(request, tokens) for deployment, tokens in work]
    candidates = [
        Candidate(request, deployment, job, run)
        for (deployment, _), job, run in zip(work, jobs, pool.run(jobs), strict=True)
    ]
    if not (request.has_compute_times and request.overlap):
        return candidates
    to_split = [
        each
        for each in candidates
        if each.tokens > 1 and (each.overlap_may_be_faster if skip_slower_overlap else each.serial_step)
    ]
    half_batch_jobs = [each.deployment.make_job(request, each.half_batch_tokens) for each in to_split]
    half_batch_runs = dict(zip(to_split, pool.run(half_batch_jobs, "Simulating half batches"), strict=True))
    return [replace(each, half_batch_run=half_batch_runs.get(each)) for each in candidates]


def _search_largest_batches(candidates: Sequence[Candidate], pool: SimulationPool) -> list[Candidate]:
    """Returns each deployment at its largest batch that meets the target, if it has one.

    The searches of all deployments advance in the same rounds, so that each round keeps all cores busy.
    """
    request = candidates[0].request
    weights_fit = (each for each in candidates if buffer_budget_bytes(request, each.job) > 0)
    tried = group_by(weights_fit, lambda each: each.deployment)
    while work := [(key, tokens) for key, group in tried.items() if (tokens := choose_next_batch(group))]:
        for candidate in _simulate(request, work, pool, skip_slower_overlap=True):
            tried[candidate.deployment].append(candidate)
    within_target = ([each for each in group if each.meets_target] for group in tried.values())
    return [max(group, key=lambda each: each.tokens) for group in within_target if group]
