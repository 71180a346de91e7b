"""Reports the batches at which a plain all-to-all, or two-batch overlap, starts or stops being the faster choice."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from epsim.libraries import BASELINE
from epsim.report.blocks import Block
from epsim.report.console import heading, table_from_columns
from epsim.report.plan.formatting import deployment_label, topology_label
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.selection import best_per_topology, group_by, topology_and_ep


def find_crossovers(gains: dict[int, float]) -> Iterator[tuple[int, bool]]:
    """Yields each batch at which the gain changes sign, and whether the gain is positive above that batch.

    `gains` maps batches to the time saved. Between two batches, the gain is interpolated linearly.
    """
    for (small, before), (large, after) in pairwise(sorted(gains.items())):
        if (before > 0) != (after > 0):
            yield round(small + (large - small) * before / (before - after)), after > 0


def baseline_blocks(plan: Plan) -> Iterator[Block]:
    """Yields the table of speedups over the baseline. A topology and EP size needs two batches to get a row."""
    working = [each for each in plan.candidates if not each.failure]
    groups = group_by(working, topology_and_ep)
    rows = []
    for topology, ep in sorted(groups, key=lambda key: (plan.request.topologies.index(key[0]), key[1])):
        times_us = _baseline_and_best_us(groups[topology, ep])
        if len(times_us) > 1:
            row = {"topology": topology_label(groups[topology, ep][0]), "EP size": str(ep)}
            rows.append(row | _speedup_cells(times_us, sorted(plan.request.batches)))
    if not rows:
        return
    yield heading(f"Speedup of the fastest library over a plain all-to-all ({BASELINE}), by tokens per GPU")
    columns = {header: [row[header] for row in rows] for header in rows[0]}
    yield table_from_columns(columns, left=("topology", "crossover"))
    yield f"Only the bare collectives of {BASELINE} were measured, and not across NICs, so a crossover is rough."
    if len({each.job.workload.dispatch_dtype for each in working}) > 1:
        yield (
            f"Part of the speedup comes from the data type, because {BASELINE} dispatches BF16 and the others dispatch "
            "FP8 where they can. Add --set workload.dispatch_dtype=fp8 to compare them with the same data type."
        )


def _baseline_and_best_us(candidates: Sequence[Candidate]) -> dict[int, tuple[float, float]]:
    """Returns the time of the baseline and that of the fastest other library, for each batch that has both."""
    baseline_us: dict[int, float] = {}
    others_us: dict[int, list[float]] = {}
    for each in candidates:
        if each.run.total_us and each.deployment.library == BASELINE:
            baseline_us[each.tokens] = each.run.total_us.value
        elif each.run.total_us:
            others_us.setdefault(each.tokens, []).append(each.run.total_us.value)
    return {tokens: (time_us, min(others_us[tokens])) for tokens, time_us in baseline_us.items() if tokens in others_us}


def _speedup_cells(times_us: dict[int, tuple[float, float]], batches: Sequence[int]) -> dict[str, str]:
    speedups = {tokens: f"{baseline_us / best_us:.2f}" for tokens, (baseline_us, best_us) in times_us.items()}
    gains_us = {tokens: baseline_us - best_us for tokens, (baseline_us, best_us) in times_us.items()}
    crossovers = [
        f"{BASELINE} is faster {'below' if gains_above else 'above'} {tokens:,}"
        for tokens, gains_above in find_crossovers(gains_us)
    ]
    cells = {f"{tokens:,}": speedups.get(tokens, "-") for tokens in batches}
    return cells | {"crossover": ", ".join(crossovers) or "none in this range"}


def overlap_blocks(plan: Plan) -> Iterator[Block]:
    """Yields, for each topology's best deployment, the batches at which two-batch overlap is faster."""
    sentences = []
    for best in best_per_topology(plan.eligible):
        same = (each for each in plan.searched if each.deployment == best.deployment and not each.failure)
        gains_us = {each.tokens: saved_us for each in same if (saved_us := each.step.saved_by_splitting_us) is not None}
        if len(gains_us) > 1:
            sentences.append(f"On {deployment_label(best)}, overlap {_describe_gains(gains_us)}.")
    if sentences:
        yield heading("Two-batch overlap")
        yield from sentences


def _describe_gains(gains_us: dict[int, float]) -> str:
    crossovers = [
        f"{'above' if gains_above else 'below'} about {tokens:,}" for tokens, gains_above in find_crossovers(gains_us)
    ]
    if crossovers:
        return f"is faster at a batch {' and '.join(crossovers)}"
    return "is faster at every batch tried" if max(gains_us.values()) > 0 else "is not faster at any batch tried"
