"""How DeepEP V2 configures its kernels: the rank groups, a token's layout and an SM's warps (`common/layout.cuh`)."""

from epsim._util.arrays import Ints
from epsim._util.units_and_rounding import KIB, round_up
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import connectivity

TMA_ALIGNMENT_BYTES = 32
NOTIFY_WARPS = 4
_MAX_DATA_WARPS = 28
_MBARRIER_BYTES = 32


def nvlink_teams(job: V2Job) -> Ints:
    """Returns an id per rank. Ranks with the same id are in one of NCCL's NVLink teams."""
    return connectivity.nccl_visible_groups(job, job.topology.nvlink_domain)


def domain_size(job: V2Job) -> int:
    """Returns the number of ranks in the first NVLink team."""
    return connectivity.group_sizes(nvlink_teams(job))[0]


def num_scale_up_ranks(job: V2Job) -> int:
    """Returns the number of ranks in a scale-up group. Direct mode puts all ranks in one, with or without NVLink."""
    return domain_size(job) if job.options.allow_hybrid_mode else job.workload.ep


def num_scale_out_ranks(job: V2Job) -> int:
    """Returns the number of scale-up groups. The direct kernels run if it is 1, and the hybrid kernels otherwise."""
    return job.workload.ep // num_scale_up_ranks(job)


def dispatch_slot_bytes(hidden_bytes: int, scale_bytes: int, topk: int) -> int:
    """Returns the size of a dispatched token's values, scales and metadata, each aligned for TMA."""
    return sum(round_up(part, TMA_ALIGNMENT_BYTES) for part in (hidden_bytes, scale_bytes, 12 * topk + 4))


def combine_slot_bytes(hidden: int, topk: int) -> int:
    """Returns the size of a combined token's BF16 values and metadata, each aligned for TMA."""
    return sum(round_up(part, TMA_ALIGNMENT_BYTES) for part in (2 * hidden, 8 * topk))


def dispatch_token_bytes(job: V2Job) -> int:
    return dispatch_slot_bytes(job.workload.hidden_bytes, job.workload.scale_bytes, job.workload.topk)


def combine_token_bytes(job: V2Job) -> int:
    return combine_slot_bytes(job.workload.hidden, job.workload.topk)


def dispatch_warps(job: V2Job) -> int:
    """Returns dispatch's data warps per SM. Each stages one token in the shared memory that the counts leave free."""
    counts_bytes = 4 * round_up(job.workload.ep + job.workload.experts, 128)
    free_bytes = max(job.topology.gpu.shared_memory_kib * KIB - counts_bytes, 0)
    return min(free_bytes // (dispatch_token_bytes(job) + _MBARRIER_BYTES), _MAX_DATA_WARPS)


def combine_warps(job: V2Job) -> int:
    """Returns combine's warps per SM. Each stages one token in shared memory."""
    return job.topology.gpu.shared_memory_kib * KIB // (combine_token_bytes(job) + _MBARRIER_BYTES)


def channels_per_sm(job: V2Job) -> int:
    """Returns the hybrid kernels' channels per SM. A channel is one scale-out warp and one forward warp."""
    max_channels = 8 if job.options.prefer_overlap_with_compute else 4
    return min(min(dispatch_warps(job), combine_warps(job)) // 2, max_channels)


def num_channels(job: V2Job) -> int:
    return job.options.num_sms * channels_per_sm(job)


def combine_rows(job: V2Job, num_peers: int, topk: int) -> int:
    """Returns combine's rows of slots. It has one for each peer, or for each top-k position if those are fewer."""
    return min(num_peers, topk) if job.options.allow_multiple_reduction else topk
