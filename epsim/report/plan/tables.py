"""The tables of a plan that have one row per candidate."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.table import Table

from epsim._util.units_and_rounding import GIB
from epsim.report.console import MIN_PIPED_WIDTH, format_number, table_from_columns
from epsim.report.plan.formatting import format_cost, library_label, topology_label
from epsim.studies.plan.buffer_limit import BufferLimit
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment
from epsim.studies.plan.selection import are_tied
from epsim.studies.run_summary import Estimate

Columns = dict[str, Callable[[Candidate], str]]
"""For each header, the function that gives a candidate's cell. A column whose cells are all empty is left out."""

_LEFT_ALIGNED = ("topology", "library", "limited\nby", "evidence", "overlap", "target", "limited by")
_LOWER_BOUND_HEADER = "TPOT (ms)\nlower bound"
_THROUGHPUT_AND_COST: Columns = {
    "tokens/s\nper GPU": lambda each: f"{each.tokens_per_s_per_gpu.value:,.0f}",
    "$/M\ntokens": lambda each: format_cost(cost.value) if (cost := each.cost_per_million_tokens) else "",
}


def communication_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of dispatch and combine times, bottlenecks and buffer sizes."""

    def call_times(each: Candidate) -> str:
        return " + ".join(f"{phase.time_us:.0f}" for phase in each.run.result.phases.values())

    return _candidate_table(
        rows,
        {
            "dispatch +\ncombine (us)": call_times,
            "step\n(ms)": lambda each: format_number(each.communication_ms and each.communication_ms.value),
            "likely\nrange": lambda each: _format_range(each.communication_ms),
            "limited\nby": lambda each: each.run.bottleneck_kind or "-",
            "SMs": lambda each: str(each.run.num_sms),
            "buffer\n(GiB)": lambda each: _format_gib(each.run.result.buffer_bytes),
            "evidence": lambda each: each.run.result.evidence,
        },
    )


def serving_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of TPOT, throughput and cost at one batch."""
    serial_header = "TPOT (ms)\nno overlap" if rows[0].request.has_compute_times else _LOWER_BOUND_HEADER
    columns: Columns = {
        serial_header: lambda each: format_number(step.step_ms.value if (step := each.serial_step) else None),
        "with\noverlap": lambda each: format_number(step.step_ms.value) if (step := each.overlapped_step) else "",
        "likely\nrange": lambda each: _format_range(each.step_ms),
        "exposed\n(us)": lambda each: format_number(step.exposed_us if (step := each.fastest_step) else None),
    }
    return _candidate_table(rows, columns | _THROUGHPUT_AND_COST | {"target": _compare_with_target})


def _compare_with_target(candidate: Candidate) -> str:
    """Says "meets" or "misses" only if the whole likely range is on one side. A lower bound never says "meets"."""
    target_ms, (value, low, high) = candidate.request.target_ms, candidate.step_ms
    if target_ms is None:
        return ""
    if value > target_ms:
        return "misses" if low > target_ms else "may meet"
    return "may miss" if high > target_ms or not candidate.request.has_compute_times else "meets"


def largest_batch_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of each deployment at the largest batch that meets the target."""
    request = rows[0].request

    def batch(each: Candidate) -> str:
        return f"{each.tokens:,}+" if each.tokens >= request.max_batch else f"{each.tokens:,}"

    tpot_header = "TPOT\n(ms)" if request.has_compute_times else _LOWER_BOUND_HEADER
    columns: Columns = {
        "tokens\nper GPU": batch,
        tpot_header: lambda each: format_number(each.step_ms.value),
        "likely\nrange": lambda each: _format_range(each.step_ms),
    }
    if request.has_compute_times:
        columns["overlap"] = lambda each: "yes" if each.uses_overlap else "no"
    return _candidate_table(rows, columns | _THROUGHPUT_AND_COST | {"evidence": lambda each: each.run.result.evidence})


def memory_table(rows: Sequence[Candidate], limits: Mapping[Deployment, BufferLimit]) -> Table:
    """Returns the table of memory per GPU, with the largest `max_tokens` of each deployment."""

    def largest_max_tokens(each: Candidate) -> str:
        limit = limits[each.deployment]
        return f"{limit.max_tokens:,}" if limit.finding_id else "any"

    return _candidate_table(
        rows,
        {
            "experts\n(GiB)": lambda each: f"{each.weight_bytes / GIB:.1f}",
            "buffer\n(GiB)": lambda each: _format_gib(each.run.result.buffer_bytes),
            "free\n(GiB)": lambda each: f"{each.free_bytes / GIB:.1f}",
            "largest\nmax_tokens": largest_max_tokens,
            "its\nbuffer\n(GiB)": lambda each: _format_gib(limits[each.deployment].buffer_bytes),
            "limited by": lambda each: limits[each.deployment].finding_id or "-",
        },
    )


def describe_ties(rows: Sequence[Candidate]) -> Iterator[str]:
    """Yields a sentence that lists each pair of rows whose likely ranges overlap, if there are any."""
    tied_later_rows = {
        number: [other for other in range(number + 1, len(rows) + 1) if are_tied(each, rows[other - 1])]
        for number, each in enumerate(rows, 1)
    }
    if pairs := [f"{number} from {_format_rows(others)}" for number, others in tied_later_rows.items() if others]:
        ranges = "cost ranges" if rows[0].cost_per_million_tokens else "likely ranges"
        yield f"These rows cannot be told apart, because their {ranges} overlap: {'; '.join(pairs)}."


def _format_rows(numbers: Sequence[int]) -> str:
    """Formats sorted row numbers, so that 2, 3, 4 and 7 become "2-4, 7"."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))


def _candidate_table(rows: Sequence[Candidate], columns: Columns) -> Table:
    """Returns a table with each candidate's number and name, followed by `columns`."""
    names: Columns = {
        "topology": topology_label,
        "EP\nsize": lambda each: str(each.deployment.ep),
        "library": library_label,
    }
    cells = {header: [cell(each) for each in rows] for header, cell in (names | columns).items()}
    grid = table_from_columns({"#": [str(index + 1) for index in range(len(rows))]} | cells, left=_LEFT_ALIGNED)
    # A table that is too wide gets narrower gaps first, because wrapped names are harder to read.
    lines_by_column = ([*str(column.header).split("\n"), *map(str, column.cells)] for column in grid.columns)
    if sum(max(map(len, lines)) + 2 for lines in lines_by_column) - 2 > MIN_PIPED_WIDTH:
        grid.padding = (0, 1, 0, 0)
    return grid


def _format_range(estimate: Estimate | None) -> str:
    return f"{format_number(estimate.low)}-{format_number(estimate.high)}" if estimate else ""


def _format_gib(size_bytes: int | None) -> str:
    return f"{(size_bytes or 0) / GIB:.2f}"
