"""What this host has. Looking creates no CUDA context, so it takes no GPU memory."""

import functools
import importlib.util
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from epsim._util.errors import UnavailableError
from epsim.backends.gpu import cuda_driver
from epsim.backends.gpu.launch import launcher_env
from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.backends.gpu.toolchain import vendor_wheels

_RDMA_DEVICES = Path("/sys/class/infiniband")
_IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")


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
    nvshmem: str | None
    """The version of the installed wheel."""
    gpu_uuids: tuple[str, ...] = ()
    orders_rdma_writes: bool = True
    """The attribute from which NCCL decides whether a flush needs a DUMP."""
    has_imex_channel: bool = False
    cuda_driver: str = ""
    launcher: LauncherEnv | None = None

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def num_hosts(self) -> int:
        """All are taken to be like this one."""
        return self.launcher.num_hosts if self.launcher else 1

    def gpus_of_ranks(self, ep: int) -> list[int]:
        """A GPU of its host for each rank. Where there are too few, neighbouring ranks share one."""
        local = ep // self.num_hosts
        return [rank * min(self.num_gpus, local) // local for rank in range(local)] * self.num_hosts

    def ranks_per_gpu(self, ep: int) -> int:
        """On the busiest GPU."""
        return -(-ep // (self.num_gpus * self.num_hosts))

    def sms_per_rank(self, ep: int) -> int:
        return self.num_sms // self.ranks_per_gpu(ep)

    def first_gpu(self) -> "Machine":
        return replace(self, num_gpus=1, gpu_uuids=self.gpu_uuids[:1], nvlink=False, launcher=None)

    def description(self) -> dict[str, Any]:
        """What is saved with a measurement."""
        described = {key: value for key, value in asdict(self).items() if key not in ("gpu_uuids", "launcher")}
        return described | {"capability": "{}.{}".format(*self.capability), "num_hosts": self.num_hosts}


@functools.cache
def detect() -> Machine:
    """This host. Raises `UnavailableError`, with the reason, if it cannot run the kernels."""
    cuda = cuda_driver.Driver()
    devices = range(cuda.integer("cuDeviceGetCount"))
    names = {cuda.name(device) for device in devices}
    if not names:
        raise UnavailableError("No GPU: the NVIDIA driver sees none.")
    if len(names) > 1:
        raise UnavailableError(
            f"The visible GPUs differ: {', '.join(sorted(names))}. Choose one kind with CUDA_VISIBLE_DEVICES."
        )
    if importlib.util.find_spec("torch") is None:
        raise UnavailableError(
            "The GPU backend needs torch. In epsim's checkout, run `pip install '.[cu13]'` (cu12 for CUDA 12)."
        )
    uuids = tuple(cuda.uuid(device) for device in devices)
    nvshmem, version = vendor_wheels.installed("nvshmem"), cuda.integer("cuDriverGetVersion")
    return Machine(
        gpu_name=names.pop(),
        num_gpus=len(devices),
        capability=(cuda.attribute(cuda_driver.CAPABILITY_MAJOR), cuda.attribute(cuda_driver.CAPABILITY_MINOR)),
        num_sms=cuda.attribute(cuda_driver.NUM_SMS),
        memory_bytes=cuda.memory_bytes(),
        nvlink=len(uuids) > 1 and _are_nvlink_peers(uuids),
        num_nics=len(list(_RDMA_DEVICES.glob("*"))),
        nvshmem=nvshmem.version if nvshmem else None,
        gpu_uuids=uuids,
        orders_rdma_writes=cuda.attribute(cuda_driver.RDMA_WRITES_ORDERING) >= cuda_driver.ORDERS_WRITES_FOR_OWNER,
        has_imex_channel=any(os.access(channel, os.R_OK) for channel in _IMEX_CHANNELS.glob("channel*")),
        cuda_driver=f"{version // 1000}.{version % 1000 // 10}",
        launcher=launcher_env.from_environment(),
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
