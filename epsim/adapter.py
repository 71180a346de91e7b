"""The interface through which the GPU backend runs someone's dispatch and combine kernels.

The harness starts a process per rank, makes the inputs, checks the outputs, times the calls, keeps the deadlines and
cleans up. An adapter only sets up, dispatches, combines and closes. Importing this module needs no torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

__all__ = ["Adapter", "Dispatched", "Setup", "Tokens"]


class NvshmemNic(Protocol):
    """A software NIC, as an adapter sees it."""

    def attach_nvshmem(
        self,
        extension: Path,
        *,
        qps_per_peer: int,
        qp_depth: int,
        rank_by_pe: Sequence[int],
        unmapped_pes: Sequence[int],
    ) -> None:
        """Becomes the IBGDA transport of the loaded shared library `extension`, which has started NVSHMEM."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What an adapter is told about its rank and the job."""

    rank: int
    ep: int
    """The number of ranks. Rank r holds the experts from r * local_experts on."""
    device: torch.device
    group: torch.distributed.ProcessGroup
    """A gloo group of all ranks. It is torch's default group, so `new_group(backend="nccl")` works too."""
    mode: str
    hidden: int
    experts: int
    topk: int
    max_tokens: int
    use_fp8: bool
    cached_handle: bool
    """Whether a dispatch that gets the same `Tokens` as the one before may reuse its layout."""
    options: Mapping[str, Any]
    """The scenario's `stack.options`, with their defaults."""
    ranks_per_gpu: int
    max_sms: int
    """This rank's share of its GPU. Kernels that wait for other ranks must not take more, or those cannot start."""
    p2p_groups: Sequence[int]
    """A number per rank. Ranks with the same number store into each other's memory, and others use a NIC."""
    nic: NvshmemNic | None
    """The software NIC, if the scenario has NICs that this machine lacks."""
    barrier: Callable[[], None]
    """Waits for this rank's kernels, and then on the host for every rank that makes the present call."""

    @property
    def local_experts(self) -> int:
        return self.experts // self.ep

    def experts_of_padded_rows(self, counts: torch.Tensor, capacity: int) -> torch.Tensor:
        """Returns `Dispatched.topk_idx` for rows laid out as [local expert][capacity], given each expert's count."""
        rows, local = counts.new_ones(capacity).cumsum(0) - 1, counts.new_ones(len(counts)).cumsum(0) - 1
        experts = (self.rank * self.local_experts + local).unsqueeze(1)
        return experts.where(rows < counts.unsqueeze(1), -1).unsqueeze(2)


@dataclass(frozen=True, eq=False)
class Tokens:
    """One rank's input. All tensors are on its GPU."""

    x: torch.Tensor
    """The BF16 tokens, as [token][hidden]."""
    topk_idx: torch.Tensor
    """The experts of each token, as [token][k], with -1 for none."""
    topk_weights: torch.Tensor
    """The FP32 weights, as [token][k]."""
    fp8: tuple[torch.Tensor, torch.Tensor] | None
    """With FP8 dispatch, `x` in E4M3 and an FP32 scale per 128 channels, for kernels that do not cast by themselves."""


@dataclass(frozen=True, eq=False)
class Dispatched:
    """The rows that a rank received, in any order. `...` stands for the same one or more dimensions in each tensor.

    A function may take the place of `topk_idx` or `scales`. It is called only for a check, so it costs no time.
    """

    x: torch.Tensor
    """The rows, as [...][hidden]."""
    topk_idx: torch.Tensor | Callable[[], torch.Tensor]
    """The experts that each row is for, as [...][k]. An entry that is -1, or another rank's expert, is ignored."""
    topk_weights: torch.Tensor | None = None
    """The weights, as [...][k], if the experts are to apply them. Without them, combine must apply the weights."""
    scales: torch.Tensor | Callable[[], torch.Tensor] | None = None
    """With FP8 dispatch, the FP32 scales, as [...][hidden / 128]."""
    handle: Any = None
    """Whatever combine needs."""


class Adapter(ABC):
    """One rank's kernels. Every rank makes the same calls in the same order, on torch's current stream.

    To time a call, the harness repeats it back to back with the same arguments.
    """

    index_dtype = "int64"
    """The type of `Tokens.topk_idx`."""
    combine_tolerance = 2**-5
    """The relative error allowed in combine's sums. The default allows eight roundings to BF16."""
    note = ""
    """What ran, such as a library and its version. It becomes one of the result's evidence notes."""
    why_untimed = ""
    """If this is set, the calls are only checked, and the result gives this reason."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def dispatch(self, tokens: Tokens) -> Dispatched:
        """Sends each token to the ranks of its experts, and returns what this rank received."""

    @abstractmethod
    def combine(self, y: torch.Tensor, dispatched: Dispatched, tokens: Tokens) -> torch.Tensor:
        """Returns each token's weighted sum of its experts' results. `y` has a BF16 result per dispatched row."""

    def close(self) -> None:  # noqa: B027
        """Frees what the constructor took. The same process may then set up another adapter."""
