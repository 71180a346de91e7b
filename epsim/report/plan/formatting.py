"""Formats the names of a plan's candidates, their costs and their ranges."""

from collections.abc import Callable, Iterable
from pathlib import Path

from epsim.report.console import format_number, printable
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.request import PlanRequest
from epsim.studies.run_summary import Estimate

HOURS_PER_MONTH = 730
_MODE_SUFFIXES = {None: "", "low_latency": " LL", "normal": " normal"}


def library_label(candidate: Candidate) -> str:
    """Returns the library and its mode, such as "deepep-v1 LL"."""
    return candidate.deployment.library + _MODE_SUFFIXES[candidate.deployment.mode]


def topology_label(candidate: Candidate) -> str:
    return printable(candidate.request.short_name(candidate.topology))


def deployment_label(candidate: Candidate) -> str:
    """Returns a name such as "nvl72 with trtllm at EP32"."""
    return f"{topology_label(candidate)} with {library_label(candidate)} at EP{candidate.deployment.ep}"


def model_label(request: PlanRequest) -> str:
    return printable(Path(request.base.workload.model or "").name)


def batch_label(candidate: Candidate) -> str:
    """Returns the batch with its unit, such as "128 requests per GPU"."""
    return f"{count_of(candidate.tokens, 'request' if candidate.shape.phase == 'decode' else 'token')} per GPU"


def latency_name(request: PlanRequest) -> str:
    """Returns the name of the time that the target limits."""
    return "TTFT" if request.targets_first_token else "TPOT" if request.phase == "decode" else "step time"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def join_with_and(items: Iterable[str]) -> str:
    """Joins one or more items as in "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def format_cost(amount: float) -> str:
    """Formats a cost to three significant digits, because a few percent can decide a purchase."""
    return f"{amount:,.0f}" if amount >= 99.95 else f"{amount:#.3g}"


def format_rounded(value: float) -> str:
    """Formats a large predicted number to three significant digits, such as "427,000"."""
    return f"{float(f'{value:.3g}'):,.0f}"


def format_money(request: PlanRequest, amount: float) -> str:
    """Puts a symbol before the amount, and a code such as EUR after it."""
    currency = printable(request.currency)
    return f"{format_cost(amount)} {currency}" if currency.isalpha() else f"{currency}{format_cost(amount)}"


def format_hourly_cost(request: PlanRequest, amount: float) -> str:
    return f"{format_money(request, amount)} per hour, or {format_money(request, amount * HOURS_PER_MONTH)} per month"


def format_likely(estimate: Estimate, unit: str, format_value: Callable[[float], str] = format_number) -> str:
    value, low, high = map(format_value, estimate)
    return f"{value} {unit} (likely {low} to {high})"


def format_range(estimate: Estimate | None) -> str:
    return f"{format_number(estimate.low)}-{format_number(estimate.high)}" if estimate else ""


def format_ratio(ratio: Estimate) -> str:
    """Returns a cell such as "1.52 (1.10-2.05)"."""
    value, low, high = (f"{each:.2f}" if ratio.high < 10 else f"{each:.1f}" for each in ratio)
    return f"{value} ({low}-{high})"
