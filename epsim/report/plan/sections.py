"""Puts the sections of a plan's report in order: an answer that fits one screen, and then the details."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from epsim.report.blocks import Block
from epsim.report.console import format_number, heading, table_from_columns
from epsim.report.plan import tables
from epsim.report.plan.crossovers import baseline_blocks, overlap_blocks
from epsim.report.plan.formatting import library_label, topology_label
from epsim.report.plan.notes import describe_assumptions, note_blocks
from epsim.report.plan.recommendation import describe_alternatives, describe_purchase
from epsim.report.plan.warnings_and_failures import finding_blocks, summarise_warnings
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.selection import best_per, group_by, topology_and_ep
from epsim.studies.step.own_times import ComputeProfile

_MAX_ANSWER_ROWS = 12
_MAX_FLOOR_ROWS = 30


def answer_blocks(plan: Plan, *, all_libraries: bool = False) -> list[Block]:
    """Returns what follows the headline on the first screen."""
    rows = _answer_rows(plan, all_libraries=all_libraries)
    blocks: list[Block] = [*describe_purchase(plan.eligible[0])] if plan.eligible else []
    if rows:
        make_table = tables.training_table if plan.request.phase == "training" else tables.communication_table
        blocks += ["", (tables.ranking_table if plan.eligible else make_table)(rows), ""]
    return [*blocks, *describe_alternatives(plan), *summarise_warnings(rows), describe_assumptions(plan)]


def _answer_rows(plan: Plan, *, all_libraries: bool) -> list[Candidate]:
    """Returns the best candidate of each group, for the finest grouping that was searched and fits the screen."""
    request, candidates = plan.request, plan.eligible or _unranked(plan)
    groupings: list[Callable[[Candidate], Hashable]] = [lambda each: each.topology]
    if request.scope != "every topology" or not request.searches_batches:
        groupings.insert(0, topology_and_ep)
    if not (request.searches_batches and plan.eligible):
        groupings.insert(0, lambda each: (*topology_and_ep(each), each.tokens))
    if all_libraries:
        return list(candidates)
    max_rows = _MAX_ANSWER_ROWS if plan.eligible else _MAX_FLOOR_ROWS
    if not plan.eligible:
        groupings.pop()  # One row per topology would rank its EP sizes.
    choices = [best_per(candidates, key) for key in groupings]
    return next((rows for rows in choices if len(rows) <= max_rows), choices[-1])


def _unranked(plan: Plan) -> list[Candidate]:
    """Returns the floors or the layers of training, by topology, EP size and batch. The best library comes first."""
    if not plan.usable:
        return []
    working = [each for each in plan.candidates if not each.failure] or plan.usable
    order = plan.request.topologies.index
    return sorted(working, key=lambda each: (order(each.topology), each.deployment.ep, each.tokens))


def detail_blocks(plan: Plan, *, all_libraries: bool = False) -> list[Block]:
    """Returns the details. Without `all_libraries`, a table has only the best library for each topology and EP size."""
    request = plan.request

    def select_rows(candidates: Sequence[Candidate]) -> list[Candidate]:
        return best_per(candidates, lambda each: each if all_libraries else topology_and_ep(each))

    sections = {}
    if request.searches_batches and plan.eligible:
        sections["at the best batch"] = select_rows(plan.eligible)
    if request.stated_batches or not sections:
        by_batch = group_by(plan.candidates, lambda each: each.tokens).values()
        sections |= {
            f"in {each[0].shape.phase} at a batch of {each[0].tokens:,}": select_rows(each) for each in by_batch
        }
    blocks = [block for title, rows in sections.items() if rows for block in _batch_blocks(title, rows)]
    shown = [each for rows in sections.values() for each in rows]
    return [*blocks, *baseline_blocks(plan), *overlap_blocks(plan), *finding_blocks(plan, shown), *note_blocks(plan)]


def _batch_blocks(title: str, rows: Sequence[Candidate]) -> Iterator[Block]:
    if whole := [each for each in rows if not each.step.is_floor and each.shape.phase != "training"]:
        yield from (heading(f"Throughput {title}"), tables.ranking_table(whole))
        yield from (heading(f"Latency {title}"), tables.step_table(whole))
    yield from (heading(f"Communication {title}"), tables.communication_table(rows))
    yield from (heading(f"Memory per GPU in GiB {title}"), tables.memory_table(rows))


def buffer_limit_blocks(plan: Plan) -> Iterator[Block]:
    with_limit = (each for each in (*plan.candidates, *plan.at_largest_batch) if each.deployment in plan.buffer_limits)
    if rows := best_per(with_limit, lambda each: each.deployment):
        rows.sort(key=lambda each: (topology_label(each), library_label(each), each.deployment.ep))
        yield from (heading("Memory per GPU in GiB"), tables.memory_table(rows))
        yield heading("The largest max_tokens that the library accepts and whose buffers fit")
        yield tables.buffer_limit_table(rows, plan.buffer_limits)


def input_blocks(plan: Plan) -> list[Block]:
    """Returns a table of the hardware, compute times and prices, for a reader who did not type the command."""
    request = plan.request
    stages = {each.topology: each.step.whole.stages for each in plan.candidates}
    names = [name for name in request.topologies if name in stages]
    topologies = [stages[name].job.topology for name in names]

    def format_profile(profile: ComputeProfile | None) -> str:
        samples = sorted(profile.times_us.items()) if profile else []
        return ", ".join(f"{time_us:g} at {tokens:,}" for tokens, time_us in samples)

    columns = {
        "topology": [request.short_name(name) for name in names],
        "GPU": [each.gpu.name for each in topologies],
        "memory\n(GiB)": [f"{each.gpu.memory_gib:g}" for each in topologies],
        "memory\n(GB/s)": [f"{each.gpu.hbm_gbytes_s:,g}" for each in topologies],
        "BF16\nTFLOP/s": [
            format_number(peaks.tflops["bf16"] if (peaks := stages[name].peaks) else None) for name in names
        ],
        "NICs\nper node": [str(each.nics_per_node) for each in topologies],
        "attention (us)\nat a batch": [format_profile(request.attention_profiles.get(name)) for name in names],
        "experts (us)\nat a batch": [format_profile(request.expert_profiles.get(name)) for name in names],
        f"{request.currency} per\nGPU-hour": [f"{request.prices[name]:g}" for name in names if request.prices],
    }
    return [heading("What was compared"), table_from_columns(columns, left=("topology", "GPU"))]
