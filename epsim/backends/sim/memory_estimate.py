"""Estimates the memory that a timed run needs, for the advice when it runs out. `benchmarks/growth.py` checks it."""

from typing import NamedTuple

from epsim.job.job import AnyJob


class _Bytes(NamedTuple):
    """The bytes that a mode's more demanding libraries need, and those that each further call adds."""

    per_selection: int
    per_selection_and_call: int
    per_pair: int
    per_pair_and_call: int
    per_rank_and_expert: int = 0


_BYTES_BY_MODE = {
    "normal": _Bytes(6, 0, 1000, 300),
    "low_latency": _Bytes(140, 12, 700, 50, per_rank_and_expert=300),
    "engram": _Bytes(110, 40, 3000, 0),
}


def estimate_memory(job: AnyJob) -> dict[str, int]:
    """Returns the parts of the memory in bytes, by the keys of `[workload]` that each grows with."""
    shape, costs = job.workload, _BYTES_BY_MODE[job.workload.mode]
    selections = shape.ep * shape.tokens * (shape.topk or shape.entries_per_token)
    keys = "entries_per_token, tokens or ep" if shape.entries_per_token else "tokens, topk or ep"
    further_calls = max(len(job.stated.workload.calls or ()) - (1 if shape.entries_per_token else 2), 0)
    return {
        keys: selections * costs.per_selection,
        f"calls, {keys}": further_calls * selections * costs.per_selection_and_call,
        "ep": shape.ep**2 * costs.per_pair,
        "calls or ep": further_calls * shape.ep**2 * costs.per_pair_and_call,
        "experts or ep": shape.ep * shape.experts * costs.per_rank_and_expert,
    }


def describe_lack_of_memory(job: AnyJob) -> str:
    shape, parts = job.workload, estimate_memory(job)
    size_gb = sum(parts.values()) / 1e9
    size = f"about {size_gb:.1f} GB" if size_gb >= 0.1 else "under 0.1 GB"
    if job.stated.uses_schedules:
        size += " in a timed run, and far more under a schedule"
    return (
        f"this machine has too little memory to simulate {shape.ep} ranks of {shape.tokens} tokens, which takes {size};"
        f" lower workload.{max(parts, key=parts.__getitem__)}"
    )
