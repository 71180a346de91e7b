"""Formats the names of a plan's candidates, and their costs."""

from collections.abc import Iterable

from epsim.report.console import printable
from epsim.studies.plan.candidate import Candidate

_MODE_SUFFIXES = {None: "", "low_latency": " LL", "normal": " normal"}


def library_label(candidate: Candidate) -> str:
    """Returns the library and its mode, such as "deepep-v1 LL"."""
    return candidate.deployment.library + _MODE_SUFFIXES[candidate.deployment.mode]


def topology_label(candidate: Candidate) -> str:
    return printable(candidate.request.short_name(candidate.deployment.topology))


def deployment_label(candidate: Candidate) -> str:
    """Returns a name such as "nvl72 with trtllm at EP32"."""
    return f"{topology_label(candidate)} with {library_label(candidate)} at EP{candidate.deployment.ep}"


def join_with_and(items: Iterable[str]) -> str:
    """Joins one or more items as in "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def format_cost(amount: float) -> str:
    """Formats a cost to three significant digits, because a few percent can decide a purchase."""
    return f"{amount:,.0f}" if amount >= 99.95 else f"{amount:#.3g}"
