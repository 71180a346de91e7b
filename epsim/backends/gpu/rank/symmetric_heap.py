"""The two sources of a symmetric buffer. All ranks make the same calls in the same order."""

import ctypes
import itertools
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass

from torch.distributed import Store

from epsim.backends.gpu.rank import kernel_abi


@dataclass(frozen=True)
class Place:
    library: kernel_abi.KernelLibrary
    store: Store
    rank: int
    num_ranks: int
    device_idx: int
    meet: Callable[[], None]


class NvshmemHeap:
    def __init__(self, place: Place) -> None:
        self._place = place
        if place.rank == 0:
            unique_id = ctypes.create_string_buffer(kernel_abi.UNIQUE_ID_BYTES)
            place.library.call("make_unique_id", unique_id)
            place.store.set("unique_id", unique_id.raw)
        place.library.call("join", place.store.get("unique_id"), place.rank, place.num_ranks, place.device_idx)

    def allocate(self, size_bytes: int) -> list[int]:
        """The address of each rank's zeroed buffer, or 0 where it is not mapped."""
        addresses = (c_void_p * self._place.num_ranks)()
        self._place.library.call("allocate", c_size_t(size_bytes), addresses)
        return [address or 0 for address in addresses]

    def free(self, addresses: list[int]) -> None:
        self._place.library.call("free", c_void_p(addresses[self._place.rank]))

    def close(self) -> None:
        self._place.library.call("leave")


class IpcHeap:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._allocations = itertools.count()

    def allocate(self, size_bytes: int) -> list[int]:
        place, name = self._place, f"ipc{next(self._allocations)}"
        addresses, handle = (
            [c_void_p() for _ in range(place.num_ranks)],
            ctypes.create_string_buffer(kernel_abi.IPC_HANDLE_BYTES),
        )
        own = addresses[place.rank]
        place.library.call("ipc_allocate", place.device_idx, c_size_t(size_bytes), ctypes.byref(own), handle)
        place.store.set(f"{name}/{place.rank}", handle.raw)
        for peer, address in enumerate(addresses):
            if peer != place.rank:
                place.library.call("ipc_open", place.store.get(f"{name}/{peer}"), ctypes.byref(address))
        return [address.value or 0 for address in addresses]

    def free(self, addresses: list[int]) -> None:
        place = self._place
        for peer, address in enumerate(addresses):
            if peer != place.rank:
                place.library.call("ipc_close", c_void_p(address))
        place.meet()
        place.library.call("ipc_free", c_void_p(addresses[place.rank]))

    def close(self) -> None:
        """There is nothing to shut down."""
