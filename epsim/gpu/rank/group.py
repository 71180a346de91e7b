"""A rank's place among the others: its GPU, the symmetric buffer, and the barriers."""

import ctypes
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed import Store

from epsim.errors import UnavailableError
from epsim.gpu.rank import abi
from epsim.gpu.trial import Plan, Stall


class StalledError(Exception):
    """A wait on the device gave up. Every later kernel of this rank returns at once."""

    def __init__(self, stall: Stall) -> None:
        super().__init__(stall)
        self.stall = stall


class Group:
    """Ranks meet on the host through `store`, which may be a file or, across hosts, TCP."""

    def __init__(self, plan: Plan, store: Store, *, rank: int, num_ranks: int) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that suits the driver."
            )
        self.rank = rank
        self.num_ranks = num_ranks
        self.device = torch.device("cuda", plan.gpus_of_ranks[rank])
        torch.cuda.set_device(self.device)
        # A site's own MPS daemon may give this process fewer SMs than the GPU has.
        self.num_sms: int = min(plan.max_sms, torch.cuda.get_device_properties(self.device).multi_processor_count)
        self._store = store
        self._meetings = itertools.count()
        self._epochs = itertools.count(1)
        self._library = abi.Library(plan.library)
        self._stall = torch.zeros(4, dtype=torch.int32, device=self.device)
        self._cancelled = torch.zeros(1, dtype=torch.int32, pin_memory=True)

    def join(self) -> None:
        if self.rank == 0:
            unique_id = ctypes.create_string_buffer(abi.UNIQUE_ID_BYTES)
            self._library.call("make_unique_id", unique_id)
            self._store.set("unique_id", unique_id.raw)
        self._library.call("join", self._store.get("unique_id"), self.rank, self.num_ranks, self.device.index)

    def leave(self) -> None:
        self.meet()
        self._library.call("leave")

    @contextmanager
    def symmetric_buffer(self, size_bytes: int, *, deadline_s: float, map_peers: bool) -> Iterator[abi.World]:
        """Zeroed on every rank. An error leaves it allocated, because freeing waits for all ranks."""
        self.meet()  # NVSHMEM's own barriers have no deadline, so enter them together.
        addresses = (ctypes.c_void_p * self.num_ranks)()
        self._library.call("allocate", ctypes.c_size_t(size_bytes), addresses)
        peers = [(addresses[r] or 0) if map_peers or r == self.rank else 0 for r in range(self.num_ranks)]
        peer_buffers = torch.tensor(peers, dtype=torch.int64, device=self.device)
        self.meet()
        yield abi.World(
            buffer=peers[self.rank],
            peer_buffers=peer_buffers.data_ptr(),
            watchdog=abi.Watchdog(self._stall.data_ptr(), self._cancelled.data_ptr(), round(deadline_s * 1e9)),
            rank=self.rank,
            num_ranks=self.num_ranks,
            num_sms=self.num_sms,
            has_remote_peers=0 in peers,
        )
        self.meet()
        self._library.call("free", ctypes.c_void_p(peers[self.rank]))

    def launch(self, name: str, args: ctypes.Structure) -> None:
        self._library.launch(name, args, torch.cuda.current_stream().cuda_stream)

    def barrier(self, world: abi.World, *, hold_s: float = 0.0, released_ns: torch.Tensor | None = None) -> None:
        """On the stream. It uses the first words of the buffer."""
        stamp = None if released_ns is None else released_ns.data_ptr()
        args = abi.BarrierArgs(world, world.buffer, next(self._epochs), round(hold_s * 1e9), stamp)
        self.launch("barrier", args)

    def synchronize(self) -> None:
        """Waits for this rank's kernels. Raises `StalledError` if one gave up."""
        phase, expert, src_rank, seen = self._stall.tolist()
        if phase:
            raise StalledError(Stall(phase=abi.STALL_PHASES[phase], expert=expert, src_rank=src_rank, seen=seen))

    def meet(self) -> None:
        """Waits on the host until every rank is here with an idle GPU."""
        self.synchronize()
        meeting = next(self._meetings)
        self._store.set(f"{meeting}/{self.rank}", "here")
        self._store.wait([f"{meeting}/{rank}" for rank in range(self.num_ranks)])

    def cancel(self) -> None:
        """Ends every wait on the device. For another thread to call."""
        self._cancelled[0] = 1
        torch.cuda.synchronize(self.device)
