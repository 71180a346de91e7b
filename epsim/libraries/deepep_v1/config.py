"""Which kernels a job runs, and their `Config` (`deep_ep/buffers/legacy.py`)."""

from dataclasses import dataclass
from typing import Literal

from epsim._util.sizes import round_up
from epsim.libraries.deepep_v1.settings import ChunkOptions, V1Job

PHASES = ("dispatch", "combine")
NODE_RANKS = 8
"""DeepEP never looks at hosts: a node is this many consecutive ranks."""

_RDMA_RECV = 128
# By ranks: (nvl_send, nvl_recv, rdma_send) for dispatch, then for combine.
_BOTH_VERSIONS = {
    2: ((24, 256, 6), (10, 256, 6)),
    4: ((6, 256, 6), (9, 256, 6)),
    8: ((6, 256, 6), (4, 256, 6)),
    16: ((36, 288, 20), (4, 288, 12)),
    144: ((32, 720, 12), (2, 720, 8)),
    160: ((28, 720, 12), (2, 720, 8)),
}
_V1_2_1 = _BOTH_VERSIONS | {
    24: ((8, 288, 32), (1, 288, 8)),
    32: ((32, 288, 32), (1, 288, 8)),
    64: ((20, 288, 28), (1, 288, 20)),
    128: ((20, 560, 32), (1, 560, 12)),
}
_V2_1_0 = _BOTH_VERSIONS | {
    **dict.fromkeys((24, 32, 48, 64), ((32, 288, 8), (1, 288, 8))),
    96: ((20, 480, 12), (1, 480, 8)),
    128: ((20, 560, 12), (1, 560, 8)),
}


@dataclass(frozen=True)
class Chunks:
    """In tokens: "send" is a chunk, and "recv" a ring's capacity."""

    nvl_send: int
    nvl_recv: int
    rdma_send: int
    rdma_recv: int


def path(job: V1Job) -> Literal["low_latency", "intranode", "internode", "pcie"]:
    if job.workload.mode == "low_latency":
        return "low_latency"
    if not job.options.allow_nvlink_for_normal_mode:
        return "pcie"
    return "internode" if job.workload.ep > NODE_RANKS else "intranode"


def num_channels(job: V1Job) -> int:
    return job.options.num_sms // 2


def num_rdma_ranks(job: V1Job) -> int:
    """The number of nodes, as DeepEP counts them."""
    return max(job.workload.ep // NODE_RANKS, 1)


def default_configs(job: V1Job) -> dict[int, tuple[tuple[int, int, int], tuple[int, int, int]]]:
    return _V2_1_0 if job.stack.version.major >= 2 else _V1_2_1


def stated_chunks(job: V1Job, phase: str) -> dict[str, int]:
    """The chunk options that the scenario gives for this phase."""
    names = set(ChunkOptions.model_fields)
    both, own = job.options, getattr(job.options, phase)
    return both.model_dump(include=names, exclude_none=True) | own.model_dump(exclude_none=True)


def requested_chunks(job: V1Job, phase: str) -> Chunks:
    """`Config`'s arguments. A rank count with no default borrows that of the next larger one."""
    table, stated = default_configs(job), stated_chunks(job, phase)
    ranks = min((ranks for ranks in table if ranks >= job.workload.ep), default=max(table))
    defaults = (*table[ranks][PHASES.index(phase)], _RDMA_RECV)
    return Chunks(*map(stated.get, ChunkOptions.model_fields, defaults))


def chunks(job: V1Job, phase: str) -> Chunks:
    """What the kernels get: the RDMA ring holds whole chunks."""
    asked = requested_chunks(job, phase)
    return Chunks(asked.nvl_send, asked.nvl_recv, asked.rdma_send, round_up(asked.rdma_recv, asked.rdma_send or 1))
