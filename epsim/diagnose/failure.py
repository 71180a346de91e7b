"""Ranks the causes of a failure: what a line asserts, then what would explain a timeout, then the echoes."""

from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from epsim.diagnose.scan import Scan, Sighting
from epsim.diagnose.symptoms import RDMA_LOST, Symptom
from epsim.diagnose.verdict import Cause, Diagnosis, Echo
from epsim.diagnose.waits import TIMEOUT
from epsim.engine.stuck import _FIXES, name_ranks
from epsim.libraries.rules import Rule
from epsim.result import Finding, Result

_GPUDIRECT, _IBGDA = "peermem-not-detected", "qp-depth-out-of-range"
"""Rules whose lines NVSHMEM prints and survives. It prints the second's for any IBGDA that does not start."""


def diagnose_failure(scan: Scan, predicted: Result | None) -> Diagnosis:
    """`predicted` is the simulation of the user's scenario."""
    rules = {rule: seen for rule, seen in scan.rules.items() if seen.is_distinctive or scan.names_a_library}
    signs = [(_of_rule(rule, seen), seen, rule.id in (_GPUDIRECT, _IBGDA)) for rule, seen in rules.items()]
    signs += [
        (_of_symptom(s, seen), seen, s.role == "warning") for s, seen in scan.symptoms.items() if s.role != "echo"
    ]
    signs.sort(key=lambda sign: (sign[0].id in (_IBGDA, "ibgda-not-started"), sign[1].order))
    echoes = {symptom: seen for symptom, seen in scan.symptoms.items() if symptom.role == "echo"}
    timeout, error = scan.timeout, scan.error
    foreseen = [finding for finding in (predicted.findings if predicted else ()) if finding.severity == "fatal"]
    has_failed = bool(timeout or echoes or error or any(not is_warning for _, _, is_warning in signs))

    warnings = [
        cause.model_copy(update={"severity": "warning"})
        for cause, seen, is_warning in signs
        if is_warning and (seen.is_outlived or not has_failed)
    ]
    causes = [cause for cause, _, _ in signs if cause.id not in {warning.id for warning in warnings}]
    causes += _timeout_causes(scan, timeout) if timeout else ()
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
        verdict, summary = "unknown", "this log has no failure that epsim knows, and no benchmark result"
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


def _telling_first(echo: tuple[Symptom, Sighting]) -> tuple[bool, int]:
    return echo[0].id == "nvshmem-not-started", echo[1].order


def _distinct(causes: list[Cause]) -> list[Cause]:
    ids = [cause.id for cause in causes]
    return [cause for index, cause in enumerate(causes) if ids.index(cause.id) == index]


def _resting_on(seen: Sighting, **keys: Any) -> Cause:
    return Cause(signature=seen.text, where=seen.first.where, **keys)


def _of_symptom(symptom: Symptom, seen: Sighting) -> Cause:
    return _resting_on(seen, id=symptom.id, message=symptom.message, check=symptom.check, fix=symptom.fix)


def _of_rule(rule: Rule[Any], seen: Sighting) -> Cause:
    if rule.id == _IBGDA:
        return _resting_on(
            seen,
            id="ibgda-not-started",
            message="NVSHMEM could not start GPU-initiated RDMA, without which nothing crosses nodes",
            check=f"NVSHMEM_DEBUG=INFO prints why, and `epsim probe` shows the NICs and the driver. {rule.must_hold}",
            fix=f"Give NVSHMEM an active mlx5 NIC, and the driver PeerMappingOverride=1. {rule.fix}",
        )
    return _resting_on(
        seen,
        id=rule.id,
        message=f"a check failed in: {rule.stage}",
        check=f"This must hold: {rule.must_hold}",
        fix=rule.fix,
        source=rule.source,
        inferred=rule.inferred,
    )


def _timeout_causes(scan: Scan, seen: Sighting) -> Iterator[Cause]:
    """A timeout says who waited and not why, so these are hypotheses, in the order that the log favours."""
    waits = scan.waits

    def engines(id: str, message: str, check: str) -> Cause:
        return _resting_on(seen, id=id, message=message, check=check, fix=_FIXES[id], inferred=True)

    culprit = "a rank"
    if waits.silent:
        culprit = name_ranks(waits.silent)
    elif waits.silent_in_a_node:
        culprit = f"{name_ranks(waits.silent_in_a_node)} of the node that printed this"
    has_culprit = culprit != "a rank"
    absent = [
        # Its peers' logs cannot tell a dead rank from one that left.
        _resting_on(
            seen,
            id="peer-never-signalled",
            message=f"{culprit} died or left out the call; the ranks that complain are victims",
            check="Read the silent rank's own log for a crash, an OOM kill, or an early return on an empty batch.",
            fix=f"{_FIXES['peer-never-signalled']} If it died: {_FIXES['peer-died']}",
            inferred=True,
        ),
        _resting_on(
            seen,
            id="deadline-passed",
            message=f"{culprit} came after the others' deadline, as when a kernel is still being compiled",
            check="`py-spy dump` on the silent rank shows it alive and outside the call. A warm second run passes.",
            fix="Compile kernels beforehand, or put a host barrier before the first call.",
            inferred=True,
        ),
    ]
    network = [_of_symptom(RDMA_LOST, seen).model_copy(update={"inferred": True})] * waits.crosses_nodes
    is_v1 = not any(word in seen.text for word in ("Gin", "hybrid", "scale", "NVLink barrier", "notify"))
    if waits.crosses_nodes and is_v1 and (not scan.nvshmem or Version(scan.nvshmem) >= Version("3.5.19")):
        miswired = engines(
            "qp-miswired",
            "NVSHMEM 3.5.19 reordered its QP table, and a DeepEP that reads it the old way sends to the wrong peers",
            "It fails at the first call across nodes, and passes with NVSHMEM 3.4.5.",
        )
        network.insert(0 if scan.nvshmem else 1, miswired)
    # Several silent ranks are likelier to be cut off, or missing from the log, than all to have died.
    # A benchmark's ranks all make the same calls at once, and so do not skip one or come late.
    suspects_network = scan.benchmark.settings or (scan.nvshmem and len(network) > 1)
    is_network_first = len(waits.silent) > 1 or (suspects_network and not has_culprit)
    if waits.lacks_credit and not has_culprit:
        message = "a sender waits for room in a ring that its receiver never frees"
        yield engines(
            "credit-starved", message, "It fails for certain chunk sizes, and passes with the default Config."
        )
    yield from network + absent if is_network_first else absent + network
    if "check failed" in seen.text:
        message = "the node's barrier adds to peers' memory atomically, and over PCIe an update can be lost"
        yield engines(
            "peer-atomic-lost", message, "`nvidia-smi topo -m` shows GPUs of the node with no NV between them."
        )
    check = "Log each rank's calls in order; one rank is in a different one."
    yield engines("collective-mismatch", "the ranks make different collective calls at the same point", check)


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
    if not has_failed and not scan.benchmark.test:
        if hint := scan.others.get("skips dump"):
            yield f"{hint.first.where}: with mcst=0 an Engram fetch can hang; NCCL_GDAKI_FORCE_MCST=1 avoids that"
        if not predicted:
            yield "a hang may print nothing; give its scenario, and epsim will simulate it"
