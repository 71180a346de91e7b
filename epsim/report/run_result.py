"""Prints the result of `epsim run`: the outcome, then the times or the causes, then how far to trust them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import astuple

from epsim.backends.case_runner import CaseRunner
from epsim.engine.finding_text import MAX_LINES
from epsim.formats.result import Finding, Phase, Result
from epsim.inputs.resolve import resolve
from epsim.report.blocks import Block, Indented, Table, Text
from epsim.report.console import printable, show, table

OUTCOME_MEANINGS = {
    "ok": "it runs",
    "abort": "it stops with an error",
    "hang": "it waits forever, and prints nothing",
    "timeout": "it waits until a deadline fires",
    "corrupt": "it finishes with wrong data",
}
_HEADLINE_DEFAULTS = ("library", "version", "mode", "ep", "tokens", "nodes", "dispatch_dtype", "routing")


def print_cases(runner: CaseRunner, *, verbose: bool = False, changed_cases: Collection[str] = ()) -> None:
    """`changed_cases` are those that the command line has changed, so that their `[expect]` may no longer apply."""

    def unmet_lines(case: str) -> list[Text]:
        result = runner.result(case)
        lines = result.disagreements if case in changed_cases else runner.unmet(case)
        has_expectation = runner.cases[case].expect or result.machine
        return [Text(f"  FAILED: {printable(line)}", "bold red") for line in lines if has_expectation]

    if runner.title:
        show(Text(printable(runner.title), "bold"))
    if len(runner.chosen) == 1 or verbose or runner.result(runner.chosen[0]).machine:
        for case in runner.chosen:
            blocks: list[Block] = list(result_tables(_without_unused_library(runner, case), verbose))
            if verbose:
                blocks[1:1] = _time_parts(runner, case)
            show(_outcome_line(runner, case), *map(Indented, blocks), *unmet_lines(case))
    else:
        results = {case: runner.result(case) for case in runner.chosen}
        show(Indented(cases_table(results)))
        for case, result in results.items():
            if result.findings or result.schedules or unmet_lines(case):
                show("", _outcome_line(runner, case), Indented(_findings_table(result)), *unmet_lines(case))
    if outdated := [case for case in changed_cases if len(runner.unmet(case)) > len(unmet_lines(case))]:
        which = printable(", ".join(outdated)) if len(runner.chosen) > 1 else "this run"
        show(
            f"The exit status is 1 because the file's expectation was written for the unchanged scenario, and does not"
            f" hold for {which}."
        )


def _without_unused_library(runner: CaseRunner, case: str) -> Result:
    """A user's protocol replaces the library, so the library's defaults would mislead."""
    result = runner.result(case)
    if not runner.protocol:
        return result
    filled_in = {key: value for key, value in result.filled_in.items() if not key.startswith("stack.")}
    return result.model_copy(update={"filled_in": filled_in})


def _outcome_line(runner: CaseRunner, case: str) -> Text:
    outcome = runner.result(case).outcome
    return Text.assemble(
        (f"{printable(case)}: " if case else "", "bold"),
        (f"{outcome}, {OUTCOME_MEANINGS[outcome]}", "green" if outcome == "ok" else "red"),
        _describe_schedules(runner.result(case)),
        " (as expected)" if runner.cases[case].expect and not runner.unmet(case) else "",
    )


def _describe_schedules(result: Result) -> str:
    if result.is_scheduled:
        attempt = f" (try {result.schedules})" if result.schedules > 1 else ""
        return f", under {'a schedule' if result.seed is None else f'schedule {result.seed}'}{attempt}"
    if result.covers_every_order:
        noun = "schedule" if result.schedules == 1 else "schedules"
        return f"; every order of events was covered, in {result.schedules:,} {noun}"
    return f"; {result.schedules} schedules were tried and none failed, which is no proof" if result.schedules else ""


def cases_table(results: dict[str, Result]) -> Table:
    """Returns a table with one row per case."""
    names = list(dict.fromkeys(name for result in results.values() for name in _timed_phases(result)))
    grid = table("case", "outcome", *names, "evidence", "limited by", right=tuple(names))
    for case, result in results.items():
        timed = _timed_phases(result)
        slowest = max(timed.values(), key=lambda phase: phase.time_us or 0.0, default=Phase())
        times = [format_us(timed.get(name, Phase()).time_us) for name in names]
        evidence = result.evidence if timed else "-"
        grid.add_row(printable(case), result.outcome, *times, evidence, printable(slowest.bottleneck or "-"))
    return grid


def _timed_phases(result: Result) -> dict[str, Phase]:
    return {name: phase for name, phase in result.phases.items() if phase.time_us is not None}


def result_tables(result: Result, verbose: bool) -> Iterator[Table]:
    """Yields the table of times, if the run has any, and then the table of findings and notes."""
    if timed := _timed_phases(result):
        yield _measured_times_table(timed, result.predicted) if result.machine else _times_table(timed)
    notes = _findings_table(result, verbose)
    if result.predicted:
        _add_comparison(notes, result, result.predicted)
    if timed:
        notes.add_row("evidence", "; ".join((result.evidence, *result.evidence_notes)))
    if result.buffer_bytes:
        notes.add_row("buffers", f"{result.buffer_bytes / 2**20:,.0f} MiB per rank")
    notes.add_row("filled in", _describe_defaults(result, verbose))
    yield notes


def format_us(time_us: float | None) -> str:
    return "-" if time_us is None else f"{time_us:,.{1 if time_us < 100 else 0}f} us"


def format_range(phase: Phase) -> str:
    if phase.range_us is None:
        return "-"
    return f"{format_us(phase.range_us[0]).removesuffix(' us')} to {format_us(phase.range_us[1])}"


def _times_table(phases: dict[str, Phase]) -> Table:
    grid = table("phase", "time", "likely range", "kernel", "limited by", right=("time", "likely range", "kernel"))
    for name, phase in phases.items():
        times = format_us(phase.time_us), format_range(phase), format_us(phase.kernel_us)
        grid.add_row(name, *times, printable(phase.bottleneck or "-"))
    return grid


def _measured_times_table(phases: dict[str, Phase], predicted: Result | None) -> Table:
    columns = ("measured", "p10 to p90", "simulated", "difference")
    grid = table("phase", *columns, "simulated limit", right=columns)
    for name, phase in phases.items():
        simulated = predicted.phases.get(name, Phase()) if predicted else Phase()
        error = f"{simulated.time_us / phase.time_us - 1:+.0%}" if simulated.time_us and phase.time_us else "-"
        times = format_us(phase.time_us), format_range(phase), format_us(simulated.time_us)
        grid.add_row(name, *times, error, simulated.bottleneck or "-")
    return grid


def _time_parts(runner: CaseRunner, case: str) -> list[Block]:
    """Returns the table that splits each predicted time into its parts, or nothing if the case has no such time."""
    from epsim.backends.sim.time_breakdown import time_breakdown

    result, scenario = runner.result(case), runner.cases[case]
    if result.machine or runner.protocol or result.outcome != "ok" or not _timed_phases(result):
        return []
    if scenario.workload.calls:
        return ["Times are not split into parts, because the calls of workload.calls overlap."]
    columns = ("wire", "SM", "waiting", "empirical")
    grid = table("parts of", *columns, right=columns)
    for name, parts in time_breakdown(resolve(scenario)).items():
        times_us = astuple(parts)
        grid.add_row(name, *(f"{format_us(us)} ({us / (sum(times_us) or 1):.0%})" for us in times_us))
    return [grid]


def _add_comparison(notes: Table, observed: Result, predicted: Result) -> None:
    if predicted.outcome == "ok":
        notes.add_row("predicted", "ok")
    else:
        cause = predicted.findings[0]
        notes.add_row("predicted", f"{predicted.outcome}, caused by {cause.id}")
        if observed.agrees and cause.fix and not observed.findings[0].fix:
            notes.add_row("fix", cause.fix)
    verdict = "consistent" if observed.agrees else "NOT CONSISTENT"
    summary = f"{', '.join(observed.compared)}: {verdict} with the prediction."
    notes.add_row("compared", printable(" ".join((summary, *observed.comparison_notes))))


def add_findings(notes: Table, findings: Iterable[Finding]) -> None:
    for finding in findings:
        label = Text("cause", "red") if finding.severity == "fatal" else Text(finding.severity, "yellow")
        notes.add_row(label, f"{finding.id}{' (inferred)' if finding.inferred else ''}\n{printable(finding.message)}")
        if finding.signature:
            notes.add_row("you see" if finding.severity == "fatal" else "you may see", printable(finding.signature))
        if finding.fix:
            notes.add_row("fix", finding.fix)


def _findings_table(result: Result, verbose: bool = False) -> Table:
    notes = table()
    add_findings(notes, result.findings)
    if others := [line for line in result.blocked if not any(line in finding.message for finding in result.findings)]:
        summary = f"{len(result.blocked)} roles; -v lists what each waits for"
        notes.add_row("blocked", printable("\n".join(others)) if verbose or len(others) <= MAX_LINES else summary)
    if result.coverage:
        notes.add_row("coverage", result.coverage)
    return notes


def _describe_defaults(result: Result, verbose: bool) -> str:
    if verbose:
        return "\n".join(f"{key} = {value}" for key, value in result.filled_in.items())
    short = {key.split(".", 1)[1]: value for key, value in result.filled_in.items()}
    shown = [f"{key} {short[key]}" for key in _HEADLINE_DEFAULTS if key in short]
    return ", ".join([*shown, f"and {len(short) - len(shown)} more (-v)"])
