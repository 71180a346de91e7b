"""The answer to a demand: the prefill and decode pools on each topology, with their GPUs, racks and cost."""

from collections.abc import Iterator

from epsim.report.blocks import Block
from epsim.report.console import format_number, heading, printable
from epsim.report.plan.formatting import (
    count_of,
    format_cost,
    format_hourly_cost,
    format_likely,
    format_money,
    format_ratio,
    latency_name,
    library_label,
    topology_label,
)
from epsim.report.plan.notes import describe_assumptions
from epsim.report.plan.recommendation import describe_margin, describe_memory_limit, explain_missing_topologies
from epsim.report.plan.tables import compact_table, step_table
from epsim.report.plan.warnings_and_failures import summarise_warnings
from epsim.studies.plan.demand import DemandPlan, Pool, SizedCluster
from epsim.studies.plan.selection import score_ratio
from epsim.studies.step.overlap_schedules import NO_OVERLAP


def demand_headline(plan: DemandPlan) -> str:
    if not plan.eligible:
        return "No topology meets both targets" + (f" with {plan.demand.max_gpus:,} GPUs." if plan.clusters else ".")
    best, request = plan.eligible[0], plan.decode.request
    sentence = f"{topology_label(best.decode.candidate)} is recommended for {plan.demand.requests_per_s:,g} requests/s:"
    sentence += f" {best.gpus:,} GPUs" + (f" in {count_of(best.racks, 'rack')}" if best.racks else "")
    if cost := best.cost_per_million_tokens:
        sentence += f", for {format_hourly_cost(request, best.score)}"
        sentence += f", which is {format_money(request, cost)} per million output tokens"
    return f"{sentence}."


def demand_blocks(plan: DemandPlan) -> Iterator[Block]:
    """Yields what follows the headline on the first screen."""
    if clusters := plan.eligible:
        best = clusters[0]
        yield from (_describe_pool("Prefill", best.prefill), _describe_pool("Decode", best.decode))
        busy = format_likely(best.busy_gpus, "GPUs")
        yield f"The demand keeps {busy} busy. Whole groups, and whole nodes or NVLink racks, are bought."
        if any(pool.busy_gpus == pool.gpus_for_kv_transfer for pool in (best.prefill, best.decode)):
            yield "The network sets the size of a pool, because it must carry every prompt's KV cache."
        yield from ("", compact_table(_cluster_columns(clusters)), "")
        yield from describe_margin(plan.decode.request, {each.topology: each for each in clusters})
        yield from summarise_warnings([pool.candidate for each in clusters for pool in (each.prefill, each.decode)])
    for topology, gpus in plan.over_budget.items():
        yield f"{printable(plan.decode.request.short_name(topology))} needs {gpus:,} GPUs, which is more than --gpus."
    for phase, phase_plan in ("decode", plan.decode), ("prefill", plan.prefill):
        yield from (f"In {phase}, {sentence}" for sentence in explain_missing_topologies(phase_plan))
        if not phase_plan.eligible and phase_plan.usable:
            yield f"In {phase}, {printable(phase_plan.usable[0].step.whole.stages.why_unknown)}."
    yield (
        f"Requests of {plan.demand.input_tokens:,} input and {plan.demand.output_tokens:,} output tokens arrive evenly,"
        f" at that rate and with no cached prefixes. {describe_assumptions(plan.decode, 'Decode assumes')}"
    )


def _describe_pool(name: str, pool: Pool) -> str:
    candidate = pool.candidate
    schedule = candidate.step.fastest.schedule
    return (
        f"{name}: {count_of(pool.groups, 'group')} of EP{candidate.deployment.ep} with {library_label(candidate)}"
        f"{'' if schedule is NO_OVERLAP else f' and {schedule.title}'}, at a batch of {candidate.tokens:,}."
        f" The {latency_name(candidate.request)} is {format_likely(candidate.latency_ms, 'ms')}."
        f" {describe_memory_limit(candidate)}"
    ).strip()


def _cluster_columns(clusters: list[SizedCluster]) -> dict[str, list[str]]:
    currency, first = clusters[0].decode.candidate.request.currency, clusters[0]

    def groups(pool: Pool) -> str:
        return f"{pool.groups:,} x EP{pool.candidate.deployment.ep}"

    return {
        "topology": [topology_label(each.decode.candidate) for each in clusters],
        "prefill": [groups(each.prefill) for each in clusters],
        "decode": [groups(each.decode) for each in clusters],
        "GPUs": [f"{each.gpus:,}" for each in clusters],
        "racks": [f"{each.racks:,}" if each.racks else "" for each in clusters],
        f"{currency} per\nhour": [format_cost(each.score) if each.price else "" for each in clusters],
        f"{'cost' if first.price else 'GPUs'} over\nthe first": [
            "" if each is first else format_ratio(score_ratio(each, first)) for each in clusters
        ],
        "evidence": [each.evidence for each in clusters],
    }


def demand_detail_blocks(plan: DemandPlan) -> Iterator[Block]:
    if plan.eligible:
        yield from (
            heading("The TTFT of each prefill pool"),
            step_table([each.prefill.candidate for each in plan.eligible]),
        )
        yield from (
            heading("The TPOT of each decode pool"),
            step_table([each.decode.candidate for each in plan.eligible]),
        )
        rates = (
            f"{topology_label(each.decode.candidate)} {format_number(each.prefill.candidate.tokens_per_s_per_gpu)}"
            for each in plan.eligible
        )
        yield f"Prefill's tokens/s per GPU are: {'; '.join(rates)}. The tables below are of decode alone."
