"""Simulates each deployment once, from the smallest EP size up, and skips those that cannot change the answer.

Large EP sizes take most of a plan's time. With the same batch per GPU and even routing, a library communicates no
faster among more ranks. So a deployment is first scored with the calls of a smaller one, which can only favour it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment
from epsim.studies.plan.selection import group_by
from epsim.studies.plan.shortlist import Screened, choose_shortlist
from epsim.studies.step.step_time import SimulatedStep

_MIN_TIME_FACTOR = 0.95
"""At a larger EP size, a library's calls take at least this fraction of their time."""


def screen_promising(
    deployments: Sequence[Deployment], simulate: Callable[[Sequence[Deployment]], list[Candidate]]
) -> list[Screened]:
    """Returns the deployments that had to be simulated, in their order."""
    screened: list[Screened] = []
    for _, same_ep in sorted(group_by(deployments, lambda each: each.ep).items()):
        smaller = {each: known for each in same_ep if (known := _find_smaller(each, screened))}
        trailing, guesses = _find_trailing_topologies(screened), {}
        for deployment, known in smaller.items():
            guess = _guess(deployment, known)
            if not (deployment.topology in trailing and _can_at_most_tie(guess, known, screened)):
                guesses[deployment] = guess
        # The most promising go first, because their results rule out many of the others.
        leaders = choose_shortlist([*screened, *guesses.values()], keeps_every_ep=False)
        screened += map(Screened, simulate([each for each in same_ep if each in leaders or each not in smaller]))
        rest = [each for each in guesses if each not in leaders and _may_be_shortlisted(guesses[each], screened)]
        screened += map(Screened, simulate(rest))
    return sorted(screened, key=lambda each: deployments.index(each.candidate.deployment))


def _find_smaller(deployment: Deployment, screened: Sequence[Screened]) -> Candidate | None:
    """Returns the deployment at the largest EP size so far, or None if its calls prove nothing about a larger one."""
    for known in (each.candidate for each in reversed(screened) if each.runs):
        if replace(known.deployment, ep=deployment.ep) == deployment:
            # Without NVLink, a second node's NICs can be faster than the first node's PCIe.
            is_typical = known.job.topology.has_full_nvlink and not known.job.workload.is_uneven
            return known if is_typical and not (known.may_not_run or known.step.is_floor) else None
    return None


def _guess(deployment: Deployment, smaller: Candidate) -> Screened:
    """Returns the deployment with the calls of a smaller one."""
    whole = smaller.step.whole
    calls = {name: call.scale(_MIN_TIME_FACTOR) for name, call in whole.run.calls.items()}
    # Redundant experts can even out the load, so none of the smaller size's imbalance is kept.
    run = whole.run.model_copy(update={"calls": calls, "max_over_mean_load": 1.0})
    setup = deployment.make_setup(smaller.request, smaller.tokens, smaller.shape.phase)
    return Screened(Candidate(smaller.request, deployment, SimulatedStep(replace(whole, setup=setup, run=run))))


def _can_at_most_tie(guess: Screened, smaller: Candidate, screened: Sequence[Screened]) -> bool:
    """Returns whether another deployment of the topology is sure to be at least as good.

    A larger EP size gains only by putting fewer experts on each GPU. Without a target, a deployment that fits keeps the
    batch at which it was simulated, so its score needs no margin.
    """
    if guess.candidate.job.workload.local_experts == smaller.job.workload.local_experts:
        return True
    rivals = (each for each in screened if each.candidate.topology == smaller.topology and _is_sure_to_work(each))
    known = (each for each in rivals if not (each.candidate.failure or each.candidate.deployment_reasons))
    return not smaller.request.target_ms and any(each.plain <= guess.perfect for each in known)


def _find_trailing_topologies(screened: Sequence[Screened]) -> set[str]:
    """Returns the topologies that even a perfect overlap leaves behind another. The answer names none of their ties."""
    working = [each for each in screened if _is_sure_to_work(each)]
    best_cost = min(((each.candidate.price or 1) * each.plain.ms_per_token for each in working), default=0)
    return {
        topology
        for topology, rivals in group_by(working, lambda each: each.candidate.topology).items()
        if all((each.candidate.price or 1) * each.perfect.ms_per_token > best_cost for each in rivals)
    }


def _may_be_shortlisted(guess: Screened, screened: Sequence[Screened]) -> bool:
    """Only a simulation tells whether a deployment is calibrated, so it must lose to the best of either kind."""
    rivals = [each for each in screened if each.runs and each.candidate.topology == guess.candidate.topology]
    better = (each.candidate for each in rivals if _is_sure_to_work(each) and each.plain < guess.plain)
    if not {each.run.result.evidence for each in better}.issuperset(("calibrated", "extrapolated")):
        return True
    return guess.candidate.deployment in choose_shortlist([*rivals, guess], keeps_every_ep=False)


def _is_sure_to_work(screened: Screened) -> bool:
    return screened.runs and not (screened.plain.misses_at_every_batch or screened.candidate.may_not_run)
