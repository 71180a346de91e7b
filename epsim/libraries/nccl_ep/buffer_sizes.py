"""The sizes of NCCL EP's messages and buffers (`LowLatencyLayout` in `include/common.hpp`, and `nccl_ep.cc`).

The group's `max_token_bytes` is taken to be that of a BF16 token, which combine needs.
"""

from epsim._util.units_and_rounding import ceil_div, round_up
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob


def buffer_bytes(job: NcclEpJob) -> int:
    """Returns the size of the group's buffers. The handle's maps and the flags of normal mode are left out."""
    if job.workload.mode == "normal":
        return _nvlink_buffer_bytes(job) + _gin_buffer_bytes(job) + job.workload.ep * routing_map_bytes(job)
    return job.options.rdma_buffer_size or low_latency_buffer_bytes(job)


def header_bytes(job: NcclEpJob) -> int:
    """Returns the size of a low-latency dispatch header: the token's index, its experts and perhaps their weights."""
    return round_up(4 + job.workload.topk * (8 if kernel_config.is_rank_major(job) else 2), 16)


def low_latency_slots(job: NcclEpJob, phase: str) -> tuple[int, int, int]:
    """Returns the number of send slots, the number of receive slots and the bytes per slot, in one of the two sets."""
    shape = job.workload
    if phase == "dispatch":
        return shape.max_tokens, shape.ep * shape.max_tokens, header_bytes(job) + 2 * shape.hidden
    num_senders = shape.ep if kernel_config.is_rank_major(job) else shape.experts
    return num_senders * shape.max_tokens, shape.topk * shape.max_tokens, 2 * shape.hidden + _scale_bytes(job)


def low_latency_buffer_bytes(job: NcclEpJob) -> int:
    """Returns the size of two sets, each of which holds the signals and either phase's slots."""
    slots = (low_latency_slots(job, phase) for phase in ("dispatch", "combine"))
    set_bytes = max((num_sent + num_received) * slot_bytes for num_sent, num_received, slot_bytes in slots)
    return 2 * (set_bytes + round_up(4 * job.workload.experts, 128))


def probability_bytes(job: NcclEpJob) -> int:
    """Returns the size of a token's probabilities in normal mode, which has one for every expert of a domain."""
    return 4 * job.workload.local_experts * kernel_config.domain_size(job)


def routing_map_bytes(job: NcclEpJob) -> int:
    """Returns the size of one rank's routing map, which has a bit per token slot and expert."""
    return job.workload.max_tokens * ceil_div(job.workload.experts, 8)


def _scale_bytes(job: NcclEpJob) -> int:
    return job.workload.hidden // 128 * 4


def _nvlink_buffer_bytes(job: NcclEpJob) -> int:
    """Returns the size of dispatch's output and combine's input."""
    return 2 * job.options.max_recv_tokens_per_rank * (2 * job.workload.hidden + probability_bytes(job))


def _gin_buffer_bytes(job: NcclEpJob) -> int:
    """Returns the size of the staged input, and of each phase's send and receive areas for the other domains."""
    shape, num_peers = job.workload, kernel_config.num_domains(job) - 1
    if not num_peers:
        return 0
    entry_bytes = 2 * shape.hidden + probability_bytes(job)
    input_bytes = shape.max_tokens * (2 * shape.hidden + 4 * shape.experts + 4)
    dispatch_bytes = shape.max_tokens * (entry_bytes + _scale_bytes(job))
    return input_bytes + 2 * num_peers * (dispatch_bytes + kernel_config.compiled_max_tokens(job) * entry_bytes)
