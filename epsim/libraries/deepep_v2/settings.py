"""DeepEP V2's arguments and upstream fixes."""

from epsim.job import Job
from epsim.schema import Count, Natural, Table


class Options(Table):
    allow_hybrid_mode: bool = True
    num_allocated_qps: Count = 129
    num_qps: Natural = 0
    """GIN contexts to use, each with a QP to every peer. 0 is all that were allocated."""


class Features(Table):
    ring_last_get: bool = False
    """PR 752: Engram holds back each QP's first get, and posts it last with a ring."""


V2Job = Job[Options, Features]
