"""The known bugs of NCCL's collectives."""

from epsim.job.job import AnyJob
from epsim.libraries.known_bug import KnownBugs, LogEvidence, VersionKey
from epsim.libraries.shared import nccl_transport

VERSION_KEYS: tuple[VersionKey, ...] = ("version", "nccl")
"""Either key may name the NCCL in use."""
WATCHDOG_LINE = "Watchdog caught collective operation timeout"
_LARGE_SCALE_RANKS = 64
"""The release note says only "at large scale", so this bound is a guess."""

bugs = KnownBugs[AnyJob](version_keys=VERSION_KEYS)


@bugs.add(
    "hang-without-gpudirect",
    "NCCL before 2.29.2 can hang on GB200 and GB300 with ConnectX-8 when GPUDirect RDMA is off",
    feature="has_host_staging_fix",
    fixed_in="2.29.2",
    fix="Use NCCL 2.29.2 or later, or turn GPUDirect RDMA on.",
    source="NCCL ebd1e929, the release notes of 2.29.2",
    in_logs=LogEvidence(
        explains=WATCHDOG_LINE,
        check="See whether the GPU is a GB200 or GB300, and whether NCCL_DEBUG=INFO shows 'via NET' without GDRDMA.",
    ),
)
def check_grace_with_cx8_has_gpudirect(job: AnyJob) -> str | None:
    """A GB200 or GB300 with ConnectX-8 has GPUDirect RDMA on."""
    is_affected = job.topology.hosts.data_direct and any(name in job.topology.gpu.name for name in ("GB200", "GB300"))
    if not (is_affected and nccl_transport.uses_rdma_without_gpudirect(job)):
        return None
    return "the network traffic passes through host memory"


@bugs.add(
    "proxy-hang-at-scale",
    "NCCL before 2.28.9 hands operations between its main thread and its proxy thread without ordering them. That can"
    " hang a large job",
    feature="has_proxy_ordering_fix",
    fixed_in="2.28.9",
    fix="Use NCCL 2.29.3 or later.",
    source="NCCL dbc86fd0, the release notes of 2.28.9. They give no size, so the bound is a guess",
    in_logs=LogEvidence(
        explains=WATCHDOG_LINE,
        check="See whether every rank entered the same collective, and whether the hang comes at a random step.",
        requires={"workload.ep": f">={_LARGE_SCALE_RANKS}"},
    ),
    inferred=True,
)
def check_network_has_under_64_ranks(job: AnyJob) -> str | None:
    """A job that uses the network has fewer than 64 ranks."""
    ep = job.workload.ep
    return f"{ep} ranks use the network" if ep >= _LARGE_SCALE_RANKS and nccl_transport.crosses_network(job) else None


@bugs.add(
    "proxy-hang-on-arm",
    "NCCL 2.28.9 to 2.29.2 does not retry a compare-and-swap that fails spuriously in its proxy thread. That can hang"
    " on an ARM CPU if NCCL was compiled by a gcc before 10",
    feature="has_arm_proxy_fix",
    introduced_in="2.28.9",
    fixed_in="2.29.3",
    fix="Use NCCL 2.29.3 or later.",
    source="the release notes of NCCL 2.29.3; dbc86fd0, src/proxy.cc",
    in_logs=LogEvidence(explains=WATCHDOG_LINE, check="See whether uname -m prints aarch64."),
)
def check_grace_needs_no_network(job: AnyJob) -> str | None:
    """A job on Grace CPUs does not use the network."""
    is_affected = nccl_transport.has_grace_cpu(job) and nccl_transport.crosses_network(job)
    return "hosts with Grace CPUs use the network" if is_affected else None
