"""Chooses the verdict on a run's logs, and says it in one sentence."""

import re
from collections.abc import Sequence

from epsim.engine.finding_text import format_ranks
from epsim.studies.diagnose.diagnosis import Cause, Verdict
from epsim.studies.diagnose.log_scan import LogScan
from epsim.studies.diagnose.matched_lines import strip_prefixes_and_folders
from epsim.studies.diagnose.unlisted_errors import describe_origin

UNKNOWN_FAILURE = "it failed in a way that epsim does not know"


def first_clause(message: str) -> str:
    """Returns a cause's message up to its first full stop, semicolon or line break."""
    return re.split(r"\. |; |\n", message, maxsplit=1)[0].removesuffix(".")


def choose_verdict(leading: Sequence[Cause], warnings: Sequence[Cause], scan: LogScan) -> tuple[Verdict, str]:
    """Returns the verdict and its summary. `leading` holds the causes that the evidence cannot tell apart."""
    if leading:
        return "failed", _describe_causes(leading, scan)
    if error := scan.unknown_error:
        quote = strip_prefixes_and_folders(error.text)
        summary = f"{UNKNOWN_FAILURE}, at {error.where}: {quote}"
        origin = describe_origin(error)
        return "unknown", f"{summary} ({origin})" if origin else summary
    if scan.last_progress:
        summary = f"the log shows no failure, and the run made progress up to {scan.last_progress.where}"
        # The log of a run that hangs without a word looks just the same, so it is never called healthy.
        return "warnings" if warnings else "unknown", f"{summary}; a silent hang after that would not show"
    if warnings:
        return "warnings", "this log shows no failure, and the lines below also appear in runs that work"
    return "unknown", "this log has neither a failure nor a benchmark result that epsim knows"


def _describe_causes(leading: Sequence[Cause], scan: LogScan) -> str:
    first, clauses = leading[0], [first_clause(cause.message) for cause in leading]
    role = known.role if (known := scan.catalogue.errors.get(first.id)) else "cause"
    if role == "secondary":
        return f"{clauses[0]}; the logs do not show what led to that"
    if len(leading) == 1:
        is_stated = role == "cause" and not (first.inferred or first.meaning)
        return clauses[0] if is_stated else f"the likeliest cause is that {clauses[0]}"
    if len(leading) == 2:
        return f"the evidence cannot tell whether {clauses[0]}, or whether {clauses[1]}"
    event = first_clause(first.meaning) or "the run failed"
    if scan.timeout and scan.timeout.where == first.where:
        event = f"the run timed out waiting for {format_ranks(scan.ranks.silent) if scan.ranks.silent else 'a rank'}"
    return f"{event}; the evidence cannot tell {len(leading)} causes of that apart, but their checks can"
