"""The sentences that open a plan: what to buy, what it costs, how certain that is, and what would change it."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

from epsim._util.errors import InputError
from epsim._util.units_and_rounding import GIB
from epsim.job.compute.number_formats import FP8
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
from epsim.studies.plan.batch_search import is_allowed
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.gpu_memory import DOES_NOT_FIT, count_memory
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
        "These times count communication alone. Real steps take far longer, so nothing is ranked or priced:"
        f" {printable(plan.usable[0].step.whole.stages.why_unknown)}."
    )


def _describe_best(ranked: list[Candidate]) -> str:
    best, request = ranked[0], ranked[0].request
    if cost := best.cost_per_million_tokens:
        unit = f"per million {'output' if request.phase == 'decode' else 'input'} tokens"
        claim, figure = "the cheapest", format_likely(cost, unit, partial(format_money, request))
    else:
        rate, (_, low, high) = best.tokens_per_s_per_gpu, with_range(1.0, best.score_sources)
        claim = "the fastest per GPU"
        figure = format_likely(Estimate(rate, rate / high, rate / low), "tokens/s per GPU", format_rounded)
    if any(each.score < best.score for each in ranked):
        claim = "the best choice that the evidence supports"
    within = f" within a {latency_name(request)} of {request.target_ms:g} ms" if request.target_ms else ""
    return f"{deployment_label(best)} is recommended as {claim}{within}: {figure}, at {batch_label(best)}"


def describe_purchase(best: Candidate) -> Iterator[str]:
    """Yields the sentences on the whole cluster and on the latency."""
    yield " ".join(_describe_cluster(best))
    sentence = f"The {latency_name(best.request)} is {format_likely(best.latency_ms, 'ms')}"
    if (schedule := best.step.fastest.schedule) is not NO_OVERLAP:
        plain_ms = best.latency_ms_of(best.step.plain.step_ms)
        sentence += f" with {schedule.title}, and {format_number(plain_ms)} ms without"
    yield f"{sentence}. {_describe_batch_limit(best)}".strip()


def _describe_cluster(best: Candidate) -> Iterator[str]:
    request, cluster, gpus = best.request, best.cluster, best.replicas * best.deployment.ep
    units = placement.count_units(cluster, (best.deployment.ep, best.replicas))
    racks = placement.count_racks(cluster, units)
    in_racks = f" in {count_of(racks, 'rack')}" if racks else ""
    yield f"The budget holds {count_of(best.replicas, 'such group')}, on {count_of(gpus, 'GPU')}{in_racks}."
    cost = f", and cost {format_hourly_cost(request, gpus * best.price)}" if best.price else ""
    yield f"Those serve {format_rounded(gpus * best.tokens_per_s_per_gpu)} tokens/s{cost}."
    if spare := min(units * placement.gpus_per_unit(cluster), request.gpus) - gpus:
        idle = f" If they stay idle, every cost is {spare / gpus:.0%} higher." if best.price else ""
        yield f"Their racks or nodes have {count_of(spare, 'more GPU')}, which other work can use.{idle}"
    if placement.has_fixed_size(cluster) and gpus > cluster.num_gpus:
        yield f"The topology has only {cluster.num_gpus:,} GPUs, so this takes copies of it."


def _describe_batch_limit(best: Candidate) -> str:
    request = best.request
    if not request.target_ms:
        advice = "Give --target-ms to compare the candidates at their best batches."
        return f"{describe_memory_limit(best)} {advice}".strip()
    if best.tokens >= request.max_batch:
        return "The search stopped at this batch. A larger --max-batch lets it go on."
    return f"{describe_memory_limit(best)} {_describe_other_limit(best, request.target_ms)}".strip()


def describe_memory_limit(best: Candidate) -> str:
    """Says so if the search for the batch ended because the next one does not fit in memory."""
    if not (best.request.searches_batches and _is_limited_by_memory(best)):
        return ""
    sentence = f"Memory limits the batch: only {format_number(best.memory.free_bytes / GIB)} GiB per GPU is free."
    if best.memory.kv_cache_bytes and best.shape.kv.size_bytes > FP8.size_bytes:
        sentence += " With --kv-dtype fp8, the KV cache holds more requests."
    return sentence


def _is_limited_by_memory(best: Candidate) -> bool:
    larger = math.ceil(best.tokens * 1.03)  # The search finds a batch to about 3%.
    try:
        setup = best.step.whole.setup.with_batch(larger)
        return best.tokens < best.request.max_batch and count_memory(best.request, setup).free_bytes < 0
    except InputError:  # The batch is past the limits of a simulation.
        return False


def _describe_other_limit(best: Candidate, target_ms: float) -> str:
    if best.cost_sensitivity > 1:
        return "A slower step would need a smaller batch, and the other ranges allow for that."
    if not (_is_limited_by_memory(best) or is_allowed(best, math.ceil(best.tokens * 1.05))):
        return "A larger batch does not fit in memory or in the library's limits."
    return "It may miss the target." if best.latency_ms.high > target_ms else ""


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
            doubt = "epsim cannot tell whether it runs" if each.may_not_run else printable(each.deployment_reasons[0])
            yield f"{names[topology]} is predicted to be {1 - each.score / best.score:.0%} better, but {doubt}."
    if not (behind := {topology: each.score for topology, each in others if each.score > 1.005 * best.score}):
        return
    rival = min(behind, key=behind.__getitem__)
    ratio, changes = behind[rival] / best.score, []
    # A demand is paid for in whole racks or nodes, so its cost does not follow the throughput.
    if isinstance(best, Candidate):
        changes.append(f"its throughput were {ratio - 1:.0%} higher than predicted")
    if request.prices:
        changes.append(f"its price fell to {format_money(request, request.prices[rival] / ratio)} per GPU-hour")
        changes.append(f"that of {names[best_name]} rose to {format_money(request, request.prices[best_name] * ratio)}")
    if changes:
        yield f"{names[rival]} would win if {', or if '.join(changes)}."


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
        yield from _describe_missing_requests(plan)
    yield from explain_missing_topologies(plan)


def _describe_missing_requests(plan: Plan) -> Iterator[str]:
    """Names the EP sizes and batches that the user asked for and that no eligible candidate has."""
    request = plan.request
    missing = [
        f"EP{ep}"
        for ep in request.ep_sizes
        if all(each.deployment.ep != ep for each in (*plan.candidates, *plan.searched) if not each.failure)
    ]
    working_batches = {each.tokens for each in plan.candidates if not each.failure}
    missing += [f"a batch of {batch:,}" for batch in request.stated_batches if batch not in working_batches]
    if missing:
        yield f"Nothing works at {' or at '.join(missing)}, for the reasons in the details."
    if others := [batch for batch in working_batches if request.phase_of(batch) != request.phase]:
        batches = join_with_and(f"{batch:,}" for batch in sorted(others))
        yield f"Only the details show {request.phase_of(others[0])}, at {batches} per GPU."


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
