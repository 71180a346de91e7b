"""Tells how well `diagnose` knows one error, for the benchmark that goes through each upstream source's messages."""

from pathlib import Path
from typing import Literal, NamedTuple

from epsim.studies.diagnose.log_scan import LogScan


class Recognition(NamedTuple):
    """What `diagnose` makes of one error."""

    kind: Literal["rule", "timeout", "error", "assertion", "attributed", "unknown"]
    """For an `assertion` it says what the condition requires, and for an `attributed` line only whose it is."""
    ids: tuple[str, ...] = ()
    """The ids of the rules or known errors."""
    software: str = ""
    """The software or library that printed it. Several that print alike are joined by "or"."""


def recognise(text: str) -> Recognition:
    """Scans `text` as a log. It holds one error as printed, after its traceback if it has one."""
    scan = LogScan()
    scan.read_log(Path("text"), [(1, text)])
    if rules := [match for match in scan.rules if match.is_distinctive]:
        ids = tuple(dict.fromkeys(match.rule.id for match in rules))
        return Recognition("rule", ids, " or ".join(sorted({match.library for match in rules})))
    if scan.timeout_format:
        return Recognition("timeout", (), " or ".join(sorted(scan.patterns.timeout_libraries[scan.timeout_format])))
    if scan.errors:
        return Recognition("error", tuple(scan.errors), scan.catalogue.printed_by[next(iter(scan.errors))])
    for lines in (*scan.assertions.values(), *scan.unlisted.values()):
        if (error := lines.reading.unlisted) and error.software:
            return Recognition("assertion" if scan.assertions else "attributed", (), " or ".join(error.software))
    return Recognition("unknown")
