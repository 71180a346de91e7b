"""The few calls to the CUDA driver that are needed, through ctypes: importing torch to ask would take seconds."""

import ctypes
import uuid
from ctypes import c_int, c_size_t, c_uint64, c_void_p

from epsim._util.errors import UnavailableError

_DRIVER = "libcuda.so.1"

# From cuda.h: CUdevice_attribute, and the constants of cuMemCreate.
NUM_SMS, CAPABILITY_MAJOR, CAPABILITY_MINOR, RDMA_WRITES_ORDERING, FABRIC_SUPPORTED = 16, 75, 76, 118, 128
ORDERS_WRITES_FOR_OWNER = 100
_PINNED, _FABRIC_HANDLE, _ON_DEVICE, _MINIMUM_GRANULARITY = 1, 8, 1, 0


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location_type", "device")),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_DRIVER)
        except OSError as error:
            raise UnavailableError(
                f"No GPU: this machine has no NVIDIA driver ({_DRIVER}). The simulator needs none."
            ) from error
        self._call("cuInit", 0)

    def integer(self, function: str, *args: int) -> int:
        value = c_int()
        self._call(function, ctypes.byref(value), *args)
        return value.value

    def attribute(self, attribute: int) -> int:
        return self.integer("cuDeviceGetAttribute", attribute, 0)

    def memory_bytes(self) -> int:
        value = c_size_t()
        self._call("cuDeviceTotalMem_v2", ctypes.byref(value), 0)
        return value.value

    def name(self, device: int) -> str:
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), device)
        return text.value.decode()

    def uuid(self, device: int) -> str:
        raw = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", raw, device)
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def fabric_refusal(self, device: int) -> str | None:
        """Makes and frees the smallest allocation with a fabric handle. Gives the error, if there is one."""
        properties = ctypes.byref(_AllocationProperties(_PINNED, _FABRIC_HANDLE, _ON_DEVICE, device))
        size_bytes, handle = c_size_t(2**21), c_uint64()
        self._library.cuMemGetAllocationGranularity(ctypes.byref(size_bytes), properties, _MINIMUM_GRANULARITY)
        if status := self._library.cuMemCreate(ctypes.byref(handle), size_bytes, properties, c_uint64(0)):
            return (
                f"cuMemCreate with a fabric handle returned {self._describe(status)}, "
                f"where HANDLE_TYPE_FABRIC_SUPPORTED reads {self.attribute(FABRIC_SUPPORTED)}"
            )
        self._call("cuMemRelease", handle)
        return None

    def _call(self, function: str, *args: object) -> None:
        if status := self._library[function](*args):
            raise UnavailableError(
                f"No GPU: {function} returned {self._describe(status)}. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )

    def _describe(self, status: int) -> str:
        reason = ctypes.c_char_p()
        self._library.cuGetErrorString(status, ctypes.byref(reason))
        return f"{status} ({(reason.value or b'unknown').decode()})"
