"""Says as much as is certain about an error that no rule or known error explains."""

import re

from epsim.studies.diagnose.condition_words import describe_condition
from epsim.studies.diagnose.diagnosis import Cause
from epsim.studies.diagnose.error_catalogue import ErrorCatalogue
from epsim.studies.diagnose.hypotheses import to_cause
from epsim.studies.diagnose.matched_lines import MatchedLines

# The log comes from Linux, and `os.strerror` would give the numbers of the host that reads it.
_LINUX_ERRNOS = {
    1: "EPERM, operation not permitted",
    2: "ENOENT, no such file or directory",
    5: "EIO, input/output error",
    11: "EAGAIN, resource temporarily unavailable",
    12: "ENOMEM, cannot allocate memory",
    13: "EACCES, permission denied",
    14: "EFAULT, bad address",
    16: "EBUSY, device or resource busy",
    19: "ENODEV, no such device",
    22: "EINVAL, invalid argument",
    24: "EMFILE, too many open files",
    28: "ENOSPC, no space left on device",
    38: "ENOSYS, function not implemented",
    61: "ENODATA, no data available",
    95: "EOPNOTSUPP, operation not supported",
    98: "EADDRINUSE, address already in use",
    101: "ENETUNREACH, network is unreachable",
    104: "ECONNRESET, connection reset by peer",
    110: "ETIMEDOUT, connection timed out",
    111: "ECONNREFUSED, connection refused",
    113: "EHOSTUNREACH, no route to host",
    121: "EREMOTEIO, remote I/O error",
}
# These numbers mean the same in CUDA's driver and runtime APIs.
_CUDA_STATUSES = {
    1: "invalid value",
    2: "out of memory",
    3: "not initialised",
    100: "no device",
    101: "invalid device",
    209: "no kernel image for this GPU",
    217: "peer access is not supported",
    304: "a call to the operating system failed",
    400: "invalid handle",
    500: "named symbol not found",
    700: "illegal address",
    701: "too many resources requested for a launch",
    719: "launch failed",
    720: "too many blocks in a cooperative launch",
    800: "operation not permitted",
    801: "operation not supported",
    802: "the system is not ready",
    803: "the driver's library and kernel module differ",
    900: "not permitted while a stream is being captured",
    901: "an earlier error invalidated the capture",
}
_STATUS_NUMBERS = (
    (r"(?i)\berrno ?[:=]? ?(\d{1,3})\b", "errno", _LINUX_ERRNOS),
    # A bare status is decoded only if the name of the call that returned it follows.
    (r"status:? (\d{1,3}) +cu(?:da)?[A-Z]", "CUDA status", _CUDA_STATUSES),
    (r"(?i)\bCUDA (?:error|failure|status):? (\d{1,3})\b(?![.:/])", "CUDA status", _CUDA_STATUSES),
)


def describe_origin(lines: MatchedLines) -> str:
    """Returns clauses on whose line it is and what its status number means, or "" if neither is known."""
    error, clauses = lines.reading.unlisted, []
    if error and error.software:
        clauses.append(f"it comes from {' or '.join(error.software)}{_in_file(error.file)}")
    for pattern, name, meanings in _STATUS_NUMBERS:
        if (match := re.search(pattern, lines.text)) and (meaning := meanings.get(int(match[1]))):
            clauses.append(f"{name} {match[1]} means: {meaning}")
    return "; ".join(clauses)


def explain_unlisted(lines: MatchedLines, catalogue: ErrorCatalogue) -> Cause:
    """Returns the cause or warning for an unlisted line, which claims no reason for it."""
    error, origin = lines.reading.unlisted, describe_origin(lines)
    if error and error.kind == "assertion":
        terms = {name: words for each in error.software for name, words in catalogue.terms_of(each).items()}
        owner = f"{' or '.join(error.software)}{_in_file(error.file)}"
        return to_cause(
            lines,
            id="assertion-failed",
            message=f"an assertion of {owner} failed. {describe_condition(error.condition, terms)}",
            check="Print the values in the condition on the rank that failed. epsim does not know why it is false.",
            fix="Change the call's arguments or the settings behind them so that the condition holds.",
        )
    if error and error.kind == "warning":
        message = f"epsim does not know this warning, or whether it is harmless; {origin}"
        return to_cause(
            lines, id="unknown-warning", message=message, check="Look for it in the log of a run that works."
        )
    if lines.was_survived:
        message = "the run went on after this error, which epsim does not know"
        return to_cause(lines, id="survived-error", message=f"{message}; {origin}" if origin else message)
    message = "a process failed with an error that epsim does not know, and the rest may follow from that"
    return to_cause(
        lines,
        id="unknown-error",
        message=f"{message}; {origin}" if origin else message,
        check="The process that printed this line exits before the others time out or fail.",
        fix="Fix this error first.",
        inferred=True,
        supported_by=("a silent rank printed it, or it comes just before the other errors",),
    )


def _in_file(path: str) -> str:
    name = re.split(r"[/\\]", path)[-1]
    return f" in {name}" if name else ""
