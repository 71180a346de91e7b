"""The sentences and tables of `epsim sweep`: each variant's time against the baseline, and its bottleneck."""

from collections.abc import Iterator, Sequence

from epsim.report.blocks import Block, Table
from epsim.report.console import heading, printable, table, table_from_columns
from epsim.studies.run_summary import RunSummary
from epsim.studies.sweep import Overrides, Sweep, Variant, slowdown

_MAX_VALUE_CHARS = 20
_MAX_HEADER_CHARS = 9
_LOAD_AND_PLACEMENT_KEYS = {"expert_load", "skew", "routing", "rebalance", "redundant_experts", "placement"}


def sweep_headline(sweep: Sweep) -> str:
    """Says how many variants run, and which one differs the most from its baseline."""
    failing = [variant for variant in sweep.variants if variant.worst.result.outcome != "ok"]
    counts = f"{len(sweep.variants) - len(failing)} of {len(sweep.variants)} variants run."
    if failing:
        first = failing[0]
        settings = first.group_settings | first.settings | first.samples[-1][0]
        counts += f" The first that fails has {_format_settings(settings)}."
    ratios = [
        (ratio, variant, group[0])
        for group in sweep.groups
        for variant in (group if sweep.grid.over else group[1:])
        if (ratio := slowdown(variant.worst, group[0].median))
    ]
    if not ratios:
        return counts
    ratio, variant, baseline = max(ratios, key=lambda entry: max(entry[0], 1 / entry[0]))
    if f"{ratio:.2f}" == "1.00":
        return f"{counts} {'Among the rest, no' if failing else 'No'} change moves the time by as much as 1%."
    where = f" at {_format_settings(variant.group_settings)}" if variant.group_settings else ""
    if sweep.grid.over:
        effect = f"its worst run takes {ratio:.2f} times as long as the baseline's median"
    else:
        effect = f"it takes {ratio:.2f} times as long as the baseline"
    return f"{counts} The largest effect is that of {describe_changes(variant, baseline)}{where}: {effect}."


def sweep_blocks(sweep: Sweep) -> list[Block]:
    """Returns everything that follows the headline in the terminal."""
    blocks = (block for group in sweep.groups for block in (*group_blocks(sweep, group), *finding_blocks(group)))
    return [*blocks, *note_blocks(sweep)]


def group_blocks(sweep: Sweep, group: Sequence[Variant]) -> list[Block]:
    """Returns the table of one group of variants, and the sentences below it."""
    where = f", at {_format_settings(group[0].group_settings)}" if group[0].group_settings else ""
    return [
        heading(f"Each variant compared with the baseline{where}"),
        _variant_table(sweep, group),
        _describe_baseline(group[0]),
        *_describe_bottleneck_changes(group),
        *_describe_rebalancing(group),
    ]


def describe_changes(variant: Variant, baseline: Variant) -> str:
    """Lists the settings in which a variant differs from the baseline."""
    changed = {key: value for key, value in variant.settings.items() if value != baseline.settings[key]}
    return _format_settings(changed) or "the baseline"


def _format_settings(settings: Overrides) -> str:
    return ", ".join(f"{_short_key(key)}={_format_value(value)}" for key, value in settings.items())


def _short_key(key: str) -> str:
    return printable(key.rpartition(".")[2])


def _format_value(value: object) -> str:
    """Writes a value as on the command line. A long value, such as a path, keeps only its end."""
    text = str(value).lower() if value is None or isinstance(value, bool) else printable(str(value))
    return text if len(text) <= _MAX_VALUE_CHARS else f"...{text[3 - _MAX_VALUE_CHARS :]}"


def _library_and_mode(variant: Variant) -> str:
    return f"{variant.job.stack.library} {variant.job.workload.mode}"


def _describe_baseline(baseline: Variant) -> str:
    workload = baseline.job.workload
    settings = f", with {_format_settings(baseline.settings)}" if baseline.settings else ""
    return (
        f"The baseline is {_library_and_mode(baseline)} at EP{workload.ep} and {workload.tokens:,} tokens per GPU"
        f"{settings}."
    )


def _variant_table(sweep: Sweep, group: Sequence[Variant]) -> Table:
    def time_ratio(run: RunSummary) -> str:
        if ratio := slowdown(run, group[0].median):
            return f"{ratio:.2f}x"
        return "fails" if run.fatal_finding else "-"

    def call_times(run: RunSummary) -> str:
        times = " + ".join(f"{phase.time_us or 0:.0f}" for phase in run.result.phases.values())
        return times if run.total_us else run.result.outcome

    runs = [variant.median for variant in group]
    call_names = next((run.result.phases for run in runs if run.total_us), ["time"])
    settings = _setting_columns(sweep, group)
    results = {
        " +\n".join(call_names) + " (us)": [call_times(run) for run in runs],
        "likely\ntotal (us)": [
            f"{run.total_us.low:.0f}-{run.total_us.high:.0f}" if run.total_us else "-" for run in runs
        ],
        "median\nratio" if sweep.grid.over else "time\nratio": [time_ratio(run) for run in runs],
    }
    if sweep.grid.over:
        results["worst\nratio"] = [time_ratio(variant.worst) for variant in group]
    if any(variant.job.workload.is_uneven for variant in group):
        results["max/mean\nload"] = [f"{run.max_over_mean_load:.2f}" if run.max_over_mean_load else "-" for run in runs]
    labels = {
        "limited\nby": [run.bottleneck_kind or "-" for run in runs],
        "evidence": [run.result.evidence if run.total_us else "-" for run in runs],
    }
    return table_from_columns(settings | results | labels, left=(*settings, *labels))


def _setting_columns(sweep: Sweep, group: Sequence[Variant]) -> dict[str, list[str]]:
    """Returns the columns that say what each row varies."""
    columns = {}
    for key in sweep.grid.vary:
        name = _short_key(key)
        header = name.replace("_", "\n", 1) if len(name) > _MAX_HEADER_CHARS else name
        columns[header] = [_format_value(variant.settings[key]) for variant in group]
    # Two keys can have the same short name, and would then share a column.
    if sweep.grid.each or len(columns) < len(sweep.grid.vary):
        columns = {"change": [describe_changes(variant, group[0]) for variant in group]}
    # The default library and mode depend on other keys, so a ratio may compare different kernels.
    kernels = [_library_and_mode(variant) for variant in group]
    if len(set(kernels)) > 1 and not {"stack.library", "workload.mode"} & sweep.grid.vary.keys():
        columns["runs as"] = kernels
    return columns


def _describe_bottleneck_changes(group: Sequence[Variant]) -> Iterator[str]:
    """Compares each variant's bottleneck with that of the nearest row above it that differs in one key."""
    first_seen_at = {}
    for index, variant in enumerate(group):
        neighbours = (
            other
            for other in reversed(group[:index])
            if sum(other.settings[key] != value for key, value in variant.settings.items()) == 1
        )
        before, after = next(neighbours, group[0]).median.bottleneck_kind, variant.median.bottleneck_kind
        if before and after and before != after and (before, after) not in first_seen_at:
            first_seen_at[before, after] = describe_changes(variant, group[0])
    for (before, after), where in first_seen_at.items():
        yield f"The bottleneck moves from {before} to {after} at {where}."


def _describe_rebalancing(group: Sequence[Variant]) -> Iterator[str]:
    """Says how much time an uneven load adds, and how much of it the best placement of the experts recovers.

    It applies only if the baseline's load is even, and nothing but the load and the placement varies.
    """
    baseline = group[0]
    if baseline.job.workload.is_uneven or not set(map(_short_key, baseline.settings)) <= _LOAD_AND_PLACEMENT_KEYS:
        return
    by_load: dict[object, list[tuple[float, Variant]]] = {}
    for variant in group:
        workload = variant.job.workload
        if (workload.load or workload.skew) and (ratio := slowdown(variant.median, baseline.median)):
            by_load.setdefault((workload.load, workload.skew), []).append((ratio, variant))
    for (uneven_ratio, uneven), *placements in by_load.values():
        if placements and uneven_ratio > 1:
            ratio, best = min(placements, key=lambda entry: entry[0])
            recovery = "no placement recovers any of that"
            if ratio < uneven_ratio:
                share = (uneven_ratio - ratio) / (uneven_ratio - 1)
                recovery = f"{describe_changes(best, uneven)} recovers {share:.0%} of that"
            load = describe_changes(uneven, baseline)
            yield f"The uneven load ({load}) adds {uneven_ratio - 1:.0%} to the time, and {recovery}."


def finding_blocks(group: Sequence[Variant]) -> Iterator[Block]:
    """Yields a table of each failure and each warning, with the first variant that has it."""
    grid, seen = table(), set()
    for variant in group:
        warnings = variant.median.warnings
        for finding in filter(None, [variant.worst.fatal_finding, *warnings]):
            if finding.id not in seen:
                seen.add(finding.id)
                kind = "warning" if finding in warnings else "failure"
                where = f"{kind}, first at {describe_changes(variant, group[0])}"
                grid.add_row(finding.id, printable(f"{where}: {finding.message}\nfix: {finding.fix}"))
    if grid.rows:
        yield heading("Failures and warnings")
        yield grid


def note_blocks(sweep: Sweep) -> Iterator[Block]:
    """Yields the section "How to read this", which explains the columns and states what the sweep assumes."""
    variants = sweep.variants
    yield heading("How to read this")
    yield (
        "Times are for one layer. A ratio divides a row's total time by that of the first row, which is the baseline. "
        "Both times come from the same constants, but the error of a ratio has not been measured. Where the likely "
        "totals of two rows overlap, the difference between them rests on the simulator alone."
    )
    if sweep.grid.over:
        num_runs, keys = len(variants[0].samples), " and ".join(map(_short_key, sweep.grid.over))
        yield f"Each row shows the median of {num_runs} runs that differ in {keys}, and the ratio of the worst run."
    if any(len(set(variant.job.topology.peer_domain.tolist())) > 1 for variant in variants):
        yield "Congestion control (PFC, ECN, DCQCN) is not modelled: links are shared fairly and drop no packets."
    if any((load := variant.job.workload.load) and not load.routes for variant in variants):
        yield "Recorded counts do not say which experts a token selects together, so they are selected independently."
    if any(variant.median.result.evidence == "extrapolated" for variant in variants):
        yield (
            "An extrapolated row has something that no measurement has, so its likely range is wider. "
            "--json gives the reason for each row."
        )
