"""How NCCL EP groups its ranks and configures its kernels (`nccl_ep.cc`, `device/hybridep_configs.cuh`)."""

import math

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.shared import connectivity

CHUNK_TOKENS = 64
CONTEXTS_PER_SM = 2
BUILD_MAX_TOKENS = 8192


def domain_size(job: NcclEpJob) -> int:
    """Returns the size of NCCL's load-store (LSA) teams, whose ranks store directly into each other's memory.

    It is the greatest common divisor of the ranks per host, or per NVLink domain where NVLink spans hosts.
    """
    topology = job.topology
    groups = topology.nvlink_domain if topology.nvlink_spans_nodes else topology.node
    return math.gcd(*connectivity.group_sizes(connectivity.nccl_visible_groups(job, groups)))


def num_domains(job: NcclEpJob) -> int:
    return job.workload.ep // domain_size(job)


def domain_ids(job: NcclEpJob) -> Ints:
    """Returns the index of each rank's load-store team."""
    return np.arange(job.workload.ep) // domain_size(job)


def is_rank_major(job: NcclEpJob) -> bool:
    return job.options.layout == "rank_major"


def warp_groups_per_block(job: NcclEpJob) -> int:
    """Returns the number of warp groups in a low-latency block. Each group serves one expert."""
    return ceil_div(job.workload.experts, job.options.num_sms)


def compiled_max_tokens(job: NcclEpJob) -> int:
    """Returns the tokens per rank that normal mode's kernels are compiled for."""
    return job.workload.max_tokens if job.features.sized_at_run_time else BUILD_MAX_TOKENS
