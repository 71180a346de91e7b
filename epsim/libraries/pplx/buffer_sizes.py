"""The sizes of pplx-garden's messages and buffers, from `python/pplx_garden/kernels/p2p_all_to_all.py`."""

from epsim._util.units_and_rounding import ceil_div, round_up
from epsim.libraries.pplx.options_and_features import PplxJob

_PAGE_BYTES = 4096


def dispatch_token_bytes(job: PplxJob) -> int:
    return round_up(job.workload.hidden_bytes, 16) + round_up(job.workload.scale_bytes, 16) + 16


def combine_token_bytes(job: PplxJob) -> int:
    return round_up(2 * job.workload.hidden, 16)


def private_slots(job: PplxJob) -> int:
    """Returns the number of slots that a receive buffer reserves for each source rank."""
    shape, stated = job.workload, job.options.max_private_tokens
    if stated != "auto":
        return stated
    return int(ceil_div(shape.max_tokens * shape.topk, shape.experts) * 1.2) * ceil_div(shape.experts, shape.ep)


def num_slots(job: PplxJob) -> int:
    """Returns the slots of each buffer: the private ones, and room for the most tokens that can select one rank."""
    shape, padding = job.workload, job.options.expert_padding
    all_tokens, local_experts = shape.max_tokens * shape.ep, ceil_div(shape.experts, shape.ep)
    most_received = min(all_tokens * shape.topk + local_experts * (padding - 1), all_tokens * local_experts)
    return private_slots(job) * shape.ep + round_up(max(most_received, local_experts * padding), padding)


def buffer_bytes(job: PplxJob) -> int:
    """Returns the size of the send buffer and the receive buffer, which are equal and serve both phases."""
    return 2 * round_up(num_slots(job) * max(dispatch_token_bytes(job), combine_token_bytes(job)), _PAGE_BYTES)
