"""The buffers of MORI-EP, with the slot that each token has in them.

The kernels do not compare a call's tokens with `max_tokens`, so a job that may overflow a buffer gets slots in a timed
run too. The engine then finds the access that is out of bounds.
"""

from epsim._util.arrays import sequence_numbers
from epsim.libraries.mori import buffer_sizes
from epsim.libraries.mori.options_and_features import MoriJob
from epsim.libraries.shared.token_areas import TokenArea, selections_of
from epsim.protocol import Buffer, Region, World


def received_rows(job: MoriJob, world: World, name: str) -> TokenArea:
    """Returns a buffer with one row per received token. Senders take its rows from a counter on the receiver."""
    if not needs_slots(job, world):
        return TokenArea(Buffer(name))
    buffer = Buffer(name, num_slots=buffer_sizes.receive_slots(job))
    return TokenArea(buffer, sequence_numbers(job.routing.per_rank.target))


def pushed_rows(job: MoriJob, world: World, name: str) -> TokenArea:
    """Returns combine's input as a push uses it: `max_tokens` rows per sender, however small the buffer is."""
    if not needs_slots(job, world):
        return TokenArea(Buffer(name))
    shape, copies = job.workload, job.routing.per_rank
    size_bytes = buffer_sizes.receive_slots(job) * buffer_sizes.staging_slot_bytes(job)
    tokens = selections_of(copies, job.routing) // shape.topk % shape.tokens
    buffer = Buffer(name, num_slots=size_bytes // buffer_sizes.combine_token_bytes(job))
    return TokenArea(buffer, copies.target * shape.max_tokens + tokens)


def own_rows(job: MoriJob, name: str) -> Region:
    """Returns the rows that a rank's own tokens take in a buffer of `max_tokens` rows.

    Every access covers all of them, so the last row stands for the rest.
    """
    return Buffer(name, num_slots=job.workload.max_tokens)[job.workload.tokens - 1]


def needs_slots(job: MoriJob, world: World) -> bool:
    return world.checks_races or buffer_sizes.may_overflow(job) or job.options.max_total_recv_tokens > 0
