"""The known bugs of UCCL-EP's releases. The commit that epsim models has their fixes, and still calls itself 0.1.1."""

from dataclasses import replace

from epsim.formats.result import first_fatal
from epsim.job.topology.path_choice import nics_by_node
from epsim.libraries.known_bug import KnownBugs, LogEvidence
from epsim.libraries.rule import Rules, check_all, verbatim
from epsim.libraries.uccl_ep.kernel_config import crosses_nodes, is_amd
from epsim.libraries.uccl_ep.options_and_features import UcclJob
from epsim.libraries.uccl_ep.rules import low_latency, normal

_RELEASE_LIMITS = {"max_topk": 9, "has_10_bit_expert_index": False, "has_large_tma_buffer": False}

bugs = KnownBugs[UcclJob]()
older_builds = Rules[UcclJob]("Older builds", source="uccl v0.1.1 (73ee4f12), and PR 1016, PR 1020 and PR 1021")


@bugs.add(
    "amd-tail-not-drained",
    "UCCL-EP's release 0.1.1 by default does not drain its stores before it moves a tail over xGMI. Combine sooner or"
    " later hangs until its timeout",
    feature="aggressive_atomic_on_amd",
    fix="Set UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC=1, or use a build with PR 921.",
    source="uccl PR 921 (886d25d7)",
    in_logs=LogEvidence(
        explains="timeout for combine receivers",
        check="See whether the GPUs are AMD's, and whether UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC=1 ends the timeouts.",
    ),
)
def check_amd_sets_aggressive_atomic(job: UcclJob) -> str | None:
    """In normal mode on AMD GPUs, `UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC` is set."""
    if not is_amd(job) or job.workload.mode != "normal" or "UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC" in job.stack.env:
        return None
    return "UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC is not set on AMD GPUs"


@bugs.add(
    "two-nearest-efa-nics",
    "UCCL-EP's release 0.1.1 expects four of 16 EFA NICs to be nearest to each GPU. A p6-b300 has two, so the proxy"
    " crashes at start-up",
    feature="accepts_two_nearest_nics",
    line="Assertion `candidates.size() == 4' failed.",
    fix="Use a build with PR 950.",
    source="uccl PR 950 (e00bdfd3)",
    in_logs=LogEvidence(
        explains=r"candidates\.size\(\) == 4", check="See whether the instance is a p6-b300, which has 16 EFA NICs."
    ),
)
def check_host_is_not_p6_b300(job: UcclJob) -> str | None:
    """Across nodes, the hosts do not have B300 GPUs with 16 EFA NICs."""
    topology = job.topology
    is_p6_b300 = (
        topology.network_name == "efa"
        and "B300" in topology.gpu.name
        and len(nics_by_node(topology.cluster).get(0, ())) == 16
    )
    return "the hosts have B300 GPUs and 16 EFA NICs" if is_p6_b300 and crosses_nodes(job) else None


@bugs.add(
    "posts-unsupported-atomics",
    "UCCL-EP's release 0.1.1 still posts them on any NIC but EFA, so its signals fail",
    feature="emulates_missing_atomics",
    fix="Use a build with PR 1019.",
    source="uccl PR 1019 (61ee4240). The symptom is inferred",
    inferred=True,
)
def check_verbs_nics_have_atomics(job: UcclJob) -> str | None:
    """Across nodes, NICs that deliver in order have RDMA atomics."""
    network = job.topology.network
    lacks_atomics = network.rdma and network.ordered_delivery and not network.atomics
    return "the NICs have no RDMA atomics" if lacks_atomics and crosses_nodes(job) else None


@older_builds.add(
    "beyond-release-limits",
    verbatim,
    "",
    fix=f"Build UCCL-EP from its main branch. To state your build, set {', '.join(_RELEASE_LIMITS)} in stack.features.",
    severity="warning",
)
def check_job_fits_release(job: UcclJob) -> str | None:
    """If `version` is stated, the job keeps to the limits of the release 0.1.1, or `features` states the build's."""
    if not job.stated.stack.version:
        return None
    unstated = {name: value for name, value in _RELEASE_LIMITS.items() if name not in job.stated.stack.features}
    rules = [*low_latency.rules, *normal.internode_rules]
    release = replace(job, features=job.features.model_copy(update=unstated))
    if first_fatal(check_all(rules, job)) or not (refusal := first_fatal(check_all(rules, release))):
        return None
    return f"this runs on later commits that also call themselves 0.1.1, but fails on the release: {refusal.message}"


@older_builds.add(
    "sender-lock-fix-assumed",
    verbatim,
    "",
    fix="Use UCCL-EP 0.1.1 or later, and state it as stack.version.",
    source="uccl PR 903 (605e8f2)",
    severity="info",
)
def check_sender_lock_fix_is_stated(job: UcclJob) -> str | None:
    """If the job would meet `sender-lock-livelock`, the scenario states `version` or `yields_in_sender_lock`."""
    stated = job.stated.stack
    if stated.version or "yields_in_sender_lock" in stated.features:
        return None
    older = replace(job, features=job.features.model_copy(update={"yields_in_sender_lock": False}))
    if not normal.check_sender_yields_its_lock.check(older):
        return None
    return (
        "the build is assumed to have PR 903, as 0.1.1 does. In an older one, this job's dispatch can livelock on a"
        " sender's lock until a timeout"
    )
