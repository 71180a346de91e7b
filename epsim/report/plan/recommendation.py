"""The sentences that open a plan: what to buy, what it costs, how certain that is, and what would change it."""

from collections.abc import Iterator, Mapping
from functools import partial

from epsim.report.console import format_number, printable
from epsim.report.plan.formatting import (
    batch_label,
    count_of,
    deployment_label,
    format_hourly_cost,
    format_likely,
    format_money,
    format_rounded,
    join_with_and,
    latency_name,
    library_label,
    topology_label,
)
from epsim.studies.plan import placement
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.gpu_memory import DOES_NOT_FIT
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.request import PlanRequest
from epsim.studies.plan.selection import Scored, are_tied, best_per, best_per_topology, topology_and_ep
from epsim.studies.run_summary import Estimate
from epsim.studies.step.error_sources import with_range
from epsim.studies.step.overlap_schedules import NO_OVERLAP


def plan_headline(plan: Plan) -> str:
    """Names the best candidate at its best batch, or says why the plan recommends none."""
    request = plan.request
    if plan.eligible:
        return f"{_describe_best(plan.eligible)}."
    if not plan.usable:
        if all(each.failure for each in plan.searched):
            return "No candidate works, for the reasons below."
        return f"No candidate meets the {latency_name(request)} target of {request.target_ms:g} ms at any batch."
    if request.phase == "training":
        return "These are the times of one MoE layer in training. They are not a whole step, so nothing is recommended."
    return (
        f"These times count communication alone, since {printable(plan.usable[0].step.whole.stages.why_unknown)}."
        " Real steps take far longer, so nothing is ranked or priced."
    )


def _describe_best(ranked: list[Candidate]) -> str:
    best, request = ranked[0], ranked[0].request
    if cost := best.cost_per_million_tokens:
        claim, figure = "the cheapest", format_likely(cost, "per million tokens", partial(format_money, request))
    else:
        rate, (_, low, high) = best.tokens_per_s_per_gpu, with_range(1.0, best.score_sources)
        claim = "the fastest per GPU"
        figure = format_likely(Estimate(rate, rate / high, rate / low), "tokens/s per GPU", format_rounded)
    if any(each.score < best.score for each in ranked):
        claim += " that measurements support" if best.has_measured_hardware else " that is known to run"
    within = f" within a {latency_name(request)} of {request.target_ms:g} ms" if request.target_ms else ""
    return f"{deployment_label(best)} is recommended as {claim}{within}: {figure}, at {batch_label(best)}"


def describe_purchase(best: Candidate) -> Iterator[str]:
    """Yields the sentences on the whole cluster and on the latency."""
    request, ep, latency_ms = best.request, best.deployment.ep, best.latency_ms
    gpus = best.replicas * ep
    racks = placement.count_racks(best.cluster, placement.count_units(best.cluster, (ep, best.replicas)))
    sentence = f"The budget holds {count_of(best.replicas, 'such group')}, on {gpus:,} of its {request.gpus:,} GPUs"
    sentence += f" in {count_of(racks, 'rack')}" if racks else ""
    sentence += f". Those serve {format_rounded(gpus * best.tokens_per_s_per_gpu)} tokens/s"
    yield f"{sentence}, and cost {format_hourly_cost(request, gpus * best.price)}." if best.price else f"{sentence}."
    sentence = f"The {latency_name(request)} is {format_likely(latency_ms, 'ms')}"
    if (schedule := best.step.fastest.schedule) is not NO_OVERLAP:
        sentence += (
            f" with {schedule.title}, and {format_number(best.latency_ms_of(best.step.plain.step_ms))} ms without"
        )
    yield f"{sentence}. {_describe_batch_limit(best)}".strip()


def _describe_batch_limit(best: Candidate) -> str:
    request = best.request
    if request.target_ms and best.latency_ms.high > request.target_ms:
        allowed = " The cost's range counts that." if best.price and best.cost_per_step_time > 1 else ""
        return f"A slower step would need a smaller batch.{allowed}"
    if not request.target_ms:
        return "Give --target-ms to compare the candidates at their best batches."
    return "The search stopped at --max-batch." if best.tokens >= request.max_batch else ""


def describe_margin(request: PlanRequest, choices: Mapping[str, Scored]) -> Iterator[str]:
    """Says which topologies cannot be told from the best, and what would change the winner.

    `choices` holds each topology's best, by topology and with the recommended one first.
    """
    (best_name, best), *others = choices.items()
    if not others:
        return
    names = {topology: printable(request.short_name(topology)) for topology in choices}
    if tied := [names[topology] for topology, each in others if are_tied(each, best)]:
        yield f"{names[best_name]} cannot be told apart from {join_with_and(tied)}, so measure before you sign."
    for topology, each in others:
        if each.score < best.score:
            doubt = "epsim cannot tell whether it runs" if each.may_not_run else "it is extrapolated"
            yield f"{names[topology]} is predicted to be {1 - each.score / best.score:.0%} better, but {doubt}."
    if not (behind := {topology: each.score for topology, each in others if each.score >= best.score}):
        return
    rival_name = min(behind, key=behind.__getitem__)
    ratio = behind[rival_name] / best.score
    change = f"{names[rival_name]} would win if its throughput were {ratio - 1:.0%} higher than predicted"
    if request.prices:
        lower, higher = request.prices[rival_name] / ratio, request.prices[best_name] * ratio
        change += (
            f", if its price fell to {format_money(request, lower)} per GPU-hour, or if that of {names[best_name]} rose"
            f" to {format_money(request, higher)}"
        )
    yield f"{change}."


def describe_alternatives(plan: Plan) -> Iterator[str]:
    """Yields the sentences that compare the best candidate with the others."""
    if plan.eligible:
        best = plan.eligible[0]
        yield from describe_margin(plan.request, {each.topology: each for each in best_per_topology(plan.eligible)})
        same_topology = (each for each in plan.eligible if each.topology == best.topology)
        tied = [
            library_label(each) if topology_and_ep(each) == topology_and_ep(best) else f"EP{each.deployment.ep}"
            for each in best_per(same_topology, lambda each: each.deployment)
            if are_tied(each, best)
        ]
        if tied:
            yield f"On {topology_label(best)}, it cannot be told apart from {join_with_and(dict.fromkeys(tied))}."
    yield from explain_missing_topologies(plan)


def explain_missing_topologies(plan: Plan) -> Iterator[str]:
    """Yields a sentence for each topology that has nothing to recommend, unless the headline has said why."""
    shown = {each.topology for each in plan.eligible or plan.usable}
    for topology in (each for each in plan.request.topologies if each not in shown):
        tried = [each for each in plan.searched if each.topology == topology]
        yield f"{printable(plan.request.short_name(topology))} {_explain_missing(plan.request, tried)}"


def _explain_missing(request: PlanRequest, tried: list[Candidate]) -> str:
    if working := [each for each in tried if not each.failure]:
        quickest = min(working, key=lambda each: each.latency_ms_of(each.step.fastest.step_ms))
        if quickest.meets_target:
            return f"is not ranked or priced, since {printable(quickest.step.whole.stages.why_unknown)}."
        return (
            f"misses the target at every batch: its shortest {latency_name(request)} was"
            f" {'at least ' if quickest.step.is_floor else ''}{format_likely(quickest.latency_ms, 'ms')}."
        )
    failures = [each.failure for each in sorted(tried, key=lambda each: -each.deployment.ep) if each.failure]
    if not failures:
        return "has no library with that mode."
    # A candidate that runs and only lacks memory is the nearest to working.
    failure = next((each for each in failures if each.id == DOES_NOT_FIT), failures[0])
    return printable(
        f"does not work ({failure.id}): {failure.message.splitlines()[0].removesuffix('.')}. {failure.fix}"
    )
