"""A plan's answer in sentences: the winner, how sure that is, and how the others compare."""

from collections.abc import Callable, Iterator

from epsim.report.console import figure, printable
from epsim.report.plan_tables import library_of, money, name_of, topology_of
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.ranking import Plan, alike, best_of, grouped
from epsim.studies.run_summary import Estimate


def answer(plan: Plan) -> str:
    request = plan.request
    if not plan.contenders:
        working = [each for each in plan.candidates if not each.obstacle]
        return f"Nothing meets {request.target_ms:g} ms a step, at any batch." if working else "Nothing works."
    real = "" if request.is_about_communication else ": real steps take longer"
    floor = f" This is a communication floor, with no compute counted{real}." * request.is_floor
    return f"{_claim(plan.contenders[0])}.{floor}"


def comparisons(plan: Plan) -> Iterator[str]:
    """What a reviewer would ask next about the winner."""
    if not plan.contenders:
        return
    yield from _doubts(plan)
    yield from _budget(plan.contenders[0])
    yield from _runners_up(plan)
    yield from _at_equal_width(plan)
    if plan.contenders is plan.largest:
        yield "No batch that was asked for meets the target, so each candidate is at its own largest."
    elif plan.largest and plan.largest[0].score.value < plan.contenders[0].score.value:
        yield f"With the batch free to change, {_claim(plan.largest[0])}."


def _claim(best: Candidate) -> str:
    request = best.request
    within = f" within {request.target_ms:g} ms a step" if request.target_ms else ""
    if best.cost:
        claim = f"is the cheapest{within}: {_likely(best.cost, 'for a million tokens', money)}"
    elif not request.is_about_communication:
        claim = f"serves the most{within}: {_likely(best.tokens_s_gpu, 'tokens/s a GPU')}"
    else:
        claim = f"communicates least: {_likely(best.step_ms, 'ms a step')}"
    return f"{name_of(best)} {claim}, at {best.tokens:,} tokens a GPU{_caveat(best)}"


def _doubts(plan: Plan) -> Iterator[str]:
    best, target_ms = plan.contenders[0], plan.request.target_ms
    if target_ms and best.step_ms.high > target_ms:
        yield f"It may miss the target: its likely range reaches {figure(best.step_ms.high)} ms."
    # The tables hide all but the best library, and with them these ties.
    rivals = [
        library_of(each)
        for each in best_of(plan.contenders, lambda each: each.deployment)
        if (each.deployment.topology, each.deployment.ep) == (best.deployment.topology, best.deployment.ep)
        and alike(each, best)
    ]
    if rivals:
        yield f"On the same GPUs, {library_of(best)} cannot be told apart from {', '.join(rivals)}."


def _budget(best: Candidate) -> Iterator[str]:
    gpus = best.request.gpus
    copies, idle = divmod(gpus, best.deployment.ep)
    if copies > 1 or idle:
        left = f", with {idle:,} left over" * bool(idle)
        in_all = f", for {(gpus - idle) * best.tokens_s_gpu.value:,.0f} tokens/s" * (not best.request.is_floor)
        yield f"The {gpus:,} GPUs hold {copies:,} such group{'s' * (copies > 1)}{left}{in_all}."


def _runners_up(plan: Plan) -> Iterator[str]:
    best, *others = leaders = best_of(plan.contenders, _topology)
    for other in others:
        ratio = other.score.value / best.score.value
        times = "about" if ratio < 1.005 else f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f} times"
        claim = f"costs {times} as much" if other.cost else f"takes {times} as long for each token"
        unsure = "; their ranges overlap, so the two cannot be told apart" * alike(other, best)
        batch = f", at {other.tokens:,} tokens a GPU" * (other.tokens != best.tokens)
        yield f"{name_of(other)} {claim}{batch}{_caveat(other)}{unsure}."
    placed = set(map(_topology, leaders))
    yield from (_left_out(plan, topology) for topology in plan.request.topologies if topology not in placed)


def _left_out(plan: Plan, topology: str) -> str:
    nothing = f"Nothing on {printable(plan.request.label(topology))}"
    if smaller := next((each for each in plan.largest if _topology(each) == topology), None):
        cost = f" and {money(smaller.cost.value)} for a million tokens" if smaller.cost else ""
        return (
            f"{nothing} meets the target at a batch that was asked for. {library_of(smaller)} at"
            f" EP{smaller.deployment.ep} does at {smaller.tokens:,} tokens a GPU{cost}{_caveat(smaller)}."
        )
    if all(each.obstacle for each in plan.candidates if _topology(each) == topology):
        return f"{nothing} works, for the reasons below."
    if plan.request.target_ms:
        return f"{nothing} meets the target at any batch."
    return f"{nothing} works at that batch."


def _at_equal_width(plan: Plan) -> Iterator[str]:
    """A narrow EP may use no network at all, and what it loses in compute is not counted."""
    widths = grouped(plan.contenders, lambda each: each.deployment.ep)
    widest = max((best_of(widths[ep], _topology) for ep in sorted(widths, reverse=True)), key=len)
    if len(widest) < 2 or widest == best_of(plan.contenders, _topology):
        return

    def measure(each: Candidate) -> tuple[str, str]:
        if each.cost:
            return "for a million tokens", money(each.cost.value)
        if plan.request.is_about_communication:
            return "in ms a step", figure(each.step_ms.value)
        return "in tokens/s a GPU", figure(each.tokens_s_gpu.value)

    figures = ", ".join(f"{topology_of(each)} {measure(each)[1]}{_caveat(each)}" for each in widest)
    yield f"At EP{widest[0].deployment.ep}, {measure(widest[0])[0]}: {figures}."


def _topology(candidate: Candidate) -> str:
    return candidate.deployment.topology


def _caveat(candidate: Candidate) -> str:
    return " (extrapolated)" * (candidate.point.result.evidence == "extrapolated")


def _likely(estimate: Estimate, unit: str, spell: Callable[[float], str] = figure) -> str:
    return f"{spell(estimate.value)} {unit} (likely {spell(estimate.low)} to {spell(estimate.high)})"
