"""DeepEP V2's buffer sizes (`csrc/elastic/buffer.hpp`). They fit the worst case, so there are no rings."""

from epsim._util.sizes import MIB, ceil_div, round_up
from epsim.libraries.deepep_v2 import layout
from epsim.libraries.deepep_v2.settings import V2Job

ALIGNMENT_BYTES = 2 * MIB
_MAX_CHANNELS = 1280
"""Each channel's share of the tokens is rounded up, so a scale-out area has this many spare slots."""


def engram_bytes(entry_bytes: int, num_entries: int) -> int:
    return round_up(round_up(entry_bytes, layout.TMA_ALIGNMENT_BYTES) * num_entries, ALIGNMENT_BYTES)


def layout_bytes(job: V2Job, *, scale_bytes: int, topk: int) -> int:
    """The larger of dispatch's and combine's layouts, which share the buffer."""
    shape, up, out = job.workload, layout.scale_up(job), layout.scale_out(job)
    ranks, tokens, reduces = shape.ep, shape.max_tokens, job.options.allow_multiple_reduction
    copies_sent = 1 if reduces else topk

    def copies_from(peers: int) -> int:
        return min(peers, topk) if reduces else topk

    if out == 1:
        staged = int(layout.domain_size(job) < ranks)
        dispatch_slots = tokens * (ranks + staged)
        combine_slots = tokens * (copies_from(ranks) + staged * ranks * copies_sent)
    else:
        scale_out_slots = out * (tokens + _MAX_CHANNELS)
        dispatch_slots = tokens * (ranks + 1) + scale_out_slots
        combine_slots = tokens * (copies_from(up) * out + copies_from(out)) + copies_sent * scale_out_slots
    return max(
        dispatch_slots * layout.dispatch_slot_bytes(shape.hidden_bytes, scale_bytes, topk),
        combine_slots * layout.combine_slot_bytes(shape.hidden, topk),
    )


def needed_bytes(job: V2Job) -> int:
    shape = job.workload
    if shape.mode == "engram":
        return engram_bytes(shape.hidden_bytes, shape.tokens * shape.entries_per_token)
    return layout_bytes(job, scale_bytes=shape.scale_bytes, topk=shape.topk)


def size_hint(job: V2Job) -> int:
    """`get_buffer_size_hint`, which leaves room for a scale to every 32 channels."""
    shape = job.workload
    if shape.mode == "engram":
        return engram_bytes(shape.hidden_bytes, shape.max_tokens * shape.entries_per_token)
    scale_bytes = 4 * ceil_div(shape.hidden, 32) if shape.scale_bytes else 0
    return round_up(layout_bytes(job, scale_bytes=scale_bytes, topk=shape.topk), ALIGNMENT_BYTES)


def buffer_bytes(job: V2Job) -> int:
    return job.options.num_bytes
