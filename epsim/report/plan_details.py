"""What follows a plan's answer: the tables behind it, what does not work, and what was taken for granted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from epsim.formats.result import Finding
from epsim.report.console import Block, filled, heading, printable, table
from epsim.report.plan_crossovers import against_baseline, break_even
from epsim.report.plan_recommendation import comparisons
from epsim.report.plan_tables import (
    communication_table,
    largest_batch_table,
    library_of,
    memory_table,
    name_of,
    serving_table,
    ties,
    topology_of,
)
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.ranking import Plan, best_of, grouped
from epsim.studies.plan.request import RESERVED_SHARE
from epsim.studies.plan.step_time import ComputeProfile


def plan_blocks(plan: Plan, *, every: bool = False) -> list[Block]:
    """Without `every`, a table has only the best library for each topology and width."""
    request = plan.request

    def shown(candidates: Sequence[Candidate]) -> list[Candidate]:
        return best_of(candidates, lambda each: each if every else (each.deployment.topology, each.deployment.ep))

    blocks: list[Block] = [*comparisons(plan)]
    tabled: list[Candidate] = []
    for tokens, batch in grouped(plan.candidates, lambda each: each.tokens).items():
        if rows := shown(batch):
            blocks += [heading(f"Communication at {tokens:,} tokens a GPU"), communication_table(rows)]
            if not request.is_about_communication:
                what = "Communication floor" if request.is_floor else "Serving"
                blocks += [heading(f"{what} at {tokens:,} tokens a GPU"), serving_table(rows)]
            blocks += ties(rows)
            tabled += rows
    if rows := shown(plan.largest):
        blocks += [heading(f"The largest batch within {request.target_ms:g} ms a step"), largest_batch_table(rows)]
        blocks += ties(rows)
    blocks += [*against_baseline(plan), *break_even(plan), *_memory(plan)]
    blocks += _findings("Warnings", plan, tabled, _warnings)
    blocks += _findings("What does not work", plan, plan.candidates, lambda each: filter(None, [each.obstacle]))
    return [*blocks, heading("How to read this"), *_notes(plan, every=every), *_extrapolations(plan, tabled + rows)]


def inputs(plan: Plan) -> list[Block]:
    """The hardware, times and prices behind the figures, for a reader who did not type the command."""
    request = plan.request
    first = {each.deployment.topology: each.job.topology for each in plan.candidates}

    def times(profile: ComputeProfile | None) -> str:
        return ", ".join(f"{us:g} at {tokens:,}" for tokens, us in sorted(profile.times_us.items())) if profile else ""

    names = request.topologies
    columns = {
        "topology": [request.label(name) for name in names],
        "GPU": [first[name].gpu.name for name in names],
        "GiB": [f"{first[name].gpu.memory_gib:g}" for name in names],
        "NICs a\nnode": [str(first[name].nics_per_node) for name in names],
        "attention us\nat tokens": [times(request.attention.get(name)) for name in names],
        "expert us\nat tokens": [times(request.experts.get(name)) for name in names],
        "price of a\nGPU hour": [f"{request.prices[name]:g}" for name in names if request.prices],
    }
    return [heading("What was compared"), filled(columns, left=("topology", "GPU"))]


def _memory(plan: Plan) -> Iterator[Block]:
    working = (each for each in plan.candidates if each.deployment in plan.ceilings)
    if rows := best_of(working, lambda each: each.deployment):
        rows.sort(key=lambda each: (topology_of(each), library_of(each), each.deployment.ep))
        yield heading("GPU memory in GiB, and the largest max_tokens that is legal and fits")
        yield memory_table(rows, plan.ceilings)


def _warnings(candidate: Candidate) -> Iterator[Finding]:
    return (finding for finding in candidate.point.result.findings if finding.severity == "warning")


def _findings(
    title: str, plan: Plan, candidates: Sequence[Candidate], of: Callable[[Candidate], Iterable[Finding]]
) -> Iterator[Block]:
    """Each finding once for a topology, in the words of the narrowest candidate that has it."""
    order, grid = plan.request.topologies.index, table(columns=3)
    found: dict[tuple[str, str], list[tuple[Candidate, Finding]]] = defaultdict(list)
    for each in sorted(candidates, key=lambda each: (order(each.deployment.topology), each.deployment.ep)):
        for finding in of(each):
            found[topology_of(each), finding.id].append((each, finding))
    for (topology, name), same in found.items():
        finding = same[0][1]
        grid.add_row(topology, "what", f"{_which(plan, [each for each, _ in same])} ({name})")
        grid.add_row("", "why", printable(finding.message.partition("\n")[0]))
        if finding.fix:
            grid.add_row("", "fix", printable(finding.fix))
    yield from (heading(title), grid) if found else ()


def _which(plan: Plan, some: Sequence[Candidate]) -> str:
    """Names just these candidates: libraries share a phrase only where their widths and batches are the same."""
    widths: dict[tuple[str, str], list[int]] = defaultdict(list)
    for (library, ep), same in grouped(some, lambda each: (library_of(each), each.deployment.ep)).items():
        batches = f" and {', '.join(str(each.tokens) for each in same)} tokens"
        widths[library, batches * (len(same) < len(plan.request.batches))].append(ep)
    libraries: dict[str, list[str]] = defaultdict(list)
    for (library, batches), eps in widths.items():
        libraries[f"EP{', '.join(map(str, eps))}{batches}"].append(library)
    num_libraries = len(set(map(library_of, plan.candidates)))
    return "; ".join(
        f"{'every library' if len(names) == num_libraries > 1 else ', '.join(names)} at {where}"
        for where, names in libraries.items()
    )


def _notes(plan: Plan, *, every: bool) -> Iterator[str]:
    request, model = plan.request, plan.request.model
    name = printable(Path(request.base.workload.model or "").name)
    yield (
        f"A step is one pass through the {model.moe_layers} MoE layers of {name}; in decode, the time per output "
        "token. LL is low-latency mode." + " Each width shows its best library; --all shows every one." * (not every)
    )
    if request.is_floor:
        yield (
            "A narrow EP communicates least, but leaves each GPU more experts to read and less room for the KV cache. "
            "Give --attention-us and --expert-us for whole steps."
        )
    else:
        yield (
            "Whole steps add your compute times, taken as exact and equal at every width, which flatters a narrow EP. "
            "A dense layer counts as much compute as an MoE one."
        )
        if request.overlap:
            yield "Overlap is the best case. The columns to its right are for the faster of the two schedules."
        if any(len(each.times_us) == 1 for each in (*request.attention.values(), *request.experts.values())):
            yield "A time given at one batch is scaled in proportion, which flatters overlap and small batches."
    if request.prices:
        yield "Costs are in the currency of your prices, for GPUs that are always busy. Idle ones are not paid for."
    if any(each.tokens >= request.max_batch for each in plan.largest):
        yield "A + marks a batch at --max-batch, where the search stops."
    reserve = f"{RESERVED_SHARE:.0%}" if request.reserve_gib is None else f"{request.reserve_gib:g} GiB"
    weights = (
        f"{request.weight_bits}-bit experts" if model.moe_intermediate_size else "no experts (their size is unknown)"
    )
    yield f"Memory counts the buffers, {weights}, and {reserve} of a GPU reserved for attention and the KV cache."
    redundant = {each.deployment.ep: each.job.workload.redundant_experts for each in plan.candidates}
    if added := [f"{count} at EP{ep}" for ep, count in sorted(redundant.items()) if count]:
        yield f"Redundant experts: {', '.join(added)}."


def _extrapolations(plan: Plan, shown: Sequence[Candidate]) -> Iterator[str]:
    if any(each.point.result.evidence == "extrapolated" for each in shown):
        yield "An extrapolated row has no measurement near it, and its range is a guess; --json says why for each."
    for leader in best_of(plan.contenders, lambda each: each.deployment.topology):
        if (result := leader.point.result).evidence == "extrapolated" and result.evidence_notes:
            yield f"For {name_of(leader)}: {printable(result.evidence_notes[0])}."
