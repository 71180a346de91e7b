"""The known bugs of DeepEP V1, and of the NVSHMEM under it."""

from epsim._util.units_and_rounding import GIB, INT32_MAX
from epsim.libraries.deepep_v1.kernel_config import PHASES, chunk_config, kernel_path, num_channels
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.upstream_history import includes_73b6ea4
from epsim.libraries.known_bug import KnownBugs, LogEvidence
from epsim.libraries.shared import nvshmem

nvshmem_bugs = KnownBugs[V1Job]("Known bugs of NVSHMEM", version_keys=("nvshmem",))
bugs = KnownBugs[V1Job]()


@nvshmem_bugs.add(
    "nvshmem-ah-uninitialised",
    "NVSHMEM before 3.5.19 creates an address handle from an uninitialised ibv_ah_attr. Newer Linux kernels can reject"
    " it, and NVSHMEM then fails to start",
    feature="nvshmem_clears_ah_attr",
    fixed_in="3.5.19",
    line="Unable to create ah.",
    fix="Patch NVSHMEM to zero ah_attr in ibgda.cpp. NVSHMEM 3.5.19 has the fix, but needs a DeepEP with"
    " follows_qp_table_layout.",
    source="llm-d PR 407; NVSHMEM v3.4.5-0, ibgda.cpp",
)
def check_ibgda_avoids_roce(job: V1Job) -> str | None:
    """IBGDA does not start on RoCE."""
    starts_nvshmem = kernel_path(job) != "intranode" and job.features.built_with_nvshmem and job.workload.ep > 1
    starts_ibgda = starts_nvshmem and not job.features.efa_patch and nvshmem.has_ibgda(job)
    return "IBGDA starts on RoCE" if starts_ibgda and job.topology.network_name == "roce" else None


@bugs.add(
    "combine-stage-not-fenced",
    "DeepEP before d4f41e4 lets TMA overwrite shared memory that low-latency combine is still reading. That can"
    " silently corrupt the sums",
    feature="fences_combine_stages",
    fixed_in="2.1.0",
    fix="Use DeepEP d4f41e4 or later.",
    source="DeepEP issue 621 and PR 642. The errors were seen on a GB200, and 256 tokens are not proven to be safe",
)
def check_low_latency_batch_is_at_most_256(job: V1Job) -> str | None:
    """Low-latency mode has at most 256 tokens per rank, above which the errors were seen."""
    shape = job.workload
    return f"a rank has {shape.tokens} tokens" if shape.mode == "low_latency" and shape.tokens > 256 else None


@bugs.add(
    "buffer-offset-overflows",
    "DeepEP before 4623c67 computes offsets into such a buffer in 32 bits, without a check. That can end in an illegal"
    " memory access, or corrupt tokens",
    feature="has_64_bit_offsets",
    fixed_in="2.0.0",
    fix="Lower num_sms, the ring sizes or max_tokens. DeepEP 4623c67 allows larger rings, and refuses 32 GiB.",
    source="DeepEP PR 454 (4623c67). The trigger and the symptom are inferred from its changes",
    in_logs=LogEvidence(
        explains="illegal memory access",
        check="See whether num_nvl_bytes is above 2 GiB, or num_rdma_bytes is 32 GiB or more.",
    ),
    inferred=True,
)
def check_buffer_offsets_fit_int32(job: V1Job) -> str | None:
    """The tokens in the intranode rings take less than 2 GiB, and the low-latency buffer less than 32 GiB."""
    shape, path = job.workload, kernel_path(job)
    if includes_73b6ea4(job):
        return None
    if path == "low_latency" and job.options.num_rdma_bytes // 16 >= INT32_MAX:
        return f"the low-latency buffer has {job.options.num_rdma_bytes / GIB:.1f} GiB"
    for phase in PHASES if path == "intranode" else ():
        token_bytes = shape.hidden_bytes if phase == "dispatch" else 2 * shape.hidden
        if (size_bytes := num_channels(job) * shape.ep * chunk_config(job, phase).nvl_recv * token_bytes) > INT32_MAX:
            return f"the tokens in {phase}'s NVLink rings take {size_bytes / GIB:.1f} GiB"
    return None
