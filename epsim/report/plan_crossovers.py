"""The batches at which a plan's answer turns: against a plain all-to-all, and for two-batch overlap."""

from collections.abc import Iterator
from itertools import pairwise

from epsim.report.console import Block, filled, heading
from epsim.report.plan_tables import name_of, topology_of
from epsim.studies.plan.ranking import Plan, best_of, grouped

BASELINE = "nccl"


def crossings(margins: dict[int, float]) -> Iterator[tuple[int, bool]]:
    """Each batch at which a margin changes sign, by a straight line, and whether it is positive above it."""
    for (small, before), (large, after) in pairwise(sorted(margins.items())):
        if (before > 0) != (after > 0):
            yield round(small + (large - small) * before / (before - after)), after > 0


def against_baseline(plan: Plan) -> Iterator[Block]:
    batches, rows = sorted(plan.request.batches), []
    working = (each for each in plan.candidates if not each.obstacle)
    for same in grouped(working, lambda each: (each.deployment.topology, each.deployment.ep)).values():
        times_us = {each: each.point.time_us.value for each in same if each.point.time_us}
        plain = {each.tokens: times_us.pop(each) for each in same if each.deployment.library == BASELINE}
        best = {each.tokens: each for each in best_of(sorted(times_us, key=times_us.__getitem__), lambda c: c.tokens)}
        margins = {tokens: plain[tokens] - times_us[best[tokens]] for tokens in plain.keys() & best.keys()}
        if len(margins) > 1:
            cells = [f"{plain[n] / times_us[best[n]]:.2f}" if n in margins else "-" for n in batches]
            turns = [f"{BASELINE} wins {'below' if gains else 'above'} {at:,}" for at, gains in crossings(margins)]
            rows.append((same[0], cells, ", ".join(turns) or "none in this range"))
    if rows:
        rows.sort(key=lambda row: (plan.request.topologies.index(row[0].deployment.topology), row[0].deployment.ep))
        yield heading("How many times faster than a plain all-to-all the fastest other library is, by tokens a GPU")
        yield filled(
            {"topology": [topology_of(row[0]) for row in rows], "EP": [str(row[0].deployment.ep) for row in rows]}
            | {f"{tokens:,}": [row[1][index] for row in rows] for index, tokens in enumerate(batches)}
            | {"crossover": [row[2] for row in rows]},
            left=("topology", "crossover"),
        )
        yield f"No measurement bears on {BASELINE}'s fixed costs, so a crossover is rough."
        if len({each.job.workload.dispatch_dtype for each in plan.candidates if not each.obstacle}) > 1:
            yield (
                f"Part of the gain is the data type, since {BASELINE} dispatches BF16 and the others FP8 where they "
                "can. --set workload.dispatch_dtype=fp8 compares like with like."
            )


def break_even(plan: Plan) -> Iterator[Block]:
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
