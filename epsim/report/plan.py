"""A plan for a buyer: the answer in a sentence, then the tables behind it, then what does not work."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from rich.table import Table

from epsim.libraries.sizes import GIB
from epsim.plan.candidate import Candidate
from epsim.plan.planning import Plan, alike, best_of, grouped
from epsim.plan.point import Estimate
from epsim.plan.question import RESERVED_SHARE
from epsim.report.console import Block, figure, filled, heading, printable, table

BASELINE = "nccl"
_LEFT = ("topology", "library", "limit", "evidence", "overlap", "target", "stopped by", "crossover")
_MODES = {None: "", "low_latency": " LL", "normal": " normal"}


def library_of(candidate: Candidate) -> str:
    return candidate.deployment.library + _MODES[candidate.deployment.mode]


def topology_of(candidate: Candidate) -> str:
    return printable(candidate.question.label(candidate.deployment.topology))


def name_of(candidate: Candidate) -> str:
    return f"{topology_of(candidate)} with {library_of(candidate)} at EP{candidate.deployment.ep}"


def answer(plan: Plan) -> str:
    question = plan.question
    if not plan.contenders:
        working = [each for each in plan.candidates if not each.obstacle]
        return f"Nothing meets {question.target_ms:g} ms a step, at any batch." if working else "Nothing works."
    floor = " This is a communication floor, with no compute counted." * question.is_floor
    return f"{_claim(plan.contenders[0])}.{floor}"


def _claim(best: Candidate) -> str:
    question = best.question
    within = f" within {question.target_ms:g} ms a step" if question.target_ms else ""
    if best.cost:
        claim = f"is the cheapest{within}: {_likely(best.cost, 'a million tokens')}"
    elif not question.is_about_communication:
        claim = f"serves the most{within}: {_likely(best.tokens_s_gpu, 'tokens/s a GPU')}"
    else:
        claim = f"communicates least: {_likely(best.step_ms, 'ms a step')}"
    return f"{name_of(best)} {claim}, at {best.tokens:,} tokens a GPU{_caveat(best)}"


def plan_blocks(plan: Plan, *, every: bool = False) -> list[Block]:
    """Without `every`, a table has only the best library for each topology and width."""
    question = plan.question

    def shown(candidates: Sequence[Candidate]) -> list[Candidate]:
        return best_of(candidates, lambda each: each if every else (each.deployment.topology, each.deployment.ep))

    blocks: list[Block] = [*_runners_up(plan), *_at_equal_width(plan)]
    for tokens, batch in grouped(plan.candidates, lambda each: each.tokens).items():
        if rows := shown(batch):
            blocks += [heading(f"Communication at {tokens:,} tokens a GPU"), _communication(rows)]
            if question.prices or not question.is_floor:
                what = "Communication floor" if question.is_floor else "Serving"
                blocks += [heading(f"{what} at {tokens:,} tokens a GPU"), _serving(rows)]
            blocks += _ties(rows)
    if rows := shown(plan.largest):
        blocks += [heading(f"The largest batch within {question.target_ms:g} ms a step"), _largest(rows), *_ties(rows)]
        blocks.append(f"With the batch free to change, {_claim(rows[0])}.")
    blocks += [*_against_baseline(plan), *_break_even(plan), *_memory(plan), *_obstacles(plan)]
    return [*blocks, heading("How to read this"), *_notes(plan, shown(plan.candidates), every=every)]


def _caveat(candidate: Candidate) -> str:
    return " (extrapolated)" * (candidate.point.result.evidence == "extrapolated")


def _likely(estimate: Estimate, unit: str) -> str:
    return f"{figure(estimate.value)} {unit} (likely {figure(estimate.low)} to {figure(estimate.high)})"


def _span(estimate: Estimate | None) -> str:
    return f"{figure(estimate.low)}-{figure(estimate.high)}" if estimate else ""


def _runners_up(plan: Plan) -> Iterator[str]:
    leaders = best_of(plan.contenders, lambda each: each.deployment.topology)
    for other in leaders[1:]:
        ratio = f"{other.score.value / leaders[0].score.value:.1f} times"
        claim = f"costs {ratio} as much" if other.cost else f"takes {ratio} as long for each token"
        unsure = "; their ranges overlap, so the two cannot be told apart" * alike(other, leaders[0])
        batch = f", at {other.tokens:,} tokens a GPU" * (other.tokens != leaders[0].tokens)
        yield f"{name_of(other)} {claim}{batch}{_caveat(other)}{unsure}."
    placed = {each.deployment.topology for each in leaders}
    for topology in plan.question.topologies if leaders else ():
        if topology not in placed:
            what = "meets the target" if plan.question.target_ms else "works"
            batch = "any batch" if plan.contenders is plan.largest else "a batch that was asked for"
            batch = "that batch" if plan.question.is_about_communication else batch
            yield f"Nothing on {printable(plan.question.label(topology))} {what} at {batch}."


def _at_equal_width(plan: Plan) -> Iterator[str]:
    """A floor favours a narrow EP, where a network is not used at all."""
    widths = grouped(plan.contenders, lambda each: each.deployment.ep)
    rivals = (best_of(widths[ep], lambda each: each.deployment.topology) for ep in sorted(widths, reverse=True))
    widest = max(rivals, key=len, default=[])
    if plan.question.is_about_communication and len(widest) > 1 and len(widths) > 1:
        times = ", ".join(f"{topology_of(each)} {figure(each.step_ms.value)}{_caveat(each)}" for each in widest)
        yield f"At EP{widest[0].deployment.ep}, in ms a step: {times}."


def _table(rows: Sequence[Candidate], columns: dict[str, Callable[[Candidate], str]]) -> Table:
    columns = {"topology": topology_of, "EP": lambda each: str(each.deployment.ep), "library": library_of} | columns
    cells = {header: [cell(each) for each in rows] for header, cell in columns.items()}
    return filled({"#": [str(number + 1) for number in range(len(rows))]} | cells, left=_LEFT)


def _communication(rows: Sequence[Candidate]) -> Table:
    def calls(each: Candidate) -> str:
        return " + ".join(f"{phase.time_us:.0f}" for phase in each.point.result.phases.values())

    return _table(
        rows,
        {
            "dispatch +\ncombine us": calls,
            "ms a\nstep": lambda each: figure(each.communication_ms and each.communication_ms.value),
            "likely": lambda each: _span(each.communication_ms),
            "limit": lambda each: each.point.limit or "-",
            "SMs": lambda each: str(each.point.num_sms),
            "buffer\nGiB": lambda each: _gib(each.point.result.buffer_bytes),
            "evidence": lambda each: each.point.result.evidence,
        },
    )


def _serving(rows: Sequence[Candidate]) -> Table:
    def exposed(each: Candidate) -> str:
        return figure(each.schedule.exposed_us if each.schedule else None)

    return _table(
        rows,
        {
            "ms a step\nin turn": lambda each: figure(each.plain and each.plain.step_ms.value),
            "with\noverlap": lambda each: figure(each.two_batch.step_ms.value) if each.two_batch else "",
            "likely": lambda each: _span(each.step_ms),
            "exposed\nus/layer": exposed,
        }
        | _YIELD
        | {"target": lambda each: ("meets" if each.meets_target else "misses") * bool(each.question.target_ms)},
    )


def _largest(rows: Sequence[Candidate]) -> Table:
    def overlap(each: Candidate) -> str:
        return "" if each.question.is_floor else "yes" if each.schedule is each.two_batch else "no"

    return _table(
        rows,
        {
            "batch": lambda each: f"{each.tokens:,}" + "+" * (each.tokens >= each.question.max_batch),
            "ms a\nstep": lambda each: figure(each.step_ms.value),
            "likely": lambda each: _span(each.step_ms),
            "overlap": overlap,
        }
        | _YIELD
        | {"evidence": lambda each: each.point.result.evidence},
    )


_YIELD: dict[str, Callable[[Candidate], str]] = {
    "tokens/s\na GPU": lambda each: f"{each.tokens_s_gpu.value:,.0f}",
    "cost a\nMtoken": lambda each: f"{each.cost.value:#.3g}".removesuffix(".") if each.cost else "",
}


def _gib(size_bytes: int | None) -> str:
    return f"{(size_bytes or 0) / GIB:.2f}"


def _ties(rows: Sequence[Candidate]) -> Iterator[str]:
    """The largest sets of rows whose ranges share a value."""
    sets = {
        frozenset(
            number for number, other in enumerate(rows, 1) if other.score.low <= each.score.low <= other.score.high
        )
        for each in rows
    }
    if ties := sorted(sorted(tie) for tie in sets if len(tie) > 1 and not any(tie < other for other in sets)):
        ranges, listed = "Ranges of cost" if rows[0].cost else "Ranges", (f"({_stretches(tie)})" for tie in ties)
        yield f"{ranges} overlap, so these rows cannot be told apart: {' '.join(listed)}."


def _stretches(numbers: Sequence[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))


def crossings(margins: dict[int, float]) -> Iterator[tuple[int, bool]]:
    """Each batch at which a margin changes sign, by a straight line, and whether it is positive above it."""
    for (small, before), (large, after) in pairwise(sorted(margins.items())):
        if (before > 0) != (after > 0):
            yield round(small + (large - small) * before / (before - after)), after > 0


def _against_baseline(plan: Plan) -> Iterator[Block]:
    batches, rows = sorted(plan.question.batches), []
    working = (each for each in plan.candidates if not each.obstacle)
    for same in grouped(working, lambda each: (each.deployment.topology, each.deployment.ep)).values():
        times_us = {each: each.point.time_us.value for each in same if each.point.time_us}
        plain = {each.tokens: times_us.pop(each) for each in same if each.deployment.library == BASELINE}
        best = {each.tokens: each for each in best_of(sorted(times_us, key=times_us.__getitem__), lambda c: c.tokens)}
        margins = {tokens: plain[tokens] - times_us[best[tokens]] for tokens in plain.keys() & best.keys()}
        if len(margins) > 1:
            cells = [f"{plain[n] / times_us[best[n]]:.2f}" if n in margins else "-" for n in batches]
            turns = [f"{BASELINE} wins {'below' if gains else 'above'} {at:,}" for at, gains in crossings(margins)]
            rows.append((same[0], cells, ", ".join(turns) or "none"))
    if rows:
        rows.sort(key=lambda row: (plan.question.topologies.index(row[0].deployment.topology), row[0].deployment.ep))
        yield heading("How many times faster than a plain all-to-all the fastest other library is, by tokens a GPU")
        yield filled(
            {"topology": [topology_of(row[0]) for row in rows], "EP": [str(row[0].deployment.ep) for row in rows]}
            | {f"{tokens:,}": [row[1][index] for row in rows] for index, tokens in enumerate(batches)}
            | {"crossover": [row[2] for row in rows]},
            left=_LEFT,
        )
        yield f"No measurement bears on {BASELINE}'s fixed costs, so a crossover is rough."


def _break_even(plan: Plan) -> Iterator[Block]:
    lines = []
    for leader in best_of(plan.contenders, lambda each: each.deployment.topology):
        gains_ms = {
            each.tokens: each.plain.step_ms.value - each.two_batch.step_ms.value
            for each in plan.candidates
            if each.deployment == leader.deployment and each.plain and each.two_batch
        }
        if len(gains_ms) > 1:
            turns = [f"pays {'above' if pays else 'below'} about {at:,} tokens" for at, pays in crossings(gains_ms)]
            always = "pays at every batch tried" if max(gains_ms.values()) > 0 else "pays at no batch tried"
            lines.append(f"{name_of(leader)}: it {' and '.join(turns) or always}.")
    if lines:
        yield heading("Two-batch overlap")
        yield from lines


def _memory(plan: Plan) -> Iterator[Block]:
    ceilings = plan.ceilings
    if rows := best_of((each for each in plan.candidates if each.deployment in ceilings), lambda c: c.deployment):
        rows.sort(key=lambda each: (topology_of(each), library_of(each), each.deployment.ep))
        yield heading("GPU memory in GiB, and the largest max_tokens that is legal and fits")
        yield _table(
            rows,
            {
                "experts": lambda each: f"{each.weight_bytes / GIB:.1f}",
                "buffer": lambda each: _gib(each.point.result.buffer_bytes),
                "free": lambda each: f"{each.free_bytes / GIB:.1f}",
                "largest": lambda c: (
                    f"{ceilings[c.deployment].max_tokens:,}" if ceilings[c.deployment].beyond else "any"
                ),
                "its\nbuffer": lambda each: _gib(ceilings[each.deployment].buffer_bytes),
                "stopped by": lambda each: ceilings[each.deployment].beyond or "-",
            },
        )


def _obstacles(plan: Plan) -> Iterator[Block]:
    grid, question = table(columns=3), plan.question
    order = question.topologies.index
    failing = sorted(plan.candidates, key=lambda each: (order(each.deployment.topology), each.deployment.ep))
    for (topology, _), same in grouped(failing, lambda c: (topology_of(c), c.obstacle and c.obstacle.id)).items():
        if obstacle := same[0].obstacle:
            widths = sorted({each.deployment.ep for each in same})
            batches = sorted({each.tokens for each in same})
            names = list(dict.fromkeys(map(library_of, same)))
            names = ["every library"] if len(names) == len(set(map(library_of, failing))) > 1 else names
            which = f"{', '.join(names)} at EP{', '.join(map(str, widths))}"
            which += f" and {', '.join(map(str, batches))} tokens" * (len(batches) < len(question.batches))
            grid.add_row(topology, "what", f"{which} ({obstacle.id})")
            grid.add_row("", "why", printable(obstacle.message.partition("\n")[0]))
            grid.add_row("", "fix", printable(obstacle.fix))
    yield from (heading("What does not work"), grid) if grid.row_count else ()


def _notes(plan: Plan, shown: Sequence[Candidate], *, every: bool) -> Iterator[str]:
    question, model = plan.question, plan.question.model
    yield (
        f"A step is one pass through the {model.moe_layers} MoE layers; in decode, the time per output token. "
        "LL is low-latency mode." + " Each width shows its best library; --all shows every one." * (not every)
    )
    if question.is_floor:
        yield (
            "A narrow EP communicates least, but leaves each GPU more experts to read and less room for the KV cache. "
            "Give --attention-us and --expert-us for whole steps."
        )
    else:
        yield (
            "Whole steps add your compute times, taken as exact and equal at every width; a dense layer counts as much "
            "compute as an MoE one. Overlap is the best case. A + marks a batch at --max-batch."
        )
        if any(len(each.times_us) == 1 for each in (*question.attention.values(), *question.experts.values())):
            yield "A time given at one batch is scaled in proportion, which flatters overlap and small batches."
    reserve = f"{RESERVED_SHARE:.0%}" if question.reserve_gib is None else f"{question.reserve_gib:g} GiB"
    weights = (
        f"{question.weight_bits}-bit experts" if model.moe_intermediate_size else "no experts (their size is unknown)"
    )
    yield f"Memory counts the buffers, {weights}, and {reserve} of a GPU reserved for attention and the KV cache."
    redundant = {each.deployment.ep: each.job.workload.redundant_experts for each in plan.candidates}
    if added := [f"{count} at EP{ep}" for ep, count in sorted(redundant.items()) if count]:
        yield f"Redundant experts: {', '.join(added)}."
    if any(each.point.result.evidence == "extrapolated" for each in (*shown, *plan.largest)):
        yield "An extrapolated row has no measurement near it, and its range is a guess; --json says why."
