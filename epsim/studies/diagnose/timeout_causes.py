"""What would explain a timeout."""

from collections.abc import Iterator

from packaging.version import Version

from epsim.engine.checkers.deadlock import FIXES, name_ranks
from epsim.studies.diagnose.diagnosis import Cause
from epsim.studies.diagnose.known_messages import GID_CHECK, GID_FIX
from epsim.studies.diagnose.log_scan import Scan, Sighting


def timeout_causes(scan: Scan, seen: Sighting) -> Iterator[Cause]:
    """A timeout says who waited and not why, so these are hypotheses, in the order that the log favours."""
    waits = scan.waits

    def engines(id: str, message: str, check: str) -> Cause:
        return seen.cause(id=id, message=message, check=check, fix=FIXES[id], inferred=True)

    culprit = "a rank"
    if waits.silent:
        culprit = name_ranks(waits.silent)
    elif waits.silent_in_a_node:
        culprit = f"{name_ranks(waits.silent_in_a_node)} of the node that printed this"
    has_culprit = culprit != "a rank"
    absent = [
        # Its peers' logs cannot tell a dead rank from one that left.
        seen.cause(
            id="peer-never-signalled",
            message=f"{culprit} died or left out the call; the ranks that complain are victims",
            check="Read the silent rank's own log for a crash, an OOM kill, or an early return on an empty batch.",
            fix=f"{FIXES['peer-never-signalled']} If it died: {FIXES['peer-died']}",
            inferred=True,
        ),
        seen.cause(
            id="deadline-passed",
            message=f"{culprit} came after the others' deadline, as when a kernel is still being compiled",
            check="`py-spy dump` on the silent rank shows it alive and outside the call. A warm second run passes.",
            fix="Compile kernels beforehand, or put a host barrier before the first call.",
            inferred=True,
        ),
    ]
    lost = seen.cause(
        id="rdma-not-delivered",
        message="the QPs connected, but writes between nodes do not arrive",
        check=f"It fails at the first call across nodes, and one node alone works. {GID_CHECK}",
        fix=f"{GID_FIX} Match NVSHMEM_IB_TRAFFIC_CLASS to the lossless class.",
        inferred=True,
    )
    network = [lost] * waits.crosses_nodes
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
