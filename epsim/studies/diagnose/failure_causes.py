"""Ranks the causes of a failure: what a line asserts, then what would explain a timeout, then the echoes."""

import re
from collections.abc import Iterator
from typing import Any

from epsim.engine.checkers.deadlock import name_ranks
from epsim.formats.result import Finding, Result
from epsim.libraries.rule import Rule
from epsim.studies.diagnose.diagnosis import Cause, Diagnosis, Echo
from epsim.studies.diagnose.known_messages import Symptom
from epsim.studies.diagnose.log_scan import Scan, Sighting
from epsim.studies.diagnose.timeout_causes import timeout_causes
from epsim.studies.diagnose.waiting_ranks import TIMEOUT

_GPUDIRECT, _IBGDA = "peermem-not-detected", "qp-depth-out-of-range"
"""Rules whose lines NVSHMEM prints and survives. It prints the second's for any IBGDA that does not start."""
_OF_THE_NETWORK = re.compile(r"ibgda|ibrc|transport", re.IGNORECASE)


def diagnose_failure(scan: Scan, predicted: Result | None) -> Diagnosis:
    """`predicted` is the simulation of the user's scenario."""
    foreseen = [finding for finding in (predicted.findings if predicted else ()) if finding.severity == "fatal"]
    echoes = {symptom: seen for symptom, seen in scan.symptoms.items() if symptom.role == "echo"}
    timeout, error = scan.timeout, scan.error
    causes, warnings = _asserted(scan, foreseen, has_followers=bool(timeout or echoes))
    has_failed = bool(causes or timeout or echoes or error)
    if not causes and (timeout or echoes):
        causes += _first_error(scan)
    causes += timeout_causes(scan, timeout) if timeout else ()
    if not causes:
        causes = [_of_symptom(symptom, seen) for symptom, seen in sorted(echoes.items(), key=_telling_first)]
        echoes = {}
    causes = _distinct(_with_prediction(causes, foreseen, scan))

    if causes:
        verdict, summary = "failed", f"{causes[0].id} is the likeliest cause"
    elif has_failed and error:
        verdict, summary = (
            "unknown",
            f"it failed in a way that epsim does not know, at {error.first.where}: {error.text}",
        )
    elif warnings:
        verdict, summary = "warnings", "no failure is in this log, and these lines also appear in runs that work"
    else:
        verdict, summary = "unknown", "this log has no failure that epsim knows, and no result of DeepEP's benchmarks"
    shown = [*echoes.values(), *([timeout] if timeout and causes and causes[0].where != timeout.first.where else [])]
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        causes=tuple(causes),
        warnings=tuple(_distinct(warnings)),
        echoes=tuple(Echo(where=seen.first.where, line=seen.text, count=seen.count) for seen in shown),
        silent_ranks=tuple(scan.waits.silent),
        complaining_ranks=tuple(scan.waits.complaining),
        notes=tuple(_notes(scan, predicted, has_failed or bool(causes))),
    )


def _asserted(scan: Scan, foreseen: list[Finding], *, has_followers: bool) -> tuple[list[Cause], list[Cause]]:
    """The causes that lines state, and the warnings. A warning is a cause only of a failure that it could explain."""
    expected = {finding.id for finding in foreseen}
    rules = {rule: seen for rule, seen in scan.doubtful_rules.items() if rule.id in expected} | scan.rules
    signs = [(_of_rule(rule, seen), seen, rule.id in (_GPUDIRECT, _IBGDA)) for rule, seen in rules.items()]
    signs += [
        (_of_symptom(s, seen), seen, s.role == "warning") for s, seen in scan.symptoms.items() if s.role != "echo"
    ]
    signs.sort(key=lambda sign: (sign[0].id == "ibgda-not-started", sign[1].order))
    failed = [seen.text for _, seen, is_warning in signs if not is_warning]
    # Every warning is about RDMA.
    could_explain = any(map(_OF_THE_NETWORK.search, failed)) if failed else has_followers
    causes, warnings = [], []
    for cause, seen, is_warning in signs:
        if is_warning and (seen.is_outlived or not could_explain):
            warnings.append(cause.model_copy(update={"severity": "warning"}))
        else:
            causes.append(cause)
    return causes, warnings


def _first_error(scan: Scan) -> Iterator[Cause]:
    of_the_silent = (scan.errors_by_rank[rank] for rank in scan.waits.silent if rank in scan.errors_by_rank)
    if seen := next(of_the_silent, scan.leading_error):
        yield seen.cause(
            id="unknown-error",
            message="a process failed with an error that epsim does not know, and the rest may follow from that",
            check="The process that printed this line exits before the others time out or fail.",
            fix="Mend this error first.",
            inferred=True,
        )


def _telling_first(echo: tuple[Symptom, Sighting]) -> tuple[bool, int]:
    return echo[0].id == "nvshmem-not-started", echo[1].order


def _distinct(causes: list[Cause]) -> list[Cause]:
    ids = [cause.id for cause in causes]
    return [cause for index, cause in enumerate(causes) if ids.index(cause.id) == index]


def _of_symptom(symptom: Symptom, seen: Sighting) -> Cause:
    return seen.cause(id=symptom.id, message=symptom.message, check=symptom.check, fix=symptom.fix)


def _of_rule(rule: Rule[Any], seen: Sighting) -> Cause:
    if rule.id == _IBGDA:
        return seen.cause(
            id="ibgda-not-started",
            message="NVSHMEM could not start GPU-initiated RDMA, without which nothing crosses nodes",
            check=f"NVSHMEM_DEBUG=INFO prints why, and `epsim probe` shows the NICs and the driver. {rule.must_hold}",
            fix=f"Give NVSHMEM an active mlx5 NIC, and the driver PeerMappingOverride=1. {rule.fix}",
        )
    return seen.cause(
        id=rule.id,
        message=f"a check failed in: {rule.stage}",
        check=f"This must hold: {rule.must_hold}",
        fix=rule.fix,
        source=rule.source,
        inferred=rule.inferred,
    )


def _with_prediction(causes: list[Cause], foreseen: list[Finding], scan: Scan) -> list[Cause]:
    """What the scenario breaks comes first if the log shows it, or if both are silent; and otherwise last."""
    by_id, timeout = {cause.id: cause for cause in causes}, scan.timeout
    by_id |= {_IBGDA: by_id["ibgda-not-started"]} if "ibgda-not-started" in by_id else {}
    first: list[Cause] = []
    last: list[Cause] = []
    for finding in foreseen:
        check = "The scenario fails in this way when simulated. Apply the fix there, and run it again."
        cause = Cause(**finding.model_dump() | {"check": check})
        if logged := by_id.get(finding.id):
            first.append(cause.model_copy(update={"signature": logged.signature, "where": logged.where}))
        elif timeout and TIMEOUT.search(finding.signature):
            first.append(cause.model_copy(update={"signature": timeout.text, "where": timeout.first.where}))
        else:
            (last if finding.signature or scan.rules else first).append(cause)
    return [*first, *causes, *last]


def _notes(scan: Scan, predicted: Result | None, has_failed: bool) -> Iterator[str]:
    if has_failed and predicted and predicted.outcome == "ok":
        yield "the scenario runs when simulated, so the cause is in something that it does not state"
    waiters, ep = scan.waits.waiters, scan.waits.ep
    if waiters and not scan.waits.silent and (len(waiters) < (ep or max(waiters) + 1)):
        yield "only some ranks are in this log; give the logs of all nodes to find a silent one"
    if local := sorted(scan.waits.local_waiters - set(scan.waits.complaining)):
        yield f"the log does not say of which node {name_ranks(local)} complained; give --ep if there is only one"
    if not has_failed and not scan.benchmark.test:
        if hint := scan.others.get("skips dump"):
            yield f"{hint.first.where}: with mcst=0 an Engram fetch can hang; NCCL_GDAKI_FORCE_MCST=1 avoids that"
        if not predicted:
            yield "a hang may print nothing; give its scenario, and epsim will simulate it"
