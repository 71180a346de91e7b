"""The notes that end a plan. They explain its columns and state what it assumes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from epsim.report.console import Block, heading, printable
from epsim.report.plan.formatting import deployment_label, join_with_and
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.request import DEFAULT_RESERVE_FRACTION, PlanRequest
from epsim.studies.plan.selection import best_per_topology


def note_blocks(plan: Plan, shown: Sequence[Candidate], *, all_libraries: bool) -> Iterator[Block]:
    """Yields the section "How to read this". `shown` holds the candidates that appear in the tables."""
    yield heading("How to read this")
    yield from _explain_tables(plan, all_libraries=all_libraries)
    yield from _explain_compute(plan.request)
    yield from _explain_memory(plan)
    yield from _explain_evidence(plan, shown)


def _explain_tables(plan: Plan, *, all_libraries: bool) -> Iterator[str]:
    request = plan.request
    model_name = printable(Path(request.base.workload.model or "").name)
    yield (
        f"A step is one forward pass of {model_name}, with a dispatch and a combine in each of its "
        f"{request.model.moe_layers} MoE layers. In decode, the time of a step is the time per output token (TPOT)."
    )
    layout = f"Rows are sorted by {'cost' if request.prices else 'GPU time'} per token"
    layout += ", and those that miss the target come last." if request.target_ms else "."
    if not all_libraries:
        layout += " Only the best library is shown for each EP size; --all shows every library."
    yield f"{layout} LL is low-latency mode."
    if request.compares_batches:
        yield '"Exposed" is the communication time per MoE layer that compute does not hide.'
    if request.prices:
        yield (
            "$ stands for the currency of --price. Costs assume that the GPUs in use are always busy, and do not count "
            "GPUs that are left over."
        )
    if any(each.tokens >= request.max_batch for each in plan.at_largest_batch):
        yield "A + marks a batch that reached --max-batch, where the search stops."


def _explain_compute(request: PlanRequest) -> Iterator[str]:
    if not request.has_compute_times:
        yield (
            "A ranking by communication alone favours a small EP size, which leaves each GPU more expert weights to "
            "read and less memory for the KV cache. Give --attention-us and --expert-us to include compute."
        )
        return
    yield (
        "Your compute times are taken to be exact and the same at every EP size, which favours a small EP size. "
        "A dense layer is counted with the same compute time as an MoE layer."
    )
    if request.overlap:
        yield (
            "Two-batch overlap is not simulated. Its time comes from a formula for the best case. The likely range, "
            "exposed time, throughput and cost are those of the faster choice, with or without overlap."
        )
    if any(
        len(each.times_us) == 1 for each in (*request.attention_profiles.values(), *request.expert_profiles.values())
    ):
        yield (
            "A compute time that is given for only one batch is scaled in proportion to the batch, which favours "
            "overlap and small batches."
        )


def _explain_memory(plan: Plan) -> Iterator[str]:
    request = plan.request
    reserve = f"{DEFAULT_RESERVE_FRACTION:.0%}" if request.reserve_gib is None else f"{request.reserve_gib:g} GiB"
    reserved = f"a reserve of {reserve} of each GPU for attention and the KV cache"
    if request.model.moe_intermediate_size:
        yield f"The memory check counts the buffers, {request.weight_bits}-bit expert weights, and {reserved}."
    else:
        yield f"The memory check counts the buffers and {reserved}. It leaves out the experts, whose size is unknown."
    redundant = {each.deployment.ep: each.job.workload.redundant_experts for each in plan.candidates}
    if counts := [f"{count} at EP{ep}" for ep, count in sorted(redundant.items()) if count]:
        yield f"The number of redundant experts is {join_with_and(counts)}."


def _explain_evidence(plan: Plan, shown: Sequence[Candidate]) -> Iterator[str]:
    if any(each.run.result.evidence == "calibrated" for each in shown):
        yield "The likely range of a calibrated row comes from the simulator's errors on held-out measurements."
    if any(each.is_extrapolated for each in shown):
        yield (
            "An extrapolated row has something that no measurement has, so its likely range is wider. "
            "--json gives the reason for each row."
        )
    for best in best_per_topology(plan.eligible):
        if best.is_extrapolated and (reasons := best.run.result.evidence_notes):
            yield f"{deployment_label(best)} is extrapolated: {printable(reasons[0]).removesuffix('.')}."
