"""Puts the sections of a plan's report in order."""

from collections.abc import Iterator, Sequence

from epsim.report.console import Block, heading, table_from_columns
from epsim.report.plan.crossovers import baseline_blocks, overlap_blocks
from epsim.report.plan.formatting import library_label, topology_label
from epsim.report.plan.notes import note_blocks
from epsim.report.plan.recommendation import describe_alternatives
from epsim.report.plan.tables import (
    communication_table,
    describe_ties,
    largest_batch_table,
    memory_table,
    serving_table,
)
from epsim.report.plan.warnings_and_failures import finding_blocks
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.selection import best_per, group_by, topology_and_ep
from epsim.studies.plan.step_time import ComputeProfile


def plan_blocks(plan: Plan, *, all_libraries: bool = False) -> list[Block]:
    """Returns everything that follows the headline.

    Without `all_libraries`, a table shows only the best library for each topology and EP size.
    """
    request = plan.request

    def select_rows(candidates: Sequence[Candidate]) -> list[Candidate]:
        return best_per(candidates, lambda each: each if all_libraries else topology_and_ep(each))

    blocks: list[Block] = [*describe_alternatives(plan)]
    shown: list[Candidate] = []
    for batch in group_by(plan.candidates, lambda each: each.tokens).values():
        if rows := select_rows(batch):
            blocks += _batch_blocks(rows)
            shown += rows
    if largest := select_rows(plan.at_largest_batch):
        counted = "" if request.has_compute_times else ", counting communication alone"
        blocks.append(heading(f"The largest batch within a TPOT of {request.target_ms:g} ms{counted}"))
        blocks += [largest_batch_table(largest), *describe_ties(largest)]
    blocks += [*baseline_blocks(plan), *overlap_blocks(plan), *_memory_blocks(plan), *finding_blocks(plan, shown)]
    return [*blocks, *note_blocks(plan, shown + largest, all_libraries=all_libraries)]


def input_blocks(plan: Plan) -> list[Block]:
    """Returns a table of the hardware, compute times and prices, for a reader who did not type the command."""
    request = plan.request
    names = request.topologies
    topologies = {each.deployment.topology: each.job.topology for each in plan.candidates}

    def format_profile(profile: ComputeProfile | None) -> str:
        samples = sorted(profile.times_us.items()) if profile else []
        return ", ".join(f"{time_us:g} at {tokens:,}" for tokens, time_us in samples)

    columns = {
        "topology": [request.short_name(name) for name in names],
        "GPU": [topologies[name].gpu.name for name in names],
        "memory\n(GiB)": [f"{topologies[name].gpu.memory_gib:g}" for name in names],
        "NICs\nper node": [str(topologies[name].nics_per_node) for name in names],
        "attention (us)\nat tokens per GPU": [format_profile(request.attention_profiles.get(name)) for name in names],
        "experts (us)\nat tokens per GPU": [format_profile(request.expert_profiles.get(name)) for name in names],
        "$ per\nGPU-hour": [f"{request.prices[name]:g}" for name in names if request.prices],
    }
    return [heading("What was compared"), table_from_columns(columns, left=("topology", "GPU"))]


def _batch_blocks(rows: Sequence[Candidate]) -> Iterator[Block]:
    """Yields the tables for one batch."""
    request, batch = rows[0].request, f"{rows[0].tokens:,} tokens per GPU"
    yield heading(f"Communication per layer and per step, at {batch}")
    yield communication_table(rows)
    if request.compares_batches:
        counted = "" if request.has_compute_times else ", counting communication alone"
        yield heading(f"Serving at {batch}{counted}")
        yield serving_table(rows)
    yield from describe_ties(rows)


def _memory_blocks(plan: Plan) -> Iterator[Block]:
    with_limit = (each for each in plan.candidates if each.deployment in plan.buffer_limits)
    if rows := best_per(with_limit, lambda each: each.deployment):
        rows.sort(key=lambda each: (topology_label(each), library_label(each), each.deployment.ep))
        yield heading("Memory per GPU, and the largest max_tokens that the library accepts and that fits")
        yield memory_table(rows, plan.buffer_limits)
