"""Calls the compiled kernels of an Engram fetch. The structures mirror those of the same names in `kernels/engram/`."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Ints
from epsim.backends.gpu.engram.plan_and_report import FetchPlan
from epsim.backends.gpu.rank.kernel_abi import KernelLibrary, SendQueues

KernelName = Literal["fetch", "wait"]

_SHAPE_FIELDS = ("num_ranks", "ranks_per_peer", "num_contexts", "num_requests", "table_entries", "entry_bytes")
_POSTING_FIELDS = ("use_mcst", "nic_handler", "gets_per_doorbell", "gets_per_block", "ring_last_get")


class EngramFetch(ctypes.Structure):
    _fields_ = (("indices", c_void_p), *((name, c_int) for name in (*_SHAPE_FIELDS, *_POSTING_FIELDS)))


class RankAddresses(ctypes.Structure):
    _fields_ = (("window", c_void_p), ("posted", c_void_p), ("posted_stride_bytes", c_size_t))


class FetchKernels:
    """All ranks' device memory and kernels. Its methods raise `RuntimeError` if a CUDA call fails."""

    def __init__(self, plan: FetchPlan, indices: Ints) -> None:
        """`indices` numbers the entries through all of a rank's peers' tables, as ranks x requests."""
        self._library = KernelLibrary(plan.kernel_library)
        indices_int32 = np.ascontiguousarray(indices, np.int32)
        values = dict(plan, num_ranks=len(indices), num_requests=indices.shape[1], table_entries=plan.table_entries)
        args = EngramFetch(indices_int32.ctypes.data, *(values[name] for name in (*_SHAPE_FIELDS, *_POSTING_FIELDS)))
        addresses = (RankAddresses * len(indices))()
        self._library.call("engram_create", byref(args), c_size_t(ctypes.sizeof(args)), addresses)
        self.addresses: list[RankAddresses] = list(addresses)

    def connect(self, rank: int, queues: SendQueues) -> None:
        self._library.call("engram_connect", rank, byref(queues))

    def write_window(self, rank: int, contents: NDArray[np.uint8]) -> None:
        self._copy(self.addresses[rank].window, contents.ctypes.data, contents.nbytes)

    def read_window(self, rank: int, contents: NDArray[np.uint8]) -> None:
        self._copy(contents.ctypes.data, self.addresses[rank].window, contents.nbytes)

    def launch(self, kernel: KernelName, rank: int) -> None:
        self._library.call(f"engram_launch_{kernel}", rank)

    def is_running(self) -> bool:
        is_running = c_int()
        self._library.call("engram_query", byref(is_running))
        return bool(is_running)

    def abort(self) -> None:
        """Ends the kernels' waits for completions."""
        self._library.call("engram_abort")

    def _copy(self, target: int, source: int, size_bytes: int) -> None:
        self._library.call("engram_copy", c_void_p(target), c_void_p(source), c_size_t(size_bytes))
