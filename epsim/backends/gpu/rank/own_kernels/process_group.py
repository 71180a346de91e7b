"""What epsim's own kernels need of one rank: their library, the symmetric buffer, and a barrier on the device."""

import ctypes
import functools
import itertools
from collections.abc import Sequence

import torch

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.driver_queries import DriverApi
from epsim.backends.gpu.nic.software_nic import SoftwareNic
from epsim.backends.gpu.rank import kernel_abi, rank_store
from epsim.backends.gpu.rank.own_kernels.symmetric_heap import HeapContext, IpcHeap, NvshmemHeap
from epsim.backends.gpu.rank.rank_state import RankState
from epsim.backends.gpu.rank_messages import Abort, Stall


class TrialStoppedError(Exception):
    """The trial cannot continue. After a stall, every later kernel of this rank returns at once."""

    def __init__(self, *, stall: Stall | None = None, abort: Abort | None = None) -> None:
        super().__init__(stall or abort)
        self.stall, self.abort = stall, abort


@functools.cache
def process_group(state: RankState) -> "ProcessGroup":
    """Returns the group that all of a process's trials share, since NVSHMEM is started only once."""
    return ProcessGroup(state)


class ProcessGroup:
    def __init__(self, state: RankState) -> None:
        """Runs the library's start-up steps, and raises `TrialStoppedError` at the first that fails."""
        assert state.plan.library is not None
        self.rank, self.num_ranks, self.device = state.store.rank, state.store.num_ranks, state.stream.device
        self.notes: list[str] = []
        self._state = state
        self._epochs = itertools.count(1)
        self._library = kernel_abi.KernelLibrary(state.plan.library)
        self._stall = torch.zeros(kernel_abi.NUM_STALL_WORDS, dtype=torch.int32, device=self.device)
        self._num_blocks_done = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._cancelled = torch.zeros(1, dtype=torch.int32, pin_memory=self.device.type == "cuda")
        state.watchdog.cancel_kernels = self._cancel

        startup = state.plan.startup
        if startup.asks_for_rdma:
            self._require_rdma()
        if startup.fabric_handle != "unused":
            error = DriverApi().try_fabric_handle(self.device.index)
            if error and startup.fabric_handle == "required":
                raise TrialStoppedError(abort=Abort(step="fabric-handle", message=error))
            self.notes.append(f"{error}, so it fell back" if error else "cuMemCreate gave a fabric handle")
        store = rank_store.connect(state.plan, state.folder, "heap")
        context = HeapContext(self._library, store, self.rank, self.num_ranks, self.device.index, self.host_barrier)
        self._heap = NvshmemHeap(context) if startup.nvshmem else IpcHeap(context)

    def allocate_buffer(
        self,
        size_bytes: int,
        *,
        deadline_s: float,
        p2p_groups: Sequence[int] | None = None,
        nic: SoftwareNic | None = None,
        qps_per_peer: int = 1,
    ) -> kernel_abi.RankContext:
        """Allocates a zeroed buffer on every rank, and returns the kernels' context for it."""
        self.host_barrier()  # NVSHMEM's own barriers have no deadline, so enter them together.
        self._addresses = addresses = self._heap.allocate(size_bytes)
        p2p_groups = p2p_groups or [0] * self.num_ranks
        p2p_addresses = [
            address if p2p_group == p2p_groups[self.rank] else 0
            for address, p2p_group in zip(addresses, p2p_groups, strict=True)
        ]
        if 0 in p2p_addresses:
            self._require_rdma()
        if nic and 0 in addresses:
            raise UnavailableError("The software NIC needs every rank's memory mapped, and this machine's is not.")

        self._pointers = torch.tensor([addresses, p2p_addresses], dtype=torch.int64, device=self.device)
        ctx = kernel_abi.RankContext(
            buffer=addresses[self.rank],
            peer_buffers=self._pointers[0].data_ptr(),
            watchdog=kernel_abi.Watchdog(self._stall.data_ptr(), self._cancelled.data_ptr(), round(deadline_s * 1e9)),
            num_blocks_done=self._num_blocks_done.data_ptr(),
            rank=self.rank,
            num_ranks=self.num_ranks,
            num_sms=self._state.max_sms,
            has_remote_peers=0 in addresses,
        )
        # The barrier only gives calls a common start and is not part of the protocol, so it uses every mapped peer.
        self._barrier_ctx = kernel_abi.RankContext.from_buffer_copy(ctx)
        ctx.peer_buffers, ctx.has_remote_peers = self._pointers[1].data_ptr(), 0 in p2p_addresses
        if nic and ctx.has_remote_peers:
            ctx.nic = nic.create_queues(addresses, size_bytes, qps_per_peer=qps_per_peer)
        self.host_barrier()
        return ctx

    def free_buffer(self) -> None:
        self.host_barrier()
        self._heap.free(self._addresses)

    def launch(self, name: str, args: ctypes.Structure) -> None:
        self._library.launch(name, args, self._state.stream.handle)

    def device_barrier(self, *, hold_s: float = 0.0, released_ns: int | None = None) -> None:
        """Queues a barrier of all ranks on the CUDA stream. It uses the first words of the symmetric buffer.

        The kernel first keeps the stream busy for `hold_s`. It stores its end time at the address `released_ns`.
        """
        ctx = self._barrier_ctx
        self.launch(
            "barrier", kernel_abi.BarrierArgs(ctx, ctx.buffer, next(self._epochs), round(hold_s * 1e9), released_ns)
        )

    def synchronize(self) -> None:
        """Waits for this rank's kernels, and raises `TrialStoppedError` if a wait timed out."""
        self._state.stream.synchronize()
        if stall := kernel_abi.read_stall(self._stall.tolist()):
            raise TrialStoppedError(stall=stall)

    def host_barrier(self) -> None:
        """Waits on the host until every rank has arrived and its kernels have finished."""
        self.synchronize()
        self._state.watchdog.barrier()

    def _cancel(self) -> None:
        """Ends every wait on the device. The watchdog's thread calls this."""
        self._cancelled[0] = 1
        self._state.stream.synchronize()

    def _require_rdma(self) -> None:
        if error := self._library.try_call("require_rdma"):
            raise TrialStoppedError(abort=Abort(step="no-rdma", message=error))
