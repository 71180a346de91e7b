"""DeepEP V2's buffer sizes (`csrc/elastic/buffer.hpp`). They fit the worst case, so there are no ring buffers."""

from functools import partial

from epsim._util.units_and_rounding import MIB, ceil_div, round_up
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.options_and_features import V2Job

ALIGNMENT_BYTES = 2 * MIB
_MAX_CHANNELS = 1280
"""Each channel's share of the tokens is rounded up, so a scale-out area has this many spare slots."""


def engram_bytes(entry_bytes: int, num_entries: int) -> int:
    """Returns the size of a buffer for `num_entries` Engram entries."""
    return round_up(round_up(entry_bytes, kernel_config.TMA_ALIGNMENT_BYTES) * num_entries, ALIGNMENT_BYTES)


def layout_bytes(job: V2Job, *, scale_bytes: int, topk: int) -> int:
    """Returns the size of the larger of dispatch's and combine's layouts, which share the buffer."""
    shape = job.workload
    num_scale_up_ranks, num_scale_out_ranks = (
        kernel_config.num_scale_up_ranks(job),
        kernel_config.num_scale_out_ranks(job),
    )
    num_ranks, tokens, reduces = shape.ep, shape.max_tokens, job.options.allow_multiple_reduction
    copies_sent, rows_for = 1 if reduces else topk, partial(kernel_config.combine_rows, job, topk=topk)
    if num_scale_out_ranks == 1:
        num_staging_areas = 1 if kernel_config.domain_size(job) < num_ranks else 0
        dispatch_slots = tokens * (num_ranks + num_staging_areas)
        combine_slots = tokens * (rows_for(num_ranks) + num_staging_areas * num_ranks * copies_sent)
    else:
        scale_out_slots = num_scale_out_ranks * (tokens + _MAX_CHANNELS)
        dispatch_slots = tokens * (num_ranks + 1) + scale_out_slots
        slots_per_token = rows_for(num_scale_up_ranks) * num_scale_out_ranks + rows_for(num_scale_out_ranks)
        combine_slots = tokens * slots_per_token + copies_sent * scale_out_slots
    return max(
        dispatch_slots * kernel_config.dispatch_slot_bytes(shape.hidden_bytes, scale_bytes, topk),
        combine_slots * kernel_config.combine_slot_bytes(shape.hidden, topk),
    )


def needed_bytes(job: V2Job) -> int:
    """Returns the buffer size that this job's calls check for."""
    shape = job.workload
    if shape.mode == "engram":
        return engram_bytes(shape.hidden_bytes, shape.tokens * shape.entries_per_token)
    return layout_bytes(job, scale_bytes=shape.scale_bytes, topk=shape.topk)


def size_hint_bytes(job: V2Job) -> int:
    """Returns `get_buffer_size_hint`, which leaves room for one FP8 scale per 32 hidden values."""
    shape = job.workload
    if shape.mode == "engram":
        return engram_bytes(shape.hidden_bytes, shape.max_tokens * shape.entries_per_token)
    scale_bytes = 4 * ceil_div(shape.hidden, 32) if shape.scale_bytes else 0
    return round_up(layout_bytes(job, scale_bytes=scale_bytes, topk=shape.topk), ALIGNMENT_BYTES)


def buffer_bytes(job: V2Job) -> int:
    return job.options.num_bytes
