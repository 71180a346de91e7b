"""A sweep: what each setting costs beside the first, and where the bottleneck moves."""

from collections.abc import Iterator, Sequence

from rich.table import Table

from epsim.report.console import Block, filled, heading, printable, table
from epsim.studies.run_summary import RunSummary
from epsim.studies.sweep import Settings, Sweep, Variant, slowdown

_WIDEST_VALUE = 20


def spelled(value: object) -> str:
    text = str(value).lower() if value is None or isinstance(value, bool) else printable(str(value))
    return text if len(text) <= _WIDEST_VALUE else f"...{text[3 - _WIDEST_VALUE :]}"


def short(key: str) -> str:
    return printable(key.rpartition(".")[2])


def described(settings: Settings) -> str:
    return ", ".join(f"{short(key)} {spelled(value)}" for key, value in settings.items())


def changes(variant: Variant, baseline: Variant) -> str:
    changed = {key: value for key, value in variant.settings.items() if value != baseline.settings[key]}
    return described(changed) or "the baseline"


def answer(sweep: Sweep) -> str:
    ratios = [
        (ratio, variant, group[0])
        for group in sweep.groups
        for variant in (group if sweep.grid.over else group[1:])
        if (ratio := slowdown(variant.worst, group[0].point))
    ]
    variants = [variant for group in sweep.groups for variant in group]
    failing = [variant for variant in variants if variant.worst.result.outcome != "ok"]
    counted = f"{len(variants) - len(failing)} of {len(variants)} settings run"
    if failing:
        first = failing[0]
        counted += f". The first that fails: {described(first.group | first.settings | first.samples[-1][0])}"
    if not ratios:
        return f"{counted}."
    ratio, variant, baseline = max(ratios, key=lambda entry: max(entry[0], 1 / entry[0]))
    if f"{ratio:.2f}" == "1.00":
        return f"{counted}. {'Among the rest, no' if failing else 'No'} change moves the time by as much as 1%."
    where = f", at {described(variant.group)}" if variant.group else ""
    worst = " at worst" * bool(sweep.grid.over)
    return f"{counted}. The largest change{where}: {changes(variant, baseline)} takes {ratio:.2f} times as long{worst}."


def sweep_blocks(sweep: Sweep) -> list[Block]:
    blocks = (block for group in sweep.groups for block in (*group_blocks(sweep, group), *findings(group)))
    return [*blocks, *notes(sweep)]


def group_blocks(sweep: Sweep, group: Sequence[Variant]) -> list[Block]:
    title = heading(described(group[0].group) or "Each setting beside the first")
    return [title, _table(sweep, group), _baseline(group[0]), *_moves(group), *_rebalancing(group)]


def _baseline(variant: Variant) -> str:
    shape = variant.job.workload
    stated = f"; {described(variant.settings)}" * bool(variant.settings)
    return f"The baseline: {_kernels(variant)}, EP{shape.ep}, {shape.tokens:,} tokens a GPU{stated}."


def _kernels(variant: Variant) -> str:
    return f"{variant.job.stack.library} {variant.job.workload.mode}"


def _table(sweep: Sweep, group: Sequence[Variant]) -> Table:
    def ratio(point: RunSummary) -> str:
        return f"{times:.2f}x" if (times := slowdown(point, group[0].point)) else "fails" if point.cause else "-"

    def calls(point: RunSummary) -> str:
        times = " + ".join(f"{phase.time_us or 0:.0f}" for phase in point.result.phases.values())
        return times if point.time_us else point.result.outcome

    points = [variant.point for variant in group]
    names = next((point.result.phases for point in points if point.time_us), ["time"])
    uneven = any(variant.job.workload.is_uneven for variant in group)
    keys = {
        short(key).replace("_", "\n", 1) if len(short(key)) > 9 else short(key): [
            spelled(v.settings[key]) for v in group
        ]
        for key in sweep.grid.vary
    }
    if sweep.grid.each or len(keys) < len(sweep.grid.vary):
        keys = {"change": [changes(variant, group[0]) for variant in group]}
    # What is left unstated follows the setting, and a ratio across two modes must show it.
    if len(set(map(_kernels, group))) > 1 and not {"stack.library", "workload.mode"} & sweep.grid.vary.keys():
        keys["runs as"] = [_kernels(variant) for variant in group]
    figures = {
        " +\n".join(names) + " us": [calls(point) for point in points],
        "likely sum": [f"{p.time_us.low:.0f}-{p.time_us.high:.0f}" if p.time_us else "-" for p in points],
        "median" if sweep.grid.over else "time": [ratio(point) for point in points],
        "worst": [ratio(variant.worst) for variant in group if sweep.grid.over],
        "max/mean\nload": [f"{p.max_over_mean_load:.2f}" if p.max_over_mean_load else "-" for p in points if uneven],
        "limit": [point.limit or "-" for point in points],
        "evidence": [point.result.evidence if point.time_us else "-" for point in points],
    }
    return filled(keys | figures, left=(*keys, "limit", "evidence"))


def _moves(group: Sequence[Variant]) -> Iterator[str]:
    """Each setting is held against the nearest above it that differs in one key."""
    moves = {}
    for index, variant in enumerate(group):
        neighbours = (
            other
            for other in reversed(group[:index])
            if sum(other.settings[key] != value for key, value in variant.settings.items()) == 1
        )
        before = next(neighbours, group[0])
        limits = before.point.limit, variant.point.limit
        if all(limits) and limits[0] != limits[1] and limits not in moves:
            moves[limits] = changes(variant, group[0])
    for (before_limit, limit), where in moves.items():
        yield f"The bottleneck moves from {before_limit} to {limit} at {where}."


def _rebalancing(group: Sequence[Variant]) -> Iterator[str]:
    """Where the baseline is even and only the load and its placement vary."""
    about_load = {"expert_load", "skew", "routing", "rebalance", "redundant_experts", "placement"}
    if group[0].job.workload.is_uneven or not {short(key) for key in group[0].settings} <= about_load:
        return
    by_load: dict[object, list[tuple[float, Variant]]] = {}
    for variant in group:
        shape = variant.job.workload
        if (shape.load or shape.skew) and (ratio := slowdown(variant.point, group[0].point)):
            by_load.setdefault((shape.load, shape.skew), []).append((ratio, variant))
    for (cost, skewed), *placed in by_load.values():
        if placed and cost > 1:
            ratio, best = min(placed, key=lambda entry: entry[0])
            back = f"{changes(best, skewed)} wins back {(cost - ratio) / (cost - 1):.0%} of that"
            back = back if ratio < cost else "no placement wins it back"
            yield f"The uneven load ({changes(skewed, group[0])}) adds {cost - 1:.0%}, and {back}."


def findings(group: Sequence[Variant]) -> Iterator[Block]:
    """Each cause of failure and each warning, where it first appears."""
    grid, seen = table(), set()
    for variant in group:
        warnings = [finding for finding in variant.point.result.findings if finding.severity == "warning"]
        for finding in filter(None, [variant.worst.cause, *warnings]):
            if finding.id not in seen:
                seen.add(finding.id)
                where = "warning, first" if finding in warnings else "first"
                where += f" at {changes(variant, group[0])}"
                grid.add_row(finding.id, printable(f"{where}: {finding.message}\nfix: {finding.fix}"))
    yield from (heading("Failures and warnings"), grid) if grid.row_count else ()


def notes(sweep: Sweep) -> Iterator[Block]:
    variants = [variant for group in sweep.groups for variant in group]
    yield heading("How to read this")
    yield (
        "Times are for one layer, and ratios are to the first row. The ranges are for the times. A ratio has the same "
        "constants on both sides, but no measured error: where ranges overlap, only the model tells two rows apart."
    )
    if sweep.grid.over:
        count, keys = len(variants[0].samples), " and ".join(map(short, sweep.grid.over))
        yield f"Each row is the median of {count} runs over {keys}, with the worst beside it."
    if any(len(set(variant.job.topology.peer_domain.tolist())) > 1 for variant in variants):
        yield "Congestion control (PFC, ECN, DCQCN) is not modelled: links are shared fairly and lose nothing."
    if any((load := variant.job.workload.load) and not load.routes for variant in variants):
        yield "Counts do not say which experts a token picks together, so its picks are taken to be independent."
    if any(variant.point.result.evidence == "extrapolated" for variant in variants):
        yield "An extrapolated row has no measurement near it, and its range is a guess; --json says why."
