"""Lists the possible causes of a timeout. A timeout says who waited and not why, so all of them are hypotheses."""

from collections.abc import Sequence

from packaging.version import Version

from epsim.engine.finding_text import FIXES, format_ranks
from epsim.libraries.log_patterns import Explanation, TimeoutCause
from epsim.studies.diagnose.diagnosis import Cause
from epsim.studies.diagnose.log_scan import LogScan

_COLLECTIVE_MISMATCH = Explanation(
    id="collective-mismatch",
    message="the ranks make different collective calls at the same point",
    check="Log each rank's calls in order, and look for a rank that is in a different call.",
    fix=FIXES["collective-mismatch"],
)


def timeout_causes(scan: LogScan) -> list[Cause]:
    """Returns the possible causes of the logs' timeouts, in the order that the logs favour."""
    timeout, timeout_format, ranks = scan.timeout, scan.timeout_format, scan.ranks
    if not (timeout and timeout_format):
        return []
    declared = [cause for cause in timeout_format.causes if cause.only_with_text in timeout.text]
    culprit = None
    if ranks.silent:
        culprit = format_ranks(ranks.silent)
    elif ranks.local_silent:
        culprit = f"{format_ranks(ranks.local_silent)} of the node that printed this"

    flow_control = _select_causes(declared, "flow_control", scan) if ranks.lacks_credit and not culprit else []
    network = _select_causes(declared, "network", scan) if ranks.crosses_nodes else []
    # A benchmark's ranks all make the same calls at once, so they do not skip one or come late.
    suspects_network = bool(scan.benchmark.settings) or any(cause.version_line in scan.versions for cause in network)
    # Several silent ranks are likelier to be cut off, or missing from the logs, than all to have died.
    is_network_first = len(ranks.silent) > 1 or (suspects_network and not culprit)

    absent_rank = _absent_rank_explanations(culprit or "a rank")
    explanations = [
        *_explain(flow_control),
        *(_explain(network) + absent_rank if is_network_first else absent_rank + _explain(network)),
        *_explain(_select_causes(declared, "other", scan)),
        _COLLECTIVE_MISMATCH,
    ]
    return [timeout.to_cause(explanation, inferred=True) for explanation in explanations]


def _select_causes(causes: Sequence[TimeoutCause], kind: str, scan: LogScan) -> list[TimeoutCause]:
    """Returns the causes of one kind that no logged version rules out. Those that a version supports come first."""
    supported, possible = [], []
    for cause in (cause for cause in causes if cause.kind == kind):
        version = scan.versions.get(cause.version_line) if cause.version_line else None
        if version is None:
            possible.append(cause)
        elif Version(version) >= Version(cause.min_version):
            supported.append(cause)
    return supported + possible


def _explain(causes: Sequence[TimeoutCause]) -> list[Explanation]:
    """Returns the causes' explanations, with the simulator's fix where one has none of its own."""
    declared = (cause.explanation for cause in causes)
    return [explanation._replace(fix=explanation.fix or FIXES[explanation.id]) for explanation in declared]


def _absent_rank_explanations(culprit: str) -> list[Explanation]:
    return [
        # The other ranks' logs cannot tell a rank that died from one that skipped the call.
        Explanation(
            id="peer-never-signalled",
            message=f"{culprit} died or skipped the call; the ranks that timed out were only waiting",
            check="Read the silent rank's own log for a crash, an OOM kill, or an early return on an empty batch.",
            fix=f"{FIXES['peer-never-signalled']} If it died: {FIXES['peer-died']}",
        ),
        Explanation(
            id="deadline-passed",
            message=f"{culprit} came after the others' deadline, as when a kernel is still being compiled",
            check="`py-spy dump` on the silent rank shows it alive and outside the call. A warm second run passes.",
            fix="Compile kernels beforehand, or put a host barrier before the first call.",
        ),
    ]
