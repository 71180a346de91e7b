"""Which of DeepEP V1's kernels a job runs, and with what `Config` (`deep_ep/buffers/legacy.py`)."""

from dataclasses import dataclass
from typing import Literal

from epsim._util.units_and_rounding import round_up
from epsim.libraries.deepep_v1.options_and_features import ChunkOptions, V1Job
from epsim.libraries.deepep_v1.upstream_history import includes_73b6ea4

PHASES = ("dispatch", "combine")
RANKS_PER_NODE = 8
"""DeepEP treats this many consecutive ranks as a node, whichever hosts they are on."""

_DEFAULT_RDMA_RECV = 128
# Each EP size maps to (nvl_send, nvl_recv, rdma_send) for dispatch, and then for combine.
_COMMON_CONFIGS = {
    2: ((24, 256, 6), (10, 256, 6)),
    4: ((6, 256, 6), (9, 256, 6)),
    8: ((6, 256, 6), (4, 256, 6)),
    16: ((36, 288, 20), (4, 288, 12)),
    144: ((32, 720, 12), (2, 720, 8)),
    160: ((28, 720, 12), (2, 720, 8)),
}
_CONFIGS_1_2_1 = _COMMON_CONFIGS | {
    24: ((8, 288, 32), (1, 288, 8)),
    32: ((32, 288, 32), (1, 288, 8)),
    64: ((20, 288, 28), (1, 288, 20)),
    128: ((20, 560, 32), (1, 560, 12)),
}
_CONFIGS_2_1_0 = _COMMON_CONFIGS | {
    **dict.fromkeys((24, 32, 48, 64), ((32, 288, 8), (1, 288, 8))),
    96: ((20, 480, 12), (1, 480, 8)),
    128: ((20, 560, 12), (1, 560, 8)),
}


@dataclass(frozen=True)
class ChunkConfig:
    """The chunk sizes of DeepEP's `Config`, in tokens.

    A `send` is a chunk, and a `recv` is a ring buffer's capacity.
    """

    nvl_send: int
    nvl_recv: int
    rdma_send: int
    rdma_recv: int


def kernel_path(job: V1Job) -> Literal["low_latency", "intranode", "internode", "pcie"]:
    """Returns which set of kernels the job runs."""
    if job.workload.mode == "low_latency":
        return "low_latency"
    if not job.options.allow_nvlink_for_normal_mode:
        return "pcie"
    return "internode" if job.workload.ep > RANKS_PER_NODE else "intranode"


def num_channels(job: V1Job) -> int:
    """Returns the number of channels in normal mode, each of which takes two SMs."""
    return job.options.num_sms // 2


def num_rdma_ranks(job: V1Job) -> int:
    """Returns the number of nodes, as DeepEP counts them."""
    return max(job.workload.ep // RANKS_PER_NODE, 1)


def default_configs(job: V1Job) -> dict[int, tuple[tuple[int, int, int], tuple[int, int, int]]]:
    """Returns this version's default chunk sizes by EP size."""
    return _CONFIGS_2_1_0 if includes_73b6ea4(job) else _CONFIGS_1_2_1


def stated_chunks(job: V1Job, phase: str) -> dict[str, int]:
    """Returns the chunk options that the scenario sets for this phase."""
    names = set(ChunkOptions.model_fields)
    for_both_phases, for_this_phase = job.options, getattr(job.options, phase)
    return for_both_phases.model_dump(include=names, exclude_none=True) | for_this_phase.model_dump(exclude_none=True)


def requested_chunks(job: V1Job, phase: str) -> ChunkConfig:
    """Returns the arguments of `Config`. An EP size with no default takes that of the next larger EP size."""
    table, stated = default_configs(job), stated_chunks(job, phase)
    ranks = min((ranks for ranks in table if ranks >= job.workload.ep), default=max(table))
    defaults = (*table[ranks][PHASES.index(phase)], _DEFAULT_RDMA_RECV)
    return ChunkConfig(*map(stated.get, ChunkOptions.model_fields, defaults))


def chunk_config(job: V1Job, phase: str) -> ChunkConfig:
    """Returns the chunk sizes that the kernels use, in which the RDMA ring buffer is rounded up to whole chunks."""
    requested = requested_chunks(job, phase)
    return ChunkConfig(
        requested.nvl_send,
        requested.nvl_recv,
        requested.rdma_send,
        round_up(requested.rdma_recv, requested.rdma_send or 1),
    )
