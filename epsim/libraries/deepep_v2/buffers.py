"""DeepEP V2's buffer sizes (`csrc/elastic/buffer.hpp`)."""

from epsim.libraries.deepep_v2.settings import V2Job
from epsim.libraries.sizes import MIB, round_up


def engram_bytes(entry_bytes: int, num_entries: int) -> int:
    return round_up(round_up(entry_bytes, 32) * num_entries, 2 * MIB)


def buffer_bytes(job: V2Job) -> int:
    shape = job.workload
    return engram_bytes(shape.hidden_bytes, shape.max_tokens * shape.entries_per_token)
