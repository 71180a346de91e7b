"""Prints a diagnosis in a terminal: the verdict, a benchmark's figures, the causes, and then the details."""

from collections.abc import Sequence
from textwrap import shorten

from epsim.engine.finding_text import format_ranks, truncate_lines
from epsim.report.blocks import Table, Text
from epsim.report.console import printable, show, table
from epsim.studies.diagnose.diagnosis import Cause, ComparedFigure, Diagnosis, RuledOutCause, SecondaryError
from epsim.studies.diagnose.failure_summary import first_clause
from epsim.studies.diagnose.matched_lines import strip_prefixes_and_folders

_MAX_TIED_WITH_FIX, _MAX_IN_BRIEF, _MAX_DETAIL_LINES, _MAX_SECONDARY_CHARS = 2, 3, 2, 120
"""These keep a failure's diagnosis to about one screen. Its JSON has everything."""


def print_diagnosis(diagnosis: Diagnosis) -> None:
    colour = {"healthy": "green", "warnings": "yellow", "unknown": "yellow"}.get(diagnosis.verdict, "red")
    show(Text.assemble((diagnosis.verdict, colour), f": {printable(diagnosis.summary)}"))
    if diagnosis.figures:
        show("", _figures_table(diagnosis.figures))
    grid = table()
    _add_causes(grid, diagnosis)
    details = {
        "silent": format_ranks(diagnosis.silent_ranks) if diagnosis.silent_ranks else "",
        "timed out": format_ranks(diagnosis.complaining_ranks) if diagnosis.complaining_ranks else "",
        "ruled out": _format_ruled_out(diagnosis.ruled_out) if diagnosis.tied_causes else "",
        "secondary": _format_secondary(diagnosis.echoes),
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


def _add_causes(grid: Table, diagnosis: Diagnosis) -> None:
    """Adds the leading causes with their checks, and then the other causes and the warnings in brief."""
    labelled = [(f"cause {number}", cause) for number, cause in enumerate(diagnosis.causes, start=1)]
    labelled += [("warning", warning) for warning in diagnosis.warnings]
    tied = diagnosis.tied_causes
    has_fixes, others = len(tied) <= _MAX_TIED_WITH_FIX, []
    previous_where = None
    for index, (label, cause) in enumerate(labelled):
        if index and not diagnosis.figures and cause.id not in tied:
            others.append((label, cause))
            continue
        if has_fixes or not index:
            grid.add_row()
        rows = _describe_cause(cause, with_line=cause.where != previous_where)
        fit = "" if cause.misfit is None else f" (its simulation is {cause.misfit:.0%} from the log's times)"
        # A summary that is about this cause alone has already given its message.
        is_said = not tied and diagnosis.summary.endswith(cause.message)
        grid.add_row(Text(label, "bold"), printable(f"{cause.id}{fit}{'' if is_said else f': {cause.message}'}"))
        for name, text in rows.items():
            if text and (has_fixes or name in ("line", "check")):
                grid.add_row(f"  {name}", printable(text))
        previous_where = cause.where
    if others or not has_fixes:
        grid.add_row()
        for label, cause in others[:_MAX_IN_BRIEF]:
            grid.add_row(Text(label, "bold"), printable(f"{cause.id}: {first_clause(cause.message)}"))
        grid.add_row("", f"--json gives each in full ({len(labelled)} in all).")


def _describe_cause(cause: Cause, *, with_line: bool) -> dict[str, str]:
    """Returns the rows under one cause. `with_line` is false if the previous cause has just quoted the same line."""
    line = f"{cause.where}: {strip_prefixes_and_folders(cause.signature)}" if cause.where and with_line else ""
    return {
        "line": line,
        "meaning": cause.meaning if line else "",
        # The last piece of evidence is the line itself.
        "for": "; ".join(cause.supported_by[:-1]),
        "against": "; ".join(cause.weakened_by),
        "check": cause.check,
        "fix": cause.fix,
    }


def _format_secondary(errors: Sequence[SecondaryError]) -> str:
    lines = []
    for error in errors:
        count = f" ({error.count} times)" if error.count > 1 else ""
        quote = shorten(strip_prefixes_and_folders(error.line), _MAX_SECONDARY_CHARS, placeholder=" ...")
        lines.append(f"{error.where}{count}: {quote}")
    return "\n".join(truncate_lines(lines, _MAX_DETAIL_LINES))


def _format_ruled_out(causes: tuple[RuledOutCause, ...]) -> str:
    ids_by_reason: dict[str, list[str]] = {}
    for cause in causes:
        ids_by_reason.setdefault(cause.reason, []).append(cause.id)
    lines = [f"{', '.join(ids)}, since {reason}" for reason, ids in ids_by_reason.items()]
    return "\n".join(truncate_lines(lines, _MAX_DETAIL_LINES))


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
