"""Checks in the `Buffer` constructor."""

from epsim.libraries.deepep_errors import host
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rules import Rules

rules = Rules[V1Job](source="DeepEP dd758ca, csrc/legacy/buffer.hpp")


@rules.add(
    "ranks-not-multiple-of-8",
    host,
    "num_ranks < NUM_MAX_NVL_PEERS or num_ranks % NUM_MAX_NVL_PEERS == 0",
    fix="Use fewer than 8 ranks, or a multiple of 8.",
)
def _(job: V1Job) -> str | None:
    """`ep` is below 8 or a multiple of 8."""
    ep = job.workload.ep
    return f"{ep} ranks do not make whole nodes of 8" if ep > 8 and ep % 8 else None
