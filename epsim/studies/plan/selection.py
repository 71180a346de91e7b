"""Sorts, groups and compares a plan's candidates."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment
from epsim.studies.run_summary import Estimate
from epsim.studies.step.error_sources import ErrorSources, ratio_with_range


class Scored(Protocol):
    """Something that a buyer can choose: a candidate, or a cluster that is sized for a demand."""

    @property
    def topology(self) -> str: ...
    @property
    def score(self) -> float: ...
    @property
    def score_sources(self) -> ErrorSources: ...
    @property
    def price(self) -> float | None: ...
    @property
    def deployment_reasons(self) -> tuple[str, ...]: ...
    @property
    def may_not_run(self) -> bool: ...


Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
ScoredT = TypeVar("ScoredT", bound=Scored)


def score_ratio(one: Scored, other: Scored) -> Estimate:
    """Returns the first score divided by the second. Its range leaves out the errors that the two share."""
    return ratio_with_range(one.score / other.score, one.score_sources, other.score_sources)


def comparison_json(one: Scored, best: Scored) -> dict[str, Any]:
    ratio = score_ratio(one, best)
    return {
        "ratio_to_best": ratio.value,
        "ratio_range": ratio[1:],
        "break_even_price": one.price and one.price / ratio.value,
    }


def are_tied(one: Scored, other: Scored) -> bool:
    """Returns whether either of two different choices could be the better one."""
    ratio = score_ratio(one, other)
    return one is not other and ratio.low <= 1 + 1e-9 and ratio.high >= 1 - 1e-9


def rank(choices: Iterable[ScoredT]) -> list[ScoredT]:
    """Sorts by score, with those that may not run last.

    An extrapolated choice does not lead a tie with the best measured one, if that means buying other hardware.
    """
    ranked = sorted(choices, key=lambda each: (each.may_not_run, each.score))
    if ranked and ranked[0].deployment_reasons:
        measured = next((each for each in ranked if not (each.deployment_reasons or each.may_not_run)), None)
        if measured and measured.topology != ranked[0].topology and are_tied(measured, ranked[0]):
            return [measured, *(each for each in ranked if each is not measured)]
    return ranked


def sort_best_first(candidates: Sequence[Candidate], needless: Collection[Deployment]) -> list[Candidate]:
    """Returns those that meet the target, the needless ones that do, those that miss it, the floors and the failures.

    Floors are not ranked. They keep the order of the topologies and EP sizes, with the fastest library first in each.
    """
    working = [each for each in candidates if not each.failure]
    whole = [each for each in working if not each.step.is_floor]
    floors = group_by((each for each in working if each.step.is_floor), topology_and_ep).values()
    return [
        *rank(each for each in whole if each.meets_target and each.deployment not in needless),
        *rank(each for each in whole if each.meets_target and each.deployment in needless),
        *rank(each for each in whole if not each.meets_target),
        *(each for group in floors for each in sorted(group, key=lambda each: (each.may_not_run, each.score))),
        *(each for each in candidates if each.failure),
    ]


def group_by(candidates: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups candidates by `key`, and keeps their order."""
    groups: dict[Key, list[Item]] = {}
    for candidate in candidates:
        groups.setdefault(key(candidate), []).append(candidate)
    return groups


def best_per(candidates: Iterable[Candidate], key: Callable[[Candidate], Hashable]) -> list[Candidate]:
    """Returns the first working candidate for each value of `key`. The candidates must be sorted best first."""
    return [group[0] for group in group_by((each for each in candidates if not each.failure), key).values()]


def best_per_topology(candidates: Iterable[Candidate]) -> list[Candidate]:
    return best_per(candidates, lambda each: each.topology)


def topology_and_ep(candidate: Candidate) -> tuple[str, int]:
    """Returns a key that is equal for candidates that run on the same GPUs."""
    return candidate.topology, candidate.deployment.ep
