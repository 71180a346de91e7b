"""DeepEP V1's arguments and build switches."""

from epsim.job import Job
from epsim.schema import Count, Natural, Table


class Options(Table):
    num_qps_per_rank: Count = 24
    num_rdma_bytes: Natural = 0
    allow_nvlink_for_low_latency_mode: bool = True
    allow_mnnvl: bool = False


class Features(Table):
    skip_qp_check_without_rdma: bool = False
    """PR 695: the QP count is checked only if some peer has no P2P mapping."""
    follows_qp_table_layout: bool = False
    """29d31c0 and PR 696: the QP table is indexed as the NVSHMEM in use fills it."""
    low_latency_timeout: bool = True
    """c475ec6: low-latency waits end after 2e11 cycles."""


V1Job = Job[Options, Features]
