"""Queries the CUDA driver directly, because importing torch to ask would take seconds.

The GPU backend uses `DriverApi`, which needs the cuda-bindings package of the cu12 and cu13 extras. `epsim probe`
uses `AttributeReader`, which reads only integer attributes and so works on a core install.
"""

import ctypes
import uuid
from abc import ABC, abstractmethod
from typing import Any

from epsim._util.errors import UnavailableError

_DRIVER_LIBRARY = "libcuda.so.1"
_MAX_NAME_BYTES = 256
_DEFAULT_GRANULARITY_BYTES = 2**21

# The values from cuda.h that `epsim probe` needs without cuda-bindings. A test compares them with its enums.
ATTRIBUTE_IDS = {"MULTIPROCESSOR_COUNT": 16, "GPU_DIRECT_RDMA_WRITES_ORDERING": 118}
ORDERS_WRITES_FOR_OWNER = 100


class _GpuAttributes(ABC):
    """The attributes of the first GPU that both `epsim probe` and the GPU backend read."""

    def num_sms(self) -> int:
        return self._attribute("MULTIPROCESSOR_COUNT")

    def orders_rdma_writes(self) -> bool:
        """Returns whether the GPU's own kernels see GPUDirect RDMA writes in order, without a flush."""
        return self._attribute("GPU_DIRECT_RDMA_WRITES_ORDERING") >= ORDERS_WRITES_FOR_OWNER

    @abstractmethod
    def _attribute(self, name: str) -> int:
        """Returns the first GPU's `CU_DEVICE_ATTRIBUTE_<name>`."""


class AttributeReader(_GpuAttributes):
    """Loads and initializes the driver, with no extra installed. Raises `UnavailableError` if there is no GPU."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_DRIVER_LIBRARY)
        except OSError as error:
            raise UnavailableError(
                f"No GPU: this machine has no NVIDIA driver ({_DRIVER_LIBRARY}). The simulator needs none."
            ) from error
        self._call("cuInit", 0)

    def _attribute(self, name: str) -> int:
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(value), ATTRIBUTE_IDS[name], 0)
        return value.value

    def _call(self, function: str, *args: object) -> None:
        if status := getattr(self._library, function)(*args):
            reason = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(reason))
            raise _no_gpu_error(function, _format_status(status, reason.value))


class DriverApi(_GpuAttributes):
    """The driver calls of the GPU backend, through cuda-bindings. Methods that take no device describe the first GPU.

    Raises `UnavailableError` if there is no GPU, if cuda-bindings is missing, or if a call fails.
    """

    def __init__(self) -> None:
        AttributeReader()  # This comes first, so that a machine with no GPU is not told to install a package.
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise UnavailableError(
                "The GPU backend needs cuda-bindings. "
                "In epsim's checkout, run `pip install '.[cu13]'` (cu12 for CUDA 12)."
            ) from error
        self._driver = driver
        self._call("cuInit", 0)

    def cuda_version(self) -> str:
        """Returns the newest CUDA version that the driver supports, such as "13.0"."""
        version = self._call("cuDriverGetVersion")
        return f"{version // 1000}.{version % 1000 // 10}"

    def device_count(self) -> int:
        return self._call("cuDeviceGetCount")

    def device_name(self, device: int) -> str:
        # cuda-bindings returns the whole buffer, with padding after the name's terminator.
        return self._call("cuDeviceGetName", _MAX_NAME_BYTES, device).partition(b"\0")[0].decode()

    def device_uuid(self, device: int) -> str:
        """Returns the UUID in the form that CUDA_VISIBLE_DEVICES and NVML take."""
        # Only the second version tells MIG instances apart. cuda-bindings 13 has it under the plain name.
        function = "cuDeviceGetUuid_v2" if hasattr(self._driver, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        return f"GPU-{uuid.UUID(bytes=bytes(self._call(function, device).bytes))}"

    def memory_bytes(self) -> int:
        return self._call("cuDeviceTotalMem", 0)

    def compute_capability(self) -> tuple[int, int]:
        return self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")

    def try_fabric_handle(self, device: int) -> str | None:
        """Makes and frees the smallest allocation with a fabric handle. Returns the error, or None if it worked."""
        driver = self._driver
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device

        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        status, size_bytes = driver.cuMemGetAllocationGranularity(properties, minimum)
        if status:  # Go on, because the error to report is that of cuMemCreate.
            size_bytes = _DEFAULT_GRANULARITY_BYTES
        status, handle = driver.cuMemCreate(size_bytes, properties, 0)
        if status:
            return (
                f"cuMemCreate with a fabric handle returned {self._describe(status)}, "
                f"where HANDLE_TYPE_FABRIC_SUPPORTED reads {self._attribute('HANDLE_TYPE_FABRIC_SUPPORTED')}"
            )
        self._call("cuMemRelease", handle)
        return None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self._call("cuDeviceGetAttribute", attribute, 0)

    def _call(self, function: str, *args: object) -> Any:
        """Calls a driver function, and returns its output, if it has one."""
        try:
            status, *outputs = getattr(self._driver, function)(*args)
        except RuntimeError as error:  # cuda-bindings raises this if it cannot find the function in the driver.
            raise UnavailableError(
                f"cuda-bindings could not call {function}: {error}. Install the version that matches the driver."
            ) from error
        if status:
            raise _no_gpu_error(function, self._describe(status))
        return outputs[0] if outputs else None

    def _describe(self, status: Any) -> str:
        _, reason = self._driver.cuGetErrorString(status)
        return _format_status(int(status), reason)


def _format_status(status: int, reason: bytes | None) -> str:
    return f"{status} ({(reason or b'unknown').decode()})"


def _no_gpu_error(function: str, status: str) -> UnavailableError:
    return UnavailableError(f"No GPU: {function} returned {status}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
