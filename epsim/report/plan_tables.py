"""A plan's candidates by name, and in tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.table import Table

from epsim._util.sizes import GIB
from epsim.report.console import figure, filled, printable
from epsim.studies.plan.batch_limits import Ceiling
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment
from epsim.studies.plan.ranking import alike
from epsim.studies.run_summary import Estimate

Columns = dict[str, Callable[[Candidate], str]]

_LEFT = ("topology", "library", "limit", "evidence", "overlap", "target", "stopped by")
_WIDTH = 100
_MODES = {None: "", "low_latency": " LL", "normal": " normal"}


def library_of(candidate: Candidate) -> str:
    return candidate.deployment.library + _MODES[candidate.deployment.mode]


def topology_of(candidate: Candidate) -> str:
    return printable(candidate.request.label(candidate.deployment.topology))


def name_of(candidate: Candidate) -> str:
    return f"{topology_of(candidate)} with {library_of(candidate)} at EP{candidate.deployment.ep}"


def money(amount: float) -> str:
    """Three digits, since costs that differ by a few percent decide a purchase."""
    return f"{amount:,.0f}" if amount >= 99.95 else f"{amount:#.3g}"


def communication_table(rows: Sequence[Candidate]) -> Table:
    def calls(each: Candidate) -> str:
        return " + ".join(f"{phase.time_us:.0f}" for phase in each.point.result.phases.values())

    return _table(
        rows,
        {
            "dispatch +\ncombine us": calls,
            "ms a\nstep": lambda each: figure(each.communication_ms and each.communication_ms.value),
            "likely": lambda each: _span(each.communication_ms),
            "limit": lambda each: each.point.limit or "-",
            "SMs": lambda each: str(each.point.num_sms),
            "buffer\nGiB": lambda each: _gib(each.point.result.buffer_bytes),
            "evidence": lambda each: each.point.result.evidence,
        },
    )


def serving_table(rows: Sequence[Candidate]) -> Table:
    columns: Columns = {
        "ms a step\nin turn": lambda each: figure(each.plain.step_ms.value if each.plain else None),
        "with\noverlap": lambda each: figure(each.two_batch.step_ms.value) if each.two_batch else "",
        "likely": lambda each: _span(each.step_ms),
        "exposed\nus/layer": lambda each: figure(each.schedule.exposed_us if each.schedule else None),
    }
    return _table(rows, columns | _YIELD | {"target": _against_target})


def _against_target(candidate: Candidate) -> str:
    """Only a whole range on one side is a plain yes or no, and a floor can never say yes."""
    target_ms, (value, low, high) = candidate.request.target_ms, candidate.step_ms
    if target_ms is None:
        return ""
    if value > target_ms:
        return "misses" if low > target_ms else "may meet"
    return "may miss" if high > target_ms or candidate.request.is_floor else "meets"


def largest_batch_table(rows: Sequence[Candidate]) -> Table:
    def overlap(each: Candidate) -> str:
        return "" if each.request.is_floor else "yes" if each.schedule is each.two_batch else "no"

    return _table(
        rows,
        {
            "batch": lambda each: f"{each.tokens:,}" + "+" * (each.tokens >= each.request.max_batch),
            "ms a\nstep": lambda each: figure(each.step_ms.value),
            "likely": lambda each: _span(each.step_ms),
            "overlap": overlap,
        }
        | _YIELD
        | {"evidence": lambda each: each.point.result.evidence},
    )


def memory_table(rows: Sequence[Candidate], ceilings: Mapping[Deployment, Ceiling]) -> Table:
    def largest(each: Candidate) -> str:
        ceiling = ceilings[each.deployment]
        return f"{ceiling.max_tokens:,}" if ceiling.beyond else "any"

    return _table(
        rows,
        {
            "experts": lambda each: f"{each.weight_bytes / GIB:.1f}",
            "buffer": lambda each: _gib(each.point.result.buffer_bytes),
            "free": lambda each: f"{each.free_bytes / GIB:.1f}",
            "largest": largest,
            "its\nbuffer": lambda each: _gib(ceilings[each.deployment].buffer_bytes),
            "stopped by": lambda each: ceilings[each.deployment].beyond or "-",
        },
    )


def ties(rows: Sequence[Candidate]) -> Iterator[str]:
    """Each pair of rows whose ranges overlap, once."""
    later = {
        number: [other for other in range(number + 1, len(rows) + 1) if alike(each, rows[other - 1])]
        for number, each in enumerate(rows, 1)
    }
    if pairs := [f"{number} from {_stretches(others)}" for number, others in later.items() if others]:
        ranges = "Ranges of cost" if rows[0].cost else "Ranges"
        yield f"{ranges} overlap, so these rows cannot be told apart: {'; '.join(pairs)}."


def _stretches(numbers: Sequence[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))


def _table(rows: Sequence[Candidate], columns: Columns) -> Table:
    columns = {"topology": topology_of, "EP": lambda each: str(each.deployment.ep), "library": library_of} | columns
    cells = {header: [cell(each) for each in rows] for header, cell in columns.items()}
    grid = filled({"#": [str(number + 1) for number in range(len(rows))]} | cells, left=_LEFT)
    # A table that is too wide closes up, and only then do its names fold.
    lines = ([*str(column.header).split("\n"), *map(str, column.cells)] for column in grid.columns)
    if sum(max(map(len, column)) + 2 for column in lines) - 2 > _WIDTH:
        grid.padding = (0, 1, 0, 0)
    return grid


_YIELD: Columns = {
    "tokens/s\na GPU": lambda each: f"{each.tokens_s_gpu.value:,.0f}",
    "cost a\nMtoken": lambda each: money(each.cost.value) if each.cost else "",
}


def _span(estimate: Estimate | None) -> str:
    return f"{figure(estimate.low)}-{figure(estimate.high)}" if estimate else ""


def _gib(size_bytes: int | None) -> str:
    return f"{(size_bytes or 0) / GIB:.2f}"
