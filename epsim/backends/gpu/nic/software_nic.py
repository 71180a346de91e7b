"""One rank's software NIC: a host thread that executes the RDMA requests which kernels post. See `kernels/nic/`."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_double, c_int, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.nic.loaded_symbols import symbol_addresses
from epsim.backends.gpu.nic.settings_and_counters import NicFaults, QpCounters, SoftwareNicSettings
from epsim.backends.gpu.rank.kernel_abi import KernelLibrary, SendQueues

NVSHMEM_SYMBOLS = ("nvshmemi_ibgda_device_state_d", "nvshmemi_device_state_d")

# These mirror the structs of the same names in kernels/nic/queue_server.h.
_REQUEST_RECORD = np.dtype([("peer", "i4"), ("qp", "i4"), ("kind", "i4"), ("size_bytes", "u4")])
_QP_STATUS = np.dtype([(name, "i8") for name in ("peer", "qp", "posted", "rung", "completed", "overruns")])


class RequestKind(IntEnum):
    """The values of `kind` in `SoftwareNic.take_requests`."""

    PUT = 0
    GET = 1
    SIGNAL = 2
    """An atomic or an inline write."""
    NO_DATA = 3
    """A DUMP or a NOP."""


def payload_bytes_by_peer(requests: NDArray[np.void], num_ranks: int) -> list[int]:
    """Returns the bytes that the puts and gets among `requests` moved to or from each rank."""
    payloads = requests[np.isin(requests["kind"], (RequestKind.PUT, RequestKind.GET))]
    return [int(payloads["size_bytes"][payloads["peer"] == peer].sum(dtype=np.int64)) for peer in range(num_ranks)]


class SoftwareNic:
    """Serves one set of queues at a time, on the CUDA device that is current when they are created.

    The methods that create queues start the thread, and raise `RuntimeError` if they cannot. The methods that report
    make no CUDA call, so they work from any thread, after a kernel has trapped, and after `close`.
    """

    def __init__(self, library: Path, settings: SoftwareNicSettings) -> None:
        """`library` comes from `compile_kernels.build_nic`."""
        self._library = KernelLibrary(library)
        self._handle = c_void_p()
        pacing = c_double(settings.gbytes_s), c_double(settings.latency_us)
        self._library.call("nic_create", *pacing, c_uint64(settings.seed), byref(self._handle))
        weakref.finalize(self, self._library.call, "nic_destroy", self._handle)

    def create_queues(
        self, regions: Sequence[int], region_bytes: int, *, qps_per_peer: int, qp_depth: int = 1024
    ) -> SendQueues:
        """Creates the queues of epsim's own kernels, for `RankContext.nic`.

        `regions` holds the address of each rank's buffer in this process. A memory key is a rank, and an address is an
        offset into that rank's region. QPs are ordered [peer][QP].
        """
        queues = SendQueues()
        self._call("create_queues", *_regions(regions, region_bytes), qps_per_peer, qp_depth, byref(queues))
        return queues

    def create_gdaki_queues(
        self,
        regions: Sequence[int],
        region_bytes: int,
        *,
        qps_per_peer: int,
        qp_depth: int = 1024,
        cpu_proxy: bool,
        posted_address: int,
        posted_stride_bytes: int,
    ) -> SendQueues:
        """Creates queues for NCCL's GDAKI device code, with a ring of completions per QP.

        Keys and addresses are as in `create_queues`, but QPs are ordered [QP][peer], as NCCL orders its contexts. With
        `cpu_proxy`, a doorbell is a plain 64-bit count. `posted_address` is the device address of the first QP's
        `sq_rsvd_index`. Those counters must be zero already, and must stay allocated until `close`.
        """
        queues = SendQueues()
        posted = c_void_p(posted_address), c_size_t(posted_stride_bytes)
        shape = *_regions(regions, region_bytes), qps_per_peer, qp_depth
        self._call("create_gdaki_queues", *shape, int(cpu_proxy), *posted, byref(queues))
        return queues

    def attach_nvshmem(
        self,
        extension: Path,
        *,
        qps_per_peer: int,
        qp_depth: int,
        rank_by_pe: Sequence[int],
        unmapped_pes: Sequence[int],
    ) -> None:
        """Becomes the IBGDA transport of a loaded library, which has started NVSHMEM and is running no kernel.

        The library's kernels then see no P2P pointer for `unmapped_pes`. NVSHMEM's own collectives need those pointers,
        so if there are any such PEs, the library must not run a collective before `close`. Raises `UnavailableError` if
        `extension` lacks the symbols.
        """
        if not self._library.defines("nic_attach_nvshmem"):
            raise UnavailableError("This software NIC was built without NVSHMEM. Pass NVSHMEM's wheel to `build_nic`.")
        shadows = map(c_void_p, symbol_addresses(extension, NVSHMEM_SYMBOLS))
        self._call("attach_nvshmem", *shadows, qps_per_peer, qp_depth, *_ints(rank_by_pe), *_ints(unmapped_pes))

    def set_faults(self, faults: NicFaults) -> None:
        """Replaces the faults, and ends a `release`. Doorbells rung before the call meet the earlier faults."""
        slowdowns = faults.slowdown_by_peer
        self._call(
            "set_faults",
            int(faults.drop_put_doorbell),
            int(faults.drop_signal_doorbell),
            c_double(faults.puts_late_us),
            (c_double * len(slowdowns))(*slowdowns.values()),
            *_ints(list(slowdowns)),
            *_ints(faults.cut_peers),
        )

    def drain(self, timeout_s: float) -> bool:
        """Waits until all that was rung before the call has landed, except for cut peers. Returns whether it has."""
        is_drained = c_int()
        self._call("drain", c_double(timeout_s), byref(is_drained))
        return bool(is_drained)

    def release(self) -> None:
        """Lifts all faults and, until `set_faults`, executes whatever is posted, so that waiting kernels end.

        Requests then count as rung without a doorbell, so read `counters` first.
        """
        self._call("release")

    def counters(self) -> list[QpCounters]:
        """Returns the counters of every QP as the thread last saw them, ordered by peer and QP."""
        return [
            QpCounters(peer=peer, qp=qp, posted=posted, rung=rung, completed=completed)
            for peer, qp, posted, rung, completed, _ in sorted(self._read("read_status", _QP_STATUS).tolist())
        ]

    def overruns(self) -> dict[tuple[int, int], int]:
        """Returns, by (peer, QP), how many requests were lost because a poster overwrote them before they were read."""
        return {(peer, qp): lost for peer, qp, *_, lost in self._read("read_status", _QP_STATUS).tolist() if lost}

    def take_requests(self) -> NDArray[np.void]:
        """Returns the requests that have landed since the last call, in that order.

        The fields are `peer` (a rank), `qp`, `kind` (a `RequestKind`) and `size_bytes`.
        """
        return self._read("take_requests", _REQUEST_RECORD)

    def error(self) -> str | None:
        """Returns the first error: an entry that the NIC refused and skipped, or a CUDA error that stopped it."""
        return self._library.try_call("nic_error", self._handle)

    def close(self) -> None:
        """Stops the thread, restores an attached library's state, and frees the queues. No kernel may be running.

        Requests that have not landed are lost, so call `drain` first. New queues start with no faults.
        """
        self._call("close")

    def _call(self, name: str, *args: object) -> None:
        self._library.call(f"nic_{name}", self._handle, *args)

    def _read(self, name: str, dtype: np.dtype[np.void]) -> NDArray[np.void]:
        """Calls a function that fills an array if it is large enough, and that always gives the length it needs."""
        rows, length = np.empty(0, dtype), c_size_t()
        while True:
            self._call(name, c_void_p(rows.ctypes.data), c_size_t(len(rows)), byref(length))
            if length.value <= len(rows):
                return rows[: length.value]
            rows = np.empty(2 * length.value, dtype)


def _ints(values: Sequence[int]) -> tuple[ctypes.Array[c_int], int]:
    return (c_int * len(values))(*values), len(values)


def _regions(addresses: Sequence[int], size_bytes: int) -> tuple[ctypes.Array[c_void_p], int, c_uint64]:
    return (c_void_p * len(addresses))(*addresses), len(addresses), c_uint64(size_bytes)
