"""What this host has. Looking creates no CUDA context, so it takes no GPU memory."""

import ctypes
import functools
import importlib.util
import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from epsim.errors import UnavailableError
from epsim.gpu.toolchain import find_nvshmem

_DRIVER = "libcuda.so.1"
_RDMA_DEVICES = Path("/sys/class/infiniband")

# CUdevice_attribute, from cuda.h.
_NUM_SMS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


@dataclass(frozen=True)
class Machine:
    gpu_name: str
    num_gpus: int
    """Those that CUDA_VISIBLE_DEVICES leaves visible."""
    capability: tuple[int, int]
    num_sms: int
    memory_bytes: int
    nvlink: bool
    """All visible GPUs are NVLink peers. False for one GPU."""
    num_nics: int
    """RDMA devices."""
    nvshmem: str
    """The version of the installed wheel."""
    gpu_uuids: tuple[str, ...] = ()

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    def gpus_of_ranks(self, ep: int) -> list[int]:
        """A GPU for each rank. Where there are too few, neighbouring ranks share one."""
        return [rank * min(self.num_gpus, ep) // ep for rank in range(ep)]

    def ranks_per_gpu(self, ep: int) -> int:
        """On the busiest GPU."""
        return -(-ep // self.num_gpus)


@functools.cache
def detect() -> Machine:
    """This host. Raises `UnavailableError`, with the reason, if it cannot run the kernels."""
    driver = _Driver()
    devices = range(driver.integer("cuDeviceGetCount"))
    names = {driver.name(device) for device in devices}
    if not names:
        raise UnavailableError("No GPU: the NVIDIA driver sees none.")
    if len(names) > 1:
        raise UnavailableError(
            f"The visible GPUs differ: {', '.join(sorted(names))}. Choose one kind with CUDA_VISIBLE_DEVICES."
        )
    if importlib.util.find_spec("torch") is None:
        raise UnavailableError(
            "The GPU backend needs torch. Run `pip install 'epsim[cu13]'` ('epsim[cu12]' for CUDA 12)."
        )
    uuids = tuple(driver.uuid(device) for device in devices)
    return Machine(
        gpu_name=names.pop(),
        num_gpus=len(devices),
        capability=(driver.attribute(_CAPABILITY_MAJOR), driver.attribute(_CAPABILITY_MINOR)),
        num_sms=driver.attribute(_NUM_SMS),
        memory_bytes=driver.memory_bytes(),
        nvlink=len(uuids) > 1 and _are_nvlink_peers(uuids),
        num_nics=len(list(_RDMA_DEVICES.glob("*"))),
        nvshmem=find_nvshmem().version,
        gpu_uuids=uuids,
    )


class _Driver:
    """The few queries needed, through ctypes: importing torch to ask would take seconds."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_DRIVER)
        except OSError as error:
            raise UnavailableError(
                f"No GPU: this machine has no NVIDIA driver ({_DRIVER}). The simulator needs none."
            ) from error
        self._call("cuInit", 0)

    def integer(self, function: str, *args: int) -> int:
        value = ctypes.c_int()
        self._call(function, ctypes.byref(value), *args)
        return value.value

    def attribute(self, attribute: int) -> int:
        return self.integer("cuDeviceGetAttribute", attribute, 0)

    def memory_bytes(self) -> int:
        value = ctypes.c_size_t()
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

    def _call(self, function: str, *args: object) -> None:
        if status := self._library[function](*args):
            reason = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(reason))
            raise UnavailableError(
                f"No GPU: {function} returned {status} ({(reason.value or b'unknown').decode()}). "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )


def _are_nvlink_peers(uuids: Sequence[str]) -> bool:
    try:
        import pynvml
    except ImportError as error:
        raise UnavailableError(
            "Telling how several GPUs are linked needs NVML. Run `pip install nvidia-ml-py`."
        ) from error
    try:
        pynvml.nvmlInit()
        try:
            gpus = [pynvml.nvmlDeviceGetHandleByUUID(name) for name in uuids]
            return all(
                pynvml.nvmlDeviceGetP2PStatus(a, b, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK
                for a, b in itertools.combinations(gpus, 2)
            )
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise UnavailableError(f"NVML cannot tell how the GPUs are linked: {error}. Check nvidia-smi.") from error
