"""The sentences that open a plan: the best candidate, how certain that choice is, and how the others compare."""

from collections.abc import Callable, Iterator

from epsim.report.console import format_number, printable
from epsim.report.plan.formatting import deployment_label, format_cost, join_with_and, library_label, topology_label
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.selection import are_tied, best_per, best_per_topology, group_by, topology_and_ep
from epsim.studies.run_summary import Estimate


def plan_headline(plan: Plan) -> str:
    """Names the best candidate, and says so if its figures leave out compute or rest on the overlap formula."""
    request = plan.request
    if not plan.eligible:
        if all(each.failure for each in plan.candidates):
            return "No candidate works, for the reasons below."
        return f"No candidate meets the TPOT target of {request.target_ms:g} ms at any batch."
    best = plan.eligible[0]
    sentences = [f"{_describe_best(best)}."]
    if not request.has_compute_times:
        sentences.append("No compute times were given, so this plan ranks by communication alone.")
        if request.compares_batches:
            sentences.append("Real steps take longer.")
    elif best.uses_overlap:
        sentences.append("This assumes two-batch overlap, which is a best-case formula and is not simulated.")
    return " ".join(sentences)


def describe_alternatives(plan: Plan) -> Iterator[str]:
    """Yields the sentences that follow the headline, which compare the best candidate with the others."""
    if not plan.eligible:
        return
    best = plan.eligible[0]
    yield from _describe_uncertainty(plan)
    yield from _describe_replicas(best)
    yield from _compare_topologies(plan)
    yield from _compare_at_equal_ep(plan)
    if plan.eligible is plan.at_largest_batch:
        yield "No requested batch meets the target, so each candidate is compared at its largest batch that does."
    elif plan.at_largest_batch and plan.at_largest_batch[0].score.value < best.score.value:
        yield f"If the batch may change, {_describe_best(plan.at_largest_batch[0])}."


def _describe_best(best: Candidate) -> str:
    request = best.request
    within = f" within a TPOT of {request.target_ms:g} ms" if request.target_ms else ""
    if cost := best.cost_per_million_tokens:
        claim = f"is the cheapest{within}: {_format_estimate(cost, 'per million tokens', _format_dollars)}"
    elif request.compares_batches:
        claim = f"has the highest throughput{within}: {_format_estimate(best.tokens_per_s_per_gpu, 'tokens/s per GPU')}"
    else:
        claim = f"has the lowest communication time: {_format_estimate(best.step_ms, 'ms per step')}"
    return f"{deployment_label(best)} {claim}, at {best.tokens:,} tokens per GPU{_evidence_suffix(best)}"


def _describe_uncertainty(plan: Plan) -> Iterator[str]:
    best, target_ms = plan.eligible[0], plan.request.target_ms
    if target_ms and best.step_ms.high > target_ms:
        yield f"It may miss the target, because its likely range reaches {format_number(best.step_ms.high)} ms."
    # Without --all the tables show only the best library, so they would hide these ties.
    tied_libraries = [
        library_label(each)
        for each in best_per(plan.eligible, lambda each: each.deployment)
        if topology_and_ep(each) == topology_and_ep(best) and are_tied(each, best)
    ]
    if tied_libraries:
        yield f"On the same GPUs, {library_label(best)} cannot be told apart from {join_with_and(tied_libraries)}."


def _describe_replicas(best: Candidate) -> Iterator[str]:
    gpus = best.request.gpus
    replicas, idle_gpus = divmod(gpus, best.deployment.ep)
    if replicas > 1 or idle_gpus:
        sentence = f"The {gpus:,} GPUs hold {replicas:,} such EP {'groups' if replicas > 1 else 'group'}"
        if idle_gpus:
            sentence += f", with {idle_gpus:,} left over"
        if best.request.has_compute_times:
            sentence += f", and serve {(gpus - idle_gpus) * best.tokens_per_s_per_gpu.value:,.0f} tokens/s in total"
        yield f"{sentence}."


def _compare_topologies(plan: Plan) -> Iterator[str]:
    """Yields a sentence for each topology other than the best."""
    best, *others = eligible = best_per_topology(plan.eligible)
    for other in others:
        ratio = _format_ratio(other.score.value / best.score.value)
        if other.cost_per_million_tokens:
            sentence = f"{deployment_label(other)} costs {ratio} as much"
        else:
            sentence = f"{deployment_label(other)} takes {ratio} as long per token"
        if other.tokens != best.tokens:
            sentence += f", at {other.tokens:,} tokens per GPU"
        sentence += _evidence_suffix(other)
        if are_tied(other, best):
            sentence += ". Its likely range overlaps that of the best, so the two cannot be told apart"
        yield f"{sentence}."
    covered = {each.deployment.topology for each in eligible}
    yield from (_explain_ineligible(plan, topology) for topology in plan.request.topologies if topology not in covered)


def _explain_ineligible(plan: Plan, topology: str) -> str:
    """Says why a topology has no eligible candidate."""
    subject = f"No candidate on {printable(plan.request.short_name(topology))}"
    if smaller := next((each for each in plan.at_largest_batch if each.deployment.topology == topology), None):
        cost = smaller.cost_per_million_tokens
        at_cost = f", for {_format_dollars(cost.value)} per million tokens" if cost else ""
        return (
            f"{subject} meets the target at a requested batch. {library_label(smaller)} at EP{smaller.deployment.ep}"
            f" meets it at {smaller.tokens:,} tokens per GPU{at_cost}{_evidence_suffix(smaller)}."
        )
    if all(each.failure for each in plan.candidates if each.deployment.topology == topology):
        return f"{subject} works, for the reasons below."
    if plan.request.target_ms:
        return f"{subject} meets the target at any batch."
    return f"{subject} works at that batch."


def _compare_at_equal_ep(plan: Plan) -> Iterator[str]:
    """Compares the topologies at the largest EP size that the most of them share.

    The comparison of each topology's best candidate favours a small EP size, which may use no network at all and whose
    extra compute time is not counted.
    """
    by_ep = group_by(plan.eligible, lambda each: each.deployment.ep)
    rows = max((best_per_topology(by_ep[ep]) for ep in sorted(by_ep, reverse=True)), key=len)
    if len(rows) < 2 or rows == best_per_topology(plan.eligible):
        return

    def metric(each: Candidate) -> tuple[str, str]:
        if cost := each.cost_per_million_tokens:
            return "the cost per million tokens", _format_dollars(cost.value)
        if plan.request.compares_batches:
            return "the throughput per GPU", f"{format_number(each.tokens_per_s_per_gpu.value)} tokens/s"
        return "the communication time per step", f"{format_number(each.step_ms.value)} ms"

    values = join_with_and(f"{metric(each)[1]} on {topology_label(each)}{_evidence_suffix(each)}" for each in rows)
    yield f"At EP{rows[0].deployment.ep}, {metric(rows[0])[0]} is {values}."


def _evidence_suffix(candidate: Candidate) -> str:
    return " (extrapolated)" if candidate.is_extrapolated else ""


def _format_ratio(ratio: float) -> str:
    if ratio < 1.005:
        return "about"
    decimals = 2 if ratio < 2 else 1 if ratio < 10 else 0
    return f"{ratio:.{decimals}f} times"


def _format_dollars(amount: float) -> str:
    return f"${format_cost(amount)}"


def _format_estimate(estimate: Estimate, unit: str, format_value: Callable[[float], str] = format_number) -> str:
    value, low, high = map(format_value, estimate)
    return f"{value} {unit} (likely {low} to {high})"
