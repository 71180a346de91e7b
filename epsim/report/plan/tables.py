"""The tables of a plan that have one row per candidate."""

from collections.abc import Callable, Mapping, Sequence

from epsim._util.units_and_rounding import GIB
from epsim.report.blocks import Table
from epsim.report.console import MIN_PIPED_WIDTH, format_number, table_from_columns
from epsim.report.plan.formatting import (
    format_cost,
    format_range,
    format_ratio,
    latency_name,
    library_label,
    topology_label,
)
from epsim.studies.plan.buffer_limit import BufferLimit
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.deployments import Deployment
from epsim.studies.plan.selection import score_ratio

Columns = dict[str, Callable[[Candidate], str]]
"""For each header, the function that gives a candidate's cell. A column whose cells are all empty is left out."""

_LEFT_ALIGNED = ("topology", "library", "limited\nby", "evidence", "overlap", "target", "limited by")
_EVIDENCE: Columns = {"evidence": lambda each: each.evidence.label}


def ranking_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of batch, latency, throughput and cost, with each row's ratio to the first."""
    request = rows[0].request
    return _candidate_table(
        rows,
        {
            "batch\nper GPU": lambda each: f"{each.tokens:,}",
            f"{latency_name(request)}\n(ms)": lambda each: format_number(each.latency_ms.value),
            "tokens/s\nper GPU": lambda each: f"{each.tokens_per_s_per_gpu:,.0f}",
            f"{request.currency} per M\ntokens": lambda each: format_cost(each.score) if each.price else "",
            f"{'cost' if request.prices else 'GPU time'} over\nthe first": lambda each: (
                "" if each is rows[0] else format_ratio(score_ratio(each, rows[0]))
            ),
        }
        | _EVIDENCE,
    )


def step_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of each step's overlap and range."""
    return _candidate_table(
        rows,
        {
            "batch": lambda each: f"{each.tokens:,}",
            "overlap": lambda each: each.step.fastest.schedule.name,
            "time\n(ms)": lambda each: format_number(each.latency_ms.value),
            "likely\nrange": lambda each: format_range(each.latency_ms),
            "no\noverlap": lambda each: format_number(each.latency_ms_of(each.step.plain.step_ms)),
            "exposed\n(us)": lambda each: format_number(each.step.fastest.exposed_us),
            "target": _compare_with_target,
        }
        | _EVIDENCE,
    )


def communication_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of dispatch and combine times, bottlenecks and buffer sizes."""

    def call_times(each: Candidate) -> str:
        return " + ".join(f"{call.time_us:.0f}" for call in each.run.calls.values())

    return _candidate_table(
        rows,
        {
            "batch\nper GPU": lambda each: f"{each.tokens:,}",
            "dispatch +\ncombine (us)": call_times,
            "per step\n(ms)": lambda each: format_number(each.communication_ms and each.communication_ms.value),
            "likely\nrange": lambda each: format_range(each.communication_ms),
            "limited\nby": lambda each: each.run.bottleneck_kind or "-",
            "SMs": lambda each: str(each.run.num_sms),
            "evidence": lambda each: each.run.result.evidence,
        },
    )


def training_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of one MoE layer's communication in a forward and a backward pass."""

    def if_known(time_us: Callable[[Candidate], float]) -> Callable[[Candidate], str]:
        return lambda each: "" if each.step.is_floor else format_number(time_us(each) / 1e3)

    return _candidate_table(
        rows,
        {
            "tokens\nper GPU": lambda each: f"{each.tokens:,}",
            "forward\ncalls (ms)": lambda each: format_number(each.step.whole.communication_us / 1e3),
            "backward\ncalls (ms)": lambda each: format_number(each.step.backward_us / 1e3),
            "exposed\n(ms)": if_known(lambda each: each.step.fastest.exposed_us),
            "layer\n(ms)": if_known(lambda each: each.step.fastest.layer_us),
        }
        | _EVIDENCE,
    )


def _compare_with_target(candidate: Candidate) -> str:
    """Says "meets" or "misses" only if the whole likely range is on one side."""
    target_ms, (value, low, high) = candidate.request.target_ms, candidate.latency_ms
    if target_ms is None:
        return ""
    if value > target_ms:
        return "misses" if low > target_ms else "may meet"
    return "may miss" if high > target_ms else "meets"


def memory_table(rows: Sequence[Candidate]) -> Table:
    """Returns the table of each rank's memory, in GiB."""
    return _candidate_table(
        rows,
        {
            "batch\nper GPU": lambda each: f"{each.tokens:,}",
            "experts": lambda each: _format_gib(each.memory.expert_bytes),
            "other\nweights": lambda each: _format_gib(each.memory.other_weight_bytes),
            "KV\ncache": lambda each: _format_gib(each.memory.kv_cache_bytes),
            "buffers": lambda each: _format_gib(each.memory.buffer_bytes),
            "reserve": lambda each: _format_gib(each.memory.reserve_bytes),
            "free": lambda each: _format_gib(each.memory.free_bytes),
        },
    )


def buffer_limit_table(rows: Sequence[Candidate], limits: Mapping[Deployment, BufferLimit]) -> Table:
    def largest_max_tokens(each: Candidate) -> str:
        limit = limits[each.deployment]
        return f"{limit.max_tokens:,}" if limit.finding_id else "any"

    return _candidate_table(
        rows,
        {
            "largest\nmax_tokens": largest_max_tokens,
            "its buffers\n(GiB)": lambda each: f"{limits[each.deployment].buffer_bytes / GIB:.2f}",
            "limited by": lambda each: limits[each.deployment].finding_id or "-",
        },
    )


def _candidate_table(rows: Sequence[Candidate], columns: Columns) -> Table:
    """Returns a table whose first columns name the candidate."""
    names: Columns = {"topology": topology_label, "EP": lambda each: str(each.deployment.ep), "library": library_label}
    return compact_table({header: [cell(each) for each in rows] for header, cell in (names | columns).items()})


def compact_table(columns: dict[str, list[str]]) -> Table:
    """Returns a table that gets narrower gaps if it is too wide, because wrapped names are harder to read."""
    grid = table_from_columns(columns, left=_LEFT_ALIGNED)
    lines_by_column = ([*str(column.header).split("\n"), *map(str, column.cells)] for column in grid.columns)
    if sum(max(map(len, lines)) + 2 for lines in lines_by_column) - 2 > MIN_PIPED_WIDTH:
        grid.gap = 1
    return grid


def _format_gib(size_bytes: int | None) -> str:
    if size_bytes is None:
        return ""
    return f"{size_bytes / GIB:.{1 if size_bytes >= 10 * GIB else 2}f}"
