"""Prints a diagnosis in a terminal: the verdict, a benchmark's figures, the causes, and then the details."""

from rich.table import Table
from rich.text import Text

from epsim.engine.finding_text import format_ranks, truncate_lines
from epsim.report.console import printable, show, table
from epsim.studies.diagnose.diagnosis import Cause, ComparedFigure, Diagnosis, RuledOutCause

_MAX_CAUSES_IN_FULL, _MAX_CAUSES_IN_BRIEF = 3, 5
"""These keep a failure's diagnosis to about one screen. Its JSON has everything."""


def print_diagnosis(diagnosis: Diagnosis) -> None:
    colour = {"healthy": "green", "warnings": "yellow", "unknown": "yellow"}.get(diagnosis.verdict, "red")
    show(Text.assemble((diagnosis.verdict, colour), f": {printable(diagnosis.summary)}"))
    if diagnosis.figures:
        show("", _figures_table(diagnosis.figures))
    labelled = [(f"cause {number}", cause) for number, cause in enumerate(diagnosis.causes, start=1)]
    labelled += [("warning", warning) for warning in diagnosis.warnings]
    num_in_full = len(labelled) if diagnosis.figures else _MAX_CAUSES_IN_FULL
    grid = table()
    previous_where = None
    for label, cause in labelled[:num_in_full]:
        grid.add_row()
        _add_cause(grid, label, cause, with_line=cause.where != previous_where)
        previous_where = cause.where
    if in_brief := labelled[num_in_full:]:
        grid.add_row()
        for label, cause in in_brief[:_MAX_CAUSES_IN_BRIEF]:
            grid.add_row(Text(label, "bold"), printable(f"{cause.id}: {cause.message}"))
        grid.add_row("", f"--json gives all {len(labelled)}, each with its check and its fix.")
    echoes = [f"{error.where} (x{error.count}): {error.line}" for error in diagnosis.echoes]
    details = {
        "silent ranks": format_ranks(diagnosis.silent_ranks) if diagnosis.silent_ranks else "",
        "timed out": format_ranks(diagnosis.complaining_ranks) if diagnosis.complaining_ranks else "",
        "ruled out": _format_ruled_out(diagnosis.ruled_out),
        "secondary errors": "\n".join(truncate_lines(echoes)),
        "assumed": ", ".join(f"{key} = {value}" for key, value in diagnosis.assumed.items()),
        "evidence": diagnosis.evidence,
        "notes": "\n".join(diagnosis.notes),
    }
    if any(details.values()):
        grid.add_row()
    for label, text in details.items():
        if text:
            grid.add_row(label, printable(text))
    if grid.rows:
        show(grid)


def _add_cause(grid: Table, label: str, cause: Cause, *, with_line: bool) -> None:
    """Adds the rows of one cause. `with_line` is false if the previous cause has just quoted the same line."""
    fit = "" if cause.misfit is None else f" (its simulation is {cause.misfit:.0%} from the log's times)"
    grid.add_row(Text(label, "bold"), printable(f"{cause.id}{fit}\n{cause.message}"))
    line = f"{cause.where}: {cause.signature}" if cause.where and with_line else ""
    rows = {
        "line": line,
        "meaning": cause.meaning if line else "",
        # The last piece of evidence is the line itself.
        "for": "; ".join(cause.supported_by[:-1]),
        "against": "; ".join(cause.weakened_by),
        "check": cause.check,
        "fix": cause.fix,
    }
    for name, text in rows.items():
        if text:
            grid.add_row(f"  {name}", printable(text))


def _format_ruled_out(causes: tuple[RuledOutCause, ...]) -> str:
    ids_by_reason: dict[str, list[str]] = {}
    for cause in causes:
        ids_by_reason.setdefault(cause.reason, []).append(cause.id)
    return "\n".join(truncate_lines([f"{', '.join(ids)}, since {reason}" for reason, ids in ids_by_reason.items()]))


def _figures_table(figures: tuple[ComparedFigure, ...]) -> Table:
    columns = ("measured", "predicted", "likely range")
    grid = table("result", *columns, "unit", right=columns)
    for index, figure in enumerate(figures):
        measured, expected, low, high = (
            f"{value:,.{1 if value < 100 else 0}f}" for value in (figure.measured, figure.expected, *figure.range)
        )
        name = "" if index and figures[index - 1].name == figure.name else figure.name
        grid.add_row(name, measured, expected, f"{low} to {high}", figure.unit)
    return grid
