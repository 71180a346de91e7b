"""The checks in DeepEP 2.5's `EngramBuffer`, which holds the rewritten Engram fetch."""

from epsim.libraries.deepep_v2 import engram_batches, engram_fetch
from epsim.libraries.deepep_v2.defaults import NCCL_FOR_2_5
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared.deepep_errors import host_assert

rules = Rules[V2Job](
    "Engram fetch in 2.5",
    source="sgl-deep-ep-v25 0.1.0rc0, csrc/buffers/engram.hpp and csrc/kernels/engram/engram.hpp",
    applies=lambda job: job.workload.mode == "engram" and job.features.ring_last_batch,
)


@rules.add(
    "nccl-too-old-for-import",
    verbatim,
    "DeepEP 2.5 needs NCCL 2.32.3 or newer",
    fix="Install NCCL 2.32.3 or later.",
    source="sgl-deep-ep-v25 0.1.0rc0, prerequisites.py and csrc/kernels/comm/context.cpp",
    versions=">=2.5",
    severity="warning",
)
def check_nccl_is_2_32_3_or_later(job: V2Job) -> str | None:
    """NCCL is 2.32.3 or later."""
    if job.stack.nccl >= NCCL_FOR_2_5:
        return None
    return f"DeepEP 2.5 cannot be imported with NCCL {job.stack.nccl}, so this result is for its Engram kernels alone"


@rules.add("entry-not-multiple-of-64-bytes", host_assert, "% kNumRDMAAlignmentBytes == 0", fix="Pad the hidden size.")
def check_entry_is_multiple_of_64_bytes(job: V2Job) -> str | None:
    """An entry's values take a multiple of 64 bytes."""
    size_bytes = job.workload.hidden_bytes
    return f"an entry has {size_bytes} bytes" if size_bytes % 64 else None


def _num_queues(job: V2Job) -> int:
    return engram_batches.num_peers(job) * engram_fetch.num_contexts(job)


@rules.add(
    "too-many-engram-qps",
    host_assert,
    "num_rdma_peers * num_qps <= layout::EngramWorkspace::kNumMaxPeerContexts",
    fix="Lower num_qps.",
)
def check_rank_has_at_most_2048_qps(job: V2Job) -> str | None:
    """The number of peers times `num_qps` is at most 2048."""
    count = _num_queues(job)
    return f"the workspace has room for 2048 QPs, and not {count}" if count > 2048 else None


@rules.add(
    "too-few-engram-warps",
    host_assert,
    "num_sms * num_issue_warps_per_sm >= num_rdma_peers * num_qps",
    fix="Lower num_qps.",
)
def check_each_qp_has_a_warp(job: V2Job) -> str | None:
    """There is a posting warp for each peer on each GIN context."""
    num_warps, count = job.topology.num_sms * engram_batches.posting_warps_per_sm(job), _num_queues(job)
    return f"{num_warps} warps cannot post to {count} QPs" if count > num_warps else None
