"""The known bugs of NCCL EP."""

from epsim._util.units_and_rounding import GIB, INT32_MAX
from epsim.libraries.known_bug import KnownBugs, LogEvidence
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.buffer_sizes import low_latency_slots
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob

bugs = KnownBugs[NcclEpJob]()


@bugs.add(
    "combine-stage-not-fenced",
    "NCCL EP before 16842cd lets TMA overwrite shared memory that combine is still reading. It can silently return a"
    " wrong sum, which was seen on a GB300 at 256 tokens per rank",
    feature="fences_combine_stages",
    fixed_in="0.2.0",
    fix="Use NCCL EP 16842cd or later.",
    source="nccl-extensions 16842cd; InferenceX 843c625, experimental/CollectiveX/bench/ep_nccl.py",
)
def check_mode_is_normal(job: NcclEpJob) -> str | None:
    """The mode is not low-latency."""
    return "this is low-latency mode" if job.workload.mode == "low_latency" else None


@bugs.add(
    "rank-major-offset-overflows",
    "NCCL EP before 361aff75 computes the offsets of the rank-major combine in 32 bits. That can end in an illegal"
    " memory access, or corrupt tokens",
    feature="has_64_bit_rank_major_offsets",
    fixed_in="0.2.0",
    fix="Lower max_tokens, use the expert-major layout, or use NCCL EP 361aff75 or later.",
    source="NCCL 361aff75. The symptom is inferred, and so is that 0.2.0 has the fix",
    in_logs=LogEvidence(
        explains="illegal memory access",
        check="See whether the layout is rank-major, with ranks x max_tokens x 2 x hidden near 2 GiB or above.",
        requires={"stack.options.layout": "rank_major", "workload.mode": "low_latency"},
    ),
    inferred=True,
)
def check_rank_major_offsets_fit_int32(job: NcclEpJob) -> str | None:
    """In the rank-major layout, combine's last send slot and its last receive slot start below 2 GiB."""
    if job.workload.mode != "low_latency" or not kernel_config.is_rank_major(job):
        return None
    *num_slots, slot_bytes = low_latency_slots(job, "combine")
    last_offset = (max(num_slots) - 1) * slot_bytes
    return f"combine's slots take {last_offset / GIB:.1f} GiB" if last_offset > INT32_MAX else None
