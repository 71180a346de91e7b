"""Allocates symmetric buffers through NVSHMEM or CUDA IPC. All ranks must make the same calls in the same order."""

import ctypes
import itertools
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass

from torch.distributed import Store

from epsim.backends.gpu.rank import kernel_abi


@dataclass(frozen=True)
class HeapContext:
    """What a heap needs from its process group."""

    library: kernel_abi.KernelLibrary
    store: Store
    rank: int
    num_ranks: int
    device_idx: int
    host_barrier: Callable[[], None]


class NvshmemHeap:
    """Starts NVSHMEM, and allocates from its symmetric heap."""

    def __init__(self, context: HeapContext) -> None:
        self._context = context
        if context.rank == 0:
            unique_id = ctypes.create_string_buffer(kernel_abi.UNIQUE_ID_BYTES)
            context.library.call("make_unique_id", unique_id)
            context.store.set("unique_id", unique_id.raw)
        context.library.call(
            "init", context.store.get("unique_id"), context.rank, context.num_ranks, context.device_idx
        )

    def allocate(self, size_bytes: int) -> list[int]:
        """Allocates a zeroed buffer on every rank, and returns each one's address, or 0 where it is not mapped."""
        addresses = (c_void_p * self._context.num_ranks)()
        self._context.library.call("allocate", c_size_t(size_bytes), addresses)
        return [address or 0 for address in addresses]

    def free(self, addresses: list[int]) -> None:
        self._context.library.call("free", c_void_p(addresses[self._context.rank]))


class IpcHeap:
    """Allocates with cudaMalloc, and maps the other ranks' buffers by CUDA IPC. It works only within one host."""

    def __init__(self, context: HeapContext) -> None:
        self._context = context
        self._allocations = itertools.count()

    def allocate(self, size_bytes: int) -> list[int]:
        context, name = self._context, f"ipc{next(self._allocations)}"
        addresses = [c_void_p() for _ in range(context.num_ranks)]
        handle = ctypes.create_string_buffer(kernel_abi.IPC_HANDLE_BYTES)
        local_address = addresses[context.rank]
        context.library.call(
            "ipc_allocate", context.device_idx, c_size_t(size_bytes), ctypes.byref(local_address), handle
        )
        context.store.set(f"{name}/{context.rank}", handle.raw)
        for peer, address in enumerate(addresses):
            if peer != context.rank:
                context.library.call("ipc_open", context.store.get(f"{name}/{peer}"), ctypes.byref(address))
        return [address.value or 0 for address in addresses]

    def free(self, addresses: list[int]) -> None:
        context = self._context
        for peer, address in enumerate(addresses):
            if peer != context.rank:
                context.library.call("ipc_close", c_void_p(address))
        context.host_barrier()  # Every peer must have closed this rank's buffer before it is freed.
        context.library.call("ipc_free", c_void_p(addresses[context.rank]))
