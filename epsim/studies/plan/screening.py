"""Simulates each deployment once, from the smallest EP size up, and skips those that cannot reach the shortlist.

Large EP sizes take most of a plan's time. With the same batch per GPU and even routing, a library communicates no
faster among more ranks. So a deployment is first scored with the calls of a smaller one, which flatters it.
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
        guesses = {each: guess for each in same_ep if (guess := _guess(each, screened))}
        # The most promising go first, because their results rule out many of the others.
        leaders = choose_shortlist([*screened, *guesses.values()], keeps_every_ep=False)
        first = [each for each in same_ep if each in leaders or each not in guesses]
        screened += map(Screened, simulate(first))
        rest = [each for each in same_ep if each not in first and _may_be_shortlisted(guesses[each], screened)]
        screened += map(Screened, simulate(rest))
    return sorted(screened, key=lambda each: deployments.index(each.candidate.deployment))


def _guess(deployment: Deployment, screened: Sequence[Screened]) -> Screened | None:
    """Returns the deployment with the calls of the largest smaller one, or None if those prove nothing about it."""
    running = (each for each in reversed(screened) if each.runs)
    smaller = next(
        (each for each in running if replace(each.candidate.deployment, ep=deployment.ep) == deployment), None
    )
    if smaller is None:
        return None
    known, whole = smaller.candidate, smaller.candidate.step.whole
    if known.may_not_run or known.step.is_floor or known.job.workload.is_uneven:
        return None
    calls = {name: call.scale(_MIN_TIME_FACTOR) for name, call in whole.run.calls.items()}
    # Redundant experts can even out the load, so none of the smaller size's imbalance is kept.
    run = whole.run.model_copy(update={"calls": calls, "max_over_mean_load": 1.0})
    setup = deployment.make_setup(known.request, known.tokens, known.shape.phase)
    return Screened(Candidate(known.request, deployment, SimulatedStep(replace(whole, setup=setup, run=run))))


def _may_be_shortlisted(guess: Screened, screened: Sequence[Screened]) -> bool:
    """Only a simulation tells whether a deployment is calibrated, so it must lose to the best of either kind."""
    rivals = [each for each in screened if each.runs and each.candidate.topology == guess.candidate.topology]
    better = (each.candidate for each in rivals if not each.plain[0] and each.plain < guess.plain)
    if {each.run.result.evidence for each in better if not each.may_not_run} < {"calibrated", "extrapolated"}:
        return True
    return guess.candidate.deployment in choose_shortlist([*rivals, guess], keeps_every_ep=False)
