"""What the GPU backend must know to run epsim's own kernels in a library's place.

The kernels follow DeepEP V1's protocols. A library says which start-up steps they repeat, and how they are sized.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from epsim._util.arrays import Ints
from epsim.job.job import AnyJob
from epsim.libraries.installed_fetch import HeaderWheel, InstalledFetch


@dataclass(frozen=True, kw_only=True)
class Startup:
    """How the kernels are built, and what a rank does before its first call."""

    nvshmem: str | None
    """The NVSHMEM version to build against, or None for the build that maps peers with CUDA IPC."""
    portable: bool = False
    """Whether the build keeps to the instructions of sm_80."""
    fabric_handle: Literal["unused", "tried", "required"] = "unused"
    """Whether a rank allocates memory with a fabric handle, and whether it may go on if the driver refuses."""
    asks_for_rdma: bool = False
    """Whether a rank asks for RDMA, which a build without NVSHMEM refuses."""


@dataclass(frozen=True, kw_only=True)
class RingSize:
    """The size of each ring buffer in normal mode."""

    chunk_tokens: int = 8
    capacity_tokens: int = 256


@dataclass(frozen=True, kw_only=True)
class IbgdaRequest:
    """What a library asks of NVSHMEM's IBGDA transport. In low-latency mode it asserts that it has a QP per expert."""

    env: Mapping[str, str]
    """The variables that the library exports before it starts NVSHMEM."""
    qps_per_peer: int
    checks_only_with_rdma: bool
    """Whether the library skips the assertion if no peer needs RDMA."""


@dataclass(frozen=True, kw_only=True)
class FetchPattern:
    """The gets that an Engram fetch posts through NCCL's device code."""

    peers: Ints
    """The rank that each get reads from, as ranks x gets."""
    ranks_per_peer: int
    """A rank has QPs only to the ranks that are a multiple of this away from it."""
    num_contexts: int
    """The number of GIN contexts that get any requests."""
    qp_depth: int
    gets_per_doorbell: int
    gets_per_block: int
    """The contexts take this many consecutive gets each, in turn."""
    ring_last_get: bool
    why_unsupported: str | None
    """The reason why epsim's kernel, which follows the three fields above, cannot post as the library does."""
    installed: InstalledFetch
    use_mcst: bool
    """Whether NCCL's flush posts a DUMP, which also rings the doorbell."""
    nic_handler: int
    """The value of NCCL_GIN_GDAKI_NIC_HANDLER."""
    doorbell_fix: str
    """The library's advice for gets that were posted and never rung."""


@dataclass(frozen=True, kw_only=True)
class GpuBackendSettings:
    startup: Callable[[AnyJob], Startup]
    failures: Mapping[str, str] = field(default_factory=dict)
    """The rules whose failure a GPU run can show. Each rule's id maps to the id of the finding that the run reports."""
    build_features: Collection[str] = ()
    """The features whose defaults depend on the GPU. They keep the scenario's values on another GPU."""
    runs_across_nodes: bool = False
    fault_deadline_s: float | None = None
    """The library's deadline for a wait, against which a delay is scaled. Faults are injected only if it is set."""
    why_unsupported: Callable[[AnyJob], str | None] = lambda job: None
    """Returns the reason why the kernels cannot follow one of the job's settings, if there is one."""
    why_needs_real_nics: Callable[[AnyJob], str | None] = lambda job: None
    """Returns the reason why software NICs cannot follow one of the job's settings, if there is one."""
    p2p_groups: Callable[[AnyJob], Ints] = lambda job: job.topology.node
    """Returns a number per rank. Ranks with the same number reach each other without a NIC."""
    signals_can_overtake: Callable[[AnyJob], bool] = lambda job: False
    """Returns whether the job's network may deliver a signal before the data that was posted ahead of it."""
    ring_size: Callable[[AnyJob], RingSize] = lambda job: RingSize()
    ibgda_request: Callable[[AnyJob], IbgdaRequest | None] = lambda job: None
    fetch_pattern: Callable[[AnyJob, bool], FetchPattern] | None = None
    """Takes an Engram job, and whether the real GPU orders RDMA writes."""
    header_wheels: Collection[HeaderWheel] = ()
    """The wheels from which `epsim fetch` can take the library's kernels."""
