"""One rank's view of the group: its GPU, the symmetric buffer, and the barriers on the host and on the device."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.distributed import Store

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.driver_queries import DriverApi
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.symmetric_heap import HeapContext, IpcHeap, NvshmemHeap
from epsim.backends.gpu.rank_messages import Abort, RunPlan, SoftwareNicSettings, Stall


class TrialStoppedError(Exception):
    """The trial cannot continue. After a stall, every later kernel of this rank returns at once."""

    def __init__(self, *, stall: Stall | None = None, abort: Abort | None = None) -> None:
        """If neither `stall` nor `abort` is given, another rank stalled."""
        super().__init__(stall or abort)
        self.stall, self.abort = stall, abort


class ProcessGroup:
    """The ranks of one run. They synchronize on the host through `store`, which is a file or, across hosts, TCP."""

    def __init__(self, plan: RunPlan, store: Store, *, rank: int) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that matches the driver."
            )
        self.rank = rank
        self.num_ranks = len(plan.gpu_by_rank)
        self.device = torch.device("cuda", plan.gpu_by_rank[rank])
        torch.cuda.set_device(self.device)
        # A site's own MPS daemon may give this process fewer SMs than the GPU has.
        self.num_sms: int = min(plan.max_sms, torch.cuda.get_device_properties(self.device).multi_processor_count)
        self.observed: list[str] = []
        self._startup = plan.startup
        self._store = store
        self._host_barrier_ids = itertools.count()
        self._epochs = itertools.count(1)
        self._library = kernel_abi.KernelLibrary(plan.library)
        self._stall = torch.zeros(kernel_abi.NUM_STALL_WORDS, dtype=torch.int32, device=self.device)
        self._cancelled = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        self._qps: torch.Tensor | None = None

    def initialize(self) -> None:
        """Runs the library's start-up steps, and raises `TrialStoppedError` at the first that fails."""
        startup = self._startup
        if startup.asks_for_rdma:
            self._require_rdma()
        if startup.fabric_handle != "unused":
            error = DriverApi().try_fabric_handle(self.device.index)
            if error and startup.fabric_handle == "required":
                raise TrialStoppedError(abort=Abort(step="fabric-handle", message=error))
            self.observed.append(f"{error}, so it fell back" if error else "cuMemCreate gave a fabric handle")
        context = HeapContext(
            self._library, self._store, self.rank, self.num_ranks, self.device.index, self.host_barrier
        )
        self._heap = NvshmemHeap(context) if startup.nvshmem else IpcHeap(context)

    def shutdown(self) -> None:
        self.host_barrier()
        self._heap.close()

    @contextmanager
    def symmetric_buffer(
        self,
        size_bytes: int,
        *,
        deadline_s: float,
        p2p_groups: Sequence[int] | None = None,
        nic: SoftwareNicSettings | None = None,
    ) -> Iterator[kernel_abi.RankContext]:
        """Allocates a zeroed buffer on every rank, and yields the kernels' context for it.

        An error leaves the buffer allocated, because freeing it waits for all ranks.
        """
        self.host_barrier()  # NVSHMEM's own barriers have no deadline, so enter them together.
        addresses = self._heap.allocate(size_bytes)
        p2p_groups = p2p_groups or [0] * self.num_ranks
        p2p_addresses = [
            address if p2p_group == p2p_groups[self.rank] else 0
            for address, p2p_group in zip(addresses, p2p_groups, strict=True)
        ]
        if 0 in p2p_addresses:
            self._require_rdma()
        if nic and 0 in addresses:
            raise UnavailableError("The software NIC needs every rank's memory mapped, and this machine's is not.")

        regions, peer_buffers = torch.tensor([addresses, p2p_addresses], dtype=torch.int64, device=self.device)
        num_blocks_done, port_free_ns = torch.zeros(2, dtype=torch.int64, device=self.device)
        ctx = kernel_abi.RankContext(
            buffer=addresses[self.rank],
            peer_buffers=regions.data_ptr(),
            watchdog=kernel_abi.Watchdog(self._stall.data_ptr(), self._cancelled.data_ptr(), round(deadline_s * 1e9)),
            num_blocks_done=num_blocks_done.data_ptr(),
            rank=self.rank,
            num_ranks=self.num_ranks,
            num_sms=self.num_sms,
            has_remote_peers=0 in addresses,
        )
        # The barrier only gives calls a common start and is not part of the protocol, so it uses every mapped peer.
        self._barrier_ctx = kernel_abi.RankContext.from_buffer_copy(ctx)
        ctx.peer_buffers, ctx.has_remote_peers = peer_buffers.data_ptr(), 0 in p2p_addresses
        if nic and ctx.has_remote_peers:
            num_qps = nic.qps_per_peer * self.num_ranks
            self._qps = qps = torch.zeros(
                (num_qps, kernel_abi.QUEUE_PAIR_BYTES // 8), dtype=torch.int64, device=self.device
            )
            ctx.num_sms -= nic.num_sms
            ctx.nic = kernel_abi.SoftwareNic(
                *(tensor.data_ptr() for tensor in (qps, regions, port_free_ns)),
                region_bytes=size_bytes,
                num_regions=self.num_ranks,
                num_qps=num_qps,
                num_sms=nic.num_sms,
                latency_ns=round(nic.latency_us * 1e3),
                ns_per_byte=1 / nic.gbytes_s,
            )
        self.host_barrier()
        yield ctx
        self.host_barrier()
        self._heap.free(addresses)
        self._qps = None

    def launch(self, name: str, args: ctypes.Structure) -> None:
        self._library.launch(name, args, torch.cuda.current_stream().cuda_stream)

    def device_barrier(self, *, hold_s: float = 0.0, released_ns: int | None = None) -> None:
        """Queues a barrier of all ranks on the CUDA stream. It uses the first words of the symmetric buffer.

        The kernel first keeps the stream busy for `hold_s`. It stores its end time at the address `released_ns`.
        """
        ctx = self._barrier_ctx
        self.launch(
            "barrier", kernel_abi.BarrierArgs(ctx, ctx.buffer, next(self._epochs), round(hold_s * 1e9), released_ns)
        )

    def delay_stream(self, time_s: float, *, ended_ns: int | None = None) -> None:
        """Keeps this rank's CUDA stream busy for `time_s`, with a barrier kernel that has no ranks to wait for."""
        no_ranks = kernel_abi.RankContext(watchdog=self._barrier_ctx.watchdog)
        self.launch("barrier", kernel_abi.BarrierArgs(no_ranks, None, 0, round(time_s * 1e9), ended_ns))

    def read_stall(self) -> Stall | None:
        """Waits for this rank's kernels, and returns the wait that timed out, if one did."""
        return kernel_abi.read_stall(self._stall.tolist())

    def synchronize(self) -> None:
        """Waits for this rank's kernels, and raises `TrialStoppedError` if a wait timed out."""
        if stall := self.read_stall():
            raise TrialStoppedError(stall=stall)

    def host_barrier(self) -> None:
        """Waits on the host until every rank has arrived and its kernels have finished."""
        self.synchronize()
        self._exchange_status("here")

    def stop_if_any_stalled(self) -> None:
        """Waits for all ranks, and raises `TrialStoppedError` if any stalled.

        Stalled ranks take part too, so that the ranks that caused the stall get to report.
        """
        stall = self.read_stall()
        if any(self._store.get(key) == b"stalled" for key in self._exchange_status("stalled" if stall else "here")):
            raise TrialStoppedError(stall=stall)

    def unrung_qps(self) -> list[tuple[int, int, int, int]]:
        """Returns (peer, QP number, posted, rung) for each software NIC QP with requests that no doorbell covers."""
        if self._qps is None:
            return []
        counts = self._qps[:, [kernel_abi.POSTED_WORD, kernel_abi.RUNG_WORD]].tolist()
        qps_per_peer = len(self._qps) // self.num_ranks
        return [(*divmod(qp, qps_per_peer), posted, rung) for qp, (posted, rung) in enumerate(counts) if posted > rung]

    def cancel(self) -> None:
        """Ends every wait on the device. It is meant to be called from another thread."""
        self._cancelled[0] = 1
        torch.cuda.synchronize(self.device)

    def _exchange_status(self, status: str) -> list[str]:
        """Stores this rank's status, waits for that of every rank, and returns their keys."""
        barrier_id = next(self._host_barrier_ids)
        keys = [f"{barrier_id}/{rank}" for rank in range(self.num_ranks)]
        self._store.set(keys[self.rank], status)
        self._store.wait(keys)
        return keys

    def _require_rdma(self) -> None:
        if error := self._library.try_call("require_rdma"):
            raise TrialStoppedError(abort=Abort(step="no-rdma", message=error))
