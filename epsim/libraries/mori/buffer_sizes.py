"""The sizes of MORI-EP's messages, buffers and heap, as `dispatch_combine.cpp` allocates them."""

import re

from epsim._util.errors import InputError
from epsim._util.units_and_rounding import GIB, ceil_div
from epsim.libraries.mori import kernel_config
from epsim.libraries.mori.options_and_features import MoriJob

HEAP_SIZE, HEAP_MODE = "MORI_SHMEM_HEAP_SIZE", "MORI_SHMEM_MODE"
DEFAULT_HEAP_BYTES = 4 * GIB
"""The error message says that the default is 2 GB, but it has been 4 GiB since 5b0ed75."""


def _metadata_bytes(job: MoriJob) -> int:
    """Returns the size of a token's scales, expert indices, weights and source index."""
    return job.workload.scale_bytes + 8 * job.workload.topk + 4


def dispatch_token_bytes(job: MoriJob) -> int:
    return job.workload.hidden_bytes + _metadata_bytes(job)


def combine_token_bytes(job: MoriJob) -> int:
    return 2 * job.workload.hidden


def staging_slot_bytes(job: MoriJob) -> int:
    """Returns the room per token in the staging buffers and in combine's input."""
    return job.workload.hidden * job.options.max_token_type_size + _metadata_bytes(job)


def receive_slots(job: MoriJob) -> int:
    """Returns the number of tokens that a rank can receive in one dispatch."""
    shape, cap = job.workload, job.options.max_total_recv_tokens
    return shape.ep * (min(ceil_div(cap, shape.ep), shape.max_tokens) if cap else shape.max_tokens)


def may_overflow(job: MoriJob) -> bool:
    """Returns whether some routing would send a rank more tokens than it has slots."""
    return job.workload.ep * job.workload.tokens > receive_slots(job)


def symmetric_bytes(job: MoriJob) -> int:
    """Returns what one `EpDispatchCombineOp` takes from the heap, apart from its flags and alignment."""
    shape, received = job.workload, receive_slots(job)
    row_bytes = shape.hidden * job.options.max_token_type_size
    staged = (3 * kernel_config.num_nodes(job) + 1) * shape.max_tokens if kernel_config.is_internode(job) else 0
    token_bytes = (received + staged) * staging_slot_bytes(job) + (received + shape.max_tokens) * row_bytes
    # There are three arrays of weights, two of indices and two of scales.
    return token_bytes + received * (5 * 4 * shape.topk + 2 * shape.scale_bytes) + _index_map_bytes(job)


def _index_map_bytes(job: MoriJob) -> int:
    return 4 * job.workload.max_tokens * job.workload.experts


def static_heap_bytes(job: MoriJob) -> int | None:
    """Returns the size of the heap that MORI reserves at start-up, or None if it allocates memory as it needs it."""
    if job.stack.env.get(HEAP_MODE, "").lower() in ("isolation", "vmm_heap"):
        return None
    if (text := job.stack.env.get(HEAP_SIZE)) is None:
        return DEFAULT_HEAP_BYTES
    if not (match := re.fullmatch(r"([0-9]{1,18})(?:([KMG])(?:i?B)?)?", text, re.IGNORECASE)):
        raise InputError(f"stack.env.{HEAP_SIZE} = {text!r}: expected a whole number of bytes, K, M or G, such as '6G'")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def buffer_bytes(job: MoriJob) -> int:
    """Returns the size of the whole heap, used or not, and of the five large index maps outside it."""
    return max(static_heap_bytes(job) or 0, symmetric_bytes(job)) + 5 * _index_map_bytes(job)
