"""Sorts, groups and compares a plan's candidates."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from epsim.studies.plan.candidate import Candidate

Key = TypeVar("Key", bound=Hashable)


def sort_best_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Sorts by score, first the candidates that meet the target and then those that miss it.

    In each group, those that may not run follow the others. Failures come last.
    """
    return sorted(
        candidates,
        key=lambda each: (
            (2, False, 0.0) if each.failure else (not each.meets_target, each.may_not_run, each.score.value)
        ),
    )


def are_tied(one: Candidate, other: Candidate) -> bool:
    """Returns whether two different candidates both work and the likely ranges of their scores overlap."""
    return one is not other and not (one.failure or other.failure) and one.score.overlaps(other.score)


def group_by(candidates: Iterable[Candidate], key: Callable[[Candidate], Key]) -> dict[Key, list[Candidate]]:
    """Groups candidates by `key`, and keeps their order."""
    groups: dict[Key, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(key(candidate), []).append(candidate)
    return groups


def best_per(candidates: Iterable[Candidate], key: Callable[[Candidate], Hashable]) -> list[Candidate]:
    """Returns the first working candidate for each value of `key`. The candidates must be sorted best first."""
    return [group[0] for group in group_by((each for each in candidates if not each.failure), key).values()]


def best_per_topology(candidates: Iterable[Candidate]) -> list[Candidate]:
    return best_per(candidates, lambda each: each.deployment.topology)


def topology_and_ep(candidate: Candidate) -> tuple[str, int]:
    """Returns a key that is equal for candidates that run on the same GPUs."""
    return candidate.deployment.topology, candidate.deployment.ep
