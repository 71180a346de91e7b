"""A rank's place among the others: its GPU, the symmetric buffer, and the barriers."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.distributed import Store

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.cuda_driver import Driver
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.symmetric_heap import IpcHeap, NvshmemHeap, Place
from epsim.backends.gpu.rank_messages import Abort, RunPlan, SoftwareNicSettings, Stall


class StoppedError(Exception):
    """The trial cannot go on. After a stall, every later kernel of this rank returns at once."""

    def __init__(self, *, stall: Stall | None = None, abort: Abort | None = None) -> None:
        """With neither, it was another rank that stalled."""
        super().__init__(stall or abort)
        self.stall, self.abort = stall, abort


class ProcessGroup:
    """Ranks meet on the host through `store`, which may be a file or, across hosts, TCP."""

    def __init__(self, plan: RunPlan, store: Store, *, rank: int) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that suits the driver."
            )
        self.rank = rank
        self.num_ranks = len(plan.gpus_of_ranks)
        self.device = torch.device("cuda", plan.gpus_of_ranks[rank])
        torch.cuda.set_device(self.device)
        # A site's own MPS daemon may give this process fewer SMs than the GPU has.
        self.num_sms: int = min(plan.max_sms, torch.cuda.get_device_properties(self.device).multi_processor_count)
        self.observed: list[str] = []
        self._startup = plan.startup
        self._store = store
        self._meetings = itertools.count()
        self._epochs = itertools.count(1)
        self._library = kernel_abi.KernelLibrary(plan.library)
        self._stall = torch.zeros(kernel_abi.NUM_STALL_WORDS, dtype=torch.int32, device=self.device)
        self._cancelled = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        self._qps: torch.Tensor | None = None

    def join(self) -> None:
        """Takes the steps of the library's start, and raises `StoppedError` at the first that fails."""
        startup = self._startup
        if startup.asks_for_rdma:
            self._require_rdma()
        if startup.fabric_handle != "unused":
            refusal = Driver().fabric_refusal(self.device.index)
            if refusal and startup.fabric_handle == "required":
                raise StoppedError(abort=Abort(step="fabric-handle", message=refusal))
            self.observed.append(f"{refusal}, so it fell back" if refusal else "cuMemCreate gave a fabric handle")
        place = Place(self._library, self._store, self.rank, self.num_ranks, self.device.index, self.meet)
        self._heap = NvshmemHeap(place) if startup.nvshmem else IpcHeap(place)

    def leave(self) -> None:
        self.meet()
        self._heap.close()

    @contextmanager
    def symmetric_buffer(
        self,
        size_bytes: int,
        *,
        deadline_s: float,
        p2p_groups: Sequence[int] | None = None,
        nic: SoftwareNicSettings | None = None,
    ) -> Iterator[kernel_abi.World]:
        """Zeroed on every rank. An error leaves it allocated, because freeing waits for all ranks."""
        self.meet()  # NVSHMEM's own barriers have no deadline, so enter them together.
        addresses = self._heap.allocate(size_bytes)
        p2p_groups = p2p_groups or [0] * self.num_ranks
        peers = [
            address * (island == p2p_groups[self.rank]) for address, island in zip(addresses, p2p_groups, strict=True)
        ]
        if 0 in peers:
            self._require_rdma()
        if nic and 0 in addresses:
            raise UnavailableError("The software NIC needs every rank's memory mapped, and this machine's is not.")

        regions, peer_buffers = torch.tensor([addresses, peers], dtype=torch.int64, device=self.device)
        num_blocks_left, port_free_ns = torch.zeros(2, dtype=torch.int64, device=self.device)
        world = kernel_abi.World(
            buffer=addresses[self.rank],
            peer_buffers=regions.data_ptr(),
            watchdog=kernel_abi.Watchdog(self._stall.data_ptr(), self._cancelled.data_ptr(), round(deadline_s * 1e9)),
            num_blocks_left=num_blocks_left.data_ptr(),
            rank=self.rank,
            num_ranks=self.num_ranks,
            num_sms=self.num_sms,
            has_remote_peers=0 in addresses,
        )
        self._barrier_world = kernel_abi.World.from_buffer_copy(world)  # The common start is no part of the protocol.
        world.peer_buffers, world.has_remote_peers = peer_buffers.data_ptr(), 0 in peers
        if nic and world.has_remote_peers:
            num_qps = nic.qps_per_peer * self.num_ranks
            self._qps = qps = torch.zeros(
                (num_qps, kernel_abi.QUEUE_PAIR_BYTES // 8), dtype=torch.int64, device=self.device
            )
            world.num_sms -= nic.num_sms
            world.nic = kernel_abi.SoftwareNic(
                *(tensor.data_ptr() for tensor in (qps, regions, port_free_ns)),
                region_bytes=size_bytes,
                num_regions=self.num_ranks,
                num_qps=num_qps,
                num_sms=nic.num_sms,
                latency_ns=round(nic.latency_us * 1e3),
                ns_per_byte=1 / nic.gbytes_s,
            )
        self.meet()
        yield world
        self.meet()
        self._heap.free(addresses)
        self._qps = None

    def launch(self, name: str, args: ctypes.Structure) -> None:
        self._library.launch(name, args, torch.cuda.current_stream().cuda_stream)

    def barrier(self, *, hold_s: float = 0.0, released_ns: int | None = None) -> None:
        """On the stream. It uses the first words of the buffer, and stores its end at the address `released_ns`."""
        world = self._barrier_world
        self.launch(
            "barrier", kernel_abi.BarrierArgs(world, world.buffer, next(self._epochs), round(hold_s * 1e9), released_ns)
        )

    def pause(self, time_s: float, *, ended_ns: int | None = None) -> None:
        """Holds up this rank's stream: a barrier with nobody in it."""
        alone = kernel_abi.World(watchdog=self._barrier_world.watchdog)
        self.launch("barrier", kernel_abi.BarrierArgs(alone, None, 0, round(time_s * 1e9), ended_ns))

    def stall(self) -> Stall | None:
        """Waits for this rank's kernels, and tells if one gave up."""
        return kernel_abi.read_stall(self._stall.tolist())

    def synchronize(self) -> None:
        if stall := self.stall():
            raise StoppedError(stall=stall)

    def meet(self) -> None:
        """Waits on the host until every rank is here with an idle GPU."""
        self.synchronize()
        self._gather("here")

    def stop_if_any_stalled(self) -> None:
        """A meeting that stalled ranks attend too, so that those who caused the stall get to report."""
        stall = self.stall()
        if any(self._store.get(key) == b"stalled" for key in self._gather("stalled" if stall else "here")):
            raise StoppedError(stall=stall)

    def stranded(self) -> list[tuple[int, int, int, int]]:
        """The software NIC's QPs with requests that it never heard of: peer, number, posted and rung."""
        if self._qps is None:
            return []
        counts, per_peer = (
            self._qps[:, [kernel_abi.POSTED_WORD, kernel_abi.RUNG_WORD]].tolist(),
            len(self._qps) // self.num_ranks,
        )
        return [(*divmod(qp, per_peer), posted, rung) for qp, (posted, rung) in enumerate(counts) if posted > rung]

    def cancel(self) -> None:
        """Ends every wait on the device. For another thread to call."""
        self._cancelled[0] = 1
        torch.cuda.synchronize(self.device)

    def _gather(self, word: str) -> list[str]:
        """Gives the keys of every rank's word, once all are in the store."""
        meeting = next(self._meetings)
        keys = [f"{meeting}/{rank}" for rank in range(self.num_ranks)]
        self._store.set(keys[self.rank], word)
        self._store.wait(keys)
        return keys

    def _require_rdma(self) -> None:
        if refusal := self._library.attempt("require_rdma"):
            raise StoppedError(abort=Abort(step="no-rdma", message=refusal))
