"""Prints the result of `epsim run`: the outcome, then the times or the causes, then how far to trust them."""

from collections.abc import Iterator
from dataclasses import astuple

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from epsim.backends.case_runner import CaseRunner
from epsim.backends.sim.time_breakdown import time_breakdown
from epsim.formats.result import Phase, Result
from epsim.inputs.resolve import resolve
from epsim.report.console import printable, show, table

MEANING = {
    "ok": "it runs",
    "abort": "it stops with an error",
    "hang": "it waits forever, and prints nothing",
    "timeout": "it waits until a deadline fires",
    "corrupt": "it finishes with wrong data",
}
_HEADLINE_DEFAULTS = ("library", "version", "mode", "ep", "tokens", "nodes", "dispatch_dtype", "routing")


def print_suite(suite: CaseRunner, *, verbose: bool = False) -> None:
    if suite.title:
        show(Text(printable(suite.title), "bold"))
    if len(suite.chosen) == 1 or verbose or suite.result(suite.chosen[0]).predicted:
        for case in suite.chosen:
            blocks: list[RenderableType] = list(details(suite.result(case), verbose))
            if verbose:
                blocks[1:1] = _time_parts(suite, case)
            show(_verdict(suite, case), *map(_indented, blocks), *_misses(suite, case))
        return
    results = {case: suite.result(case) for case in suite.chosen}
    show(_indented(side_by_side(results)))
    for case, result in results.items():
        if result.findings or result.schedules or suite.unmet(case):
            show("", _verdict(suite, case), _indented(_findings(result)), *_misses(suite, case))


def _indented(part: RenderableType) -> Padding:
    return Padding(part, (0, 0, 0, 2), expand=False)


def _verdict(suite: CaseRunner, case: str) -> Text:
    outcome = suite.result(case).outcome
    return Text.assemble(
        (f"{printable(case)}: " if case else "", "bold"),
        (f"{outcome}, {MEANING[outcome]}", "green" if outcome == "ok" else "red"),
        _schedules(suite.result(case)),
        " (as expected)" if suite.cases[case].expect and not suite.unmet(case) else "",
    )


def _schedules(result: Result) -> str:
    if result.seed is not None:
        attempt = f" (try {result.schedules})" if result.schedules > 1 else ""
        return f", under schedule {result.seed}{attempt}"
    return f"; {result.schedules} schedules were tried and none failed, which is no proof" if result.schedules else ""


def _misses(suite: CaseRunner, case: str) -> list[Text]:
    held_to_something = suite.cases[case].expect or suite.result(case).predicted
    return [Text(f"  FAILED: {printable(miss)}", "bold red") for miss in suite.unmet(case) if held_to_something]


def side_by_side(results: dict[str, Result]) -> Table:
    """Returns a table with one row per case."""
    names = list(dict.fromkeys(name for result in results.values() for name in _timed(result)))
    grid = table("case", "outcome", *names, "evidence", "limited by", right=tuple(names))
    for case, result in results.items():
        timed = _timed(result)
        slowest = max(timed.values(), key=lambda phase: phase.time_us or 0.0, default=Phase())
        times = [microseconds(timed.get(name, Phase()).time_us) for name in names]
        evidence = result.evidence if timed else "-"
        grid.add_row(printable(case), result.outcome, *times, evidence, printable(slowest.bottleneck or "-"))
    return grid


def _timed(result: Result) -> dict[str, Phase]:
    return {name: phase for name, phase in result.phases.items() if phase.time_us is not None}


def details(result: Result, verbose: bool) -> Iterator[Table]:
    """Yields the table of times, if the run has any, and then the table of findings and notes."""
    if timed := _timed(result):
        yield _beside_prediction(timed, result.predicted) if result.predicted else _times(timed)
    notes = _findings(result)
    if result.predicted:
        _add_comparison(notes, result, result.predicted)
    if timed:
        notes.add_row("evidence", "; ".join((result.evidence, *result.evidence_notes)))
    if result.buffer_bytes:
        notes.add_row("buffers", f"{result.buffer_bytes / 2**20:,.0f} MiB per rank")
    notes.add_row("filled in", _defaults(result, verbose))
    yield notes


def microseconds(time_us: float | None) -> str:
    return "-" if time_us is None else f"{time_us:,.{1 if time_us < 100 else 0}f} us"


def likely_range(phase: Phase) -> str:
    if phase.range_us is None:
        return "-"
    return f"{microseconds(phase.range_us[0]).removesuffix(' us')} to {microseconds(phase.range_us[1])}"


def _times(phases: dict[str, Phase]) -> Table:
    grid = table("phase", "time", "likely range", "kernel", "limited by", right=("time", "likely range", "kernel"))
    for name, phase in phases.items():
        times = microseconds(phase.time_us), likely_range(phase), microseconds(phase.kernel_us)
        grid.add_row(name, *times, printable(phase.bottleneck or "-"))
    return grid


def _beside_prediction(phases: dict[str, Phase], predicted: Result) -> Table:
    columns = ("measured", "p10 to p90", "simulated", "difference")
    grid = table("phase", *columns, "simulated limit", right=columns)
    for name, phase in phases.items():
        model = predicted.phases.get(name, Phase())
        error = f"{model.time_us / phase.time_us - 1:+.0%}" if model.time_us and phase.time_us else "-"
        times = microseconds(phase.time_us), likely_range(phase), microseconds(model.time_us)
        grid.add_row(name, *times, error, model.bottleneck or "-")
    return grid


def _time_parts(suite: CaseRunner, case: str) -> list[RenderableType]:
    """Returns the table that splits each predicted time into its parts, or nothing if the case has no such time."""
    result, scenario = suite.result(case), suite.cases[case]
    if result.predicted or result.outcome != "ok" or not _timed(result):
        return []
    if scenario.workload.calls:
        return ["Times are not split into parts, because the calls of workload.calls overlap."]
    columns = ("wire", "SM", "waiting", "empirical")
    grid = table("parts of", *columns, right=columns)
    for name, parts in time_breakdown(resolve(scenario)).items():
        times_us = astuple(parts)
        grid.add_row(name, *(f"{microseconds(us)} ({us / (sum(times_us) or 1):.0%})" for us in times_us))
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


def _findings(result: Result) -> Table:
    notes = table()
    for finding in result.findings:
        label = Text("cause", "red") if finding.severity == "fatal" else Text(finding.severity, "yellow")
        notes.add_row(label, f"{finding.id}{' (inferred)' if finding.inferred else ''}\n{printable(finding.message)}")
        if finding.signature:
            notes.add_row("you see", printable(finding.signature))
        if finding.fix:
            notes.add_row("fix", finding.fix)
    return notes


def _defaults(result: Result, verbose: bool) -> str:
    if verbose:
        return "\n".join(f"{key} = {value}" for key, value in result.filled_in.items())
    short = {key.split(".", 1)[1]: value for key, value in result.filled_in.items()}
    shown = [f"{key} {short[key]}" for key in _HEADLINE_DEFAULTS if key in short]
    return ", ".join([*shown, f"and {len(short) - len(shown)} more (-v)"])
