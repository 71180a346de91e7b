"""The notes that end a plan. They state what it assumes and explain its columns."""

from collections.abc import Callable, Iterator, Sequence

from epsim.report.blocks import Block
from epsim.report.console import heading, printable
from epsim.report.plan.formatting import count_of, deployment_label, join_with_and, model_label
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.gpu_memory import UNKNOWN_RESERVE_FRACTION, WORKSPACE_FRACTION
from epsim.studies.plan.placement import NODES_PER_RACK
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.request import PlanRequest
from epsim.studies.plan.selection import best_per_topology, group_by

_LENGTHS = {"decode": "{:,} tokens of context", "prefill": "{:,}-token prompts", "training": "{:,}-token sequences"}


def describe_assumptions(plan: Plan, subject: str = "") -> str:
    """Returns the settings that decide the answer, whether the user chose them or not."""
    request, one_each = (
        plan.request,
        [group[0] for group in group_by(plan.searched, lambda each: each.topology).values()],
    )
    if all(each.step.is_floor for each in one_each):
        if request.communication_only:
            return f"The memory check counts the experts, the buffers and {_describe_reserve(request)}."
        return "" if subject else "Give your own --attention-us and --expert-us to get whole steps."

    def values(describe: Callable[[Candidate], str]) -> str:
        by_value = group_by(one_each, describe)
        usual = max(by_value, key=lambda value: len(by_value[value]))
        others = [
            f"{value} on {join_with_and(printable(request.short_name(each.topology)) for each in group)}"
            for value, group in by_value.items()
            if value != usual
        ]
        return f"{usual} ({'; '.join(others)})" if others else usual

    settings = [f"{values(lambda each: each.shape.weights.name)} weights"]
    if request.model.architecture:
        settings.insert(0, _LENGTHS[request.phase].format(request.context))
    if request.model.architecture and request.phase != "training":
        settings.append(f"{values(lambda each: each.shape.kv.name)} KV cache")
    if request.attention_tp:
        settings.append(f"attention TP {values(lambda each: str(each.shape.attention_tp))}")
    if request.draft_tokens and request.phase == "decode":
        settings.append(f"{count_of(request.draft_tokens, 'draft token')} ({request.accepted_tokens:g} accepted)")
    own_times = " It uses your compute times." if request.attention_profiles or request.expert_profiles else ""
    subject = subject or f"This covers only {request.phase}. It assumes"
    if not request.model.architecture:
        own_times += " The KV cache is not counted, so set --max-batch to the batch that yours can hold."
    return f"{subject} {model_label(request)} with {join_with_and(settings)}.{own_times}"


def note_blocks(plan: Plan) -> Iterator[Block]:
    """Yields the section "How to read this"."""
    request = plan.request
    yield heading("How to read this")
    yield (
        f"A step is one forward pass, with a dispatch and a combine in each of {request.model.moe_layers} MoE layers."
        " TPOT is the time per output token, and LL is low-latency mode."
    )
    if not all(each.step.is_floor for each in plan.searched):
        yield from _explain_steps(request)
    if request.knows_kv_cache and request.phase != "training":
        yield f"The reserve is for activations, CUDA graphs and the runtime. By default it is {WORKSPACE_FRACTION:.0%}."
    else:
        yield f"The KV cache and the activations are not counted, apart from {_describe_reserve(request)}."
    redundant = {each.deployment.ep: each.job.workload.redundant_experts for each in plan.candidates}
    if counts := [f"{count} at EP{ep}" for ep, count in sorted(redundant.items()) if count]:
        yield f"The number of redundant experts is {join_with_and(counts)}."
    yield from _explain_evidence(plan.eligible)


def _explain_steps(request: PlanRequest) -> Iterator[str]:
    yield (
        '"Exposed" is the communication time per MoE layer that compute does not hide. Each step uses the fastest'
        f" simulated overlap among {join_with_and(request.overlaps)}: sbo has one batch, and the others two."
    )
    yield "The range of a ratio leaves out the errors that both candidates share. If it holds 1, either may win."
    if request.prices:
        yield (
            "Costs assume that the GPUs in use are always busy. Nodes that are not sold as a rack are counted"
            f" {NODES_PER_RACK} to a rack."
        )
    profiles = [*request.attention_profiles.values(), *request.expert_profiles.values()]
    if profiles:
        yield "Your compute times are used at every EP size, unless they are below what the hardware allows there."
    if any(len(each.times_us) == 1 for each in profiles):
        yield "A time given for only one batch is scaled in proportion, which favours overlap and small batches."


def _describe_reserve(request: PlanRequest) -> str:
    reserve = f"{UNKNOWN_RESERVE_FRACTION:.0%}" if request.reserve_gib is None else f"{request.reserve_gib:g} GiB"
    return f"a reserve of {reserve} of each GPU"


def _explain_evidence(eligible: Sequence[Candidate]) -> Iterator[str]:
    for best in best_per_topology(eligible):
        if reasons := best.evidence.reasons:
            yield f"{deployment_label(best)} is extrapolated: {printable('; '.join(reasons))}."
