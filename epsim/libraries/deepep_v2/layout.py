"""How DeepEP V2 divides its ranks, and lays out a token and an SM's warps (`common/layout.cuh`)."""

from epsim._util.arrays import Ints
from epsim._util.sizes import KIB, round_up
from epsim.libraries.deepep_v2.settings import V2Job
from epsim.libraries.shared import connectivity

TMA_ALIGNMENT_BYTES = 32
NOTIFY_WARPS = 4
_MAX_DATA_WARPS = 28
_MBARRIER_BYTES = 32


def nvlink_teams(job: V2Job) -> Ints:
    """Equal for the ranks of one of NCCL's NVLink teams."""
    return connectivity.nccl_visible_groups(job, job.topology.nvlink_domain)


def domain_size(job: V2Job) -> int:
    return connectivity.group_sizes(nvlink_teams(job))[0]


def scale_up(job: V2Job) -> int:
    """Direct mode takes all ranks for one group, whether NVLink joins them or not."""
    return domain_size(job) if job.options.allow_hybrid_mode else job.workload.ep


def scale_out(job: V2Job) -> int:
    """1 selects the direct kernels."""
    return job.workload.ep // scale_up(job)


def dispatch_slot_bytes(hidden_bytes: int, scale_bytes: int, topk: int) -> int:
    return sum(round_up(part, TMA_ALIGNMENT_BYTES) for part in (hidden_bytes, scale_bytes, 12 * topk + 4))


def combine_slot_bytes(hidden: int, topk: int) -> int:
    return sum(round_up(part, TMA_ALIGNMENT_BYTES) for part in (2 * hidden, 8 * topk))


def dispatch_token_bytes(job: V2Job) -> int:
    return dispatch_slot_bytes(job.workload.hidden_bytes, job.workload.scale_bytes, job.workload.topk)


def combine_token_bytes(job: V2Job) -> int:
    return combine_slot_bytes(job.workload.hidden, job.workload.topk)


def dispatch_warps(job: V2Job) -> int:
    """Each stages one token in the shared memory that the counts leave."""
    counts = 4 * round_up(job.workload.ep + job.workload.experts, 128)
    room = max(job.topology.gpu.shared_memory_kib * KIB - counts, 0)
    return min(room // (dispatch_token_bytes(job) + _MBARRIER_BYTES), _MAX_DATA_WARPS)


def combine_warps(job: V2Job) -> int:
    return job.topology.gpu.shared_memory_kib * KIB // (combine_token_bytes(job) + _MBARRIER_BYTES)


def channels_per_sm(job: V2Job) -> int:
    """A hybrid channel is a scale-out warp and a forward warp."""
    most = 8 if job.options.prefer_overlap_with_compute else 4
    return min(min(dispatch_warps(job), combine_warps(job)) // 2, most)
