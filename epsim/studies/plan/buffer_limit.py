"""Finds the largest `max_tokens` that a library's rules and the GPU's memory allow, for `epsim plan --memory`."""

from bisect import bisect_left
from typing import NamedTuple

from epsim import libraries
from epsim.formats.scenario import MAX_TOKENS
from epsim.inputs.resolve import resolve
from epsim.libraries.vendor import broken_rule
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.gpu_memory import DOES_NOT_FIT

# Libraries require a multiple of a small power of two. A search in steps of one would mistake that for the limit.
_STEP_TOKENS = 16


class BufferLimit(NamedTuple):
    """The largest `max_tokens` that works, and the size of the buffers for it."""

    max_tokens: int
    buffer_bytes: int
    finding_id: str
    """The id of the finding that rules out the next larger size. It is empty if no size is ruled out."""


def find_buffer_limit(candidate: Candidate) -> BufferLimit:
    """Returns the limit for a candidate that works. It checks only rules and sizes, and simulates nothing."""
    library = libraries.find(candidate.deployment.library)

    def check_size(max_tokens: int) -> tuple[int, str]:
        """Returns the size of the buffers, and the id of the first finding that rules it out, if any."""
        job = resolve(candidate.job.stated.override({"workload.max_tokens": max_tokens}))
        buffer_bytes = library.buffer_bytes(job)
        if fatal := broken_rule(job):
            return buffer_bytes, fatal.id
        return (
            buffer_bytes,
            DOES_NOT_FIT if buffer_bytes > candidate.memory.free_bytes + candidate.memory.buffer_bytes else "",
        )

    tokens = candidate.job.workload.tokens
    next_multiple = (tokens // _STEP_TOKENS + 1) * _STEP_TOKENS
    sizes = [tokens, *range(next_multiple, MAX_TOKENS + 1, _STEP_TOKENS)]
    first_failing = bisect_left(sizes, True, lo=1, key=lambda size: bool(check_size(size)[1]))
    largest = sizes[first_failing - 1]
    finding_id = check_size(sizes[first_failing])[1] if first_failing < len(sizes) else ""
    return BufferLimit(largest, check_size(largest)[0], finding_id)
