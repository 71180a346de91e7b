"""Detects this host's GPUs and NICs. Detection creates no CUDA context, so it takes no GPU memory."""

import functools
import importlib.util
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from epsim._util.errors import UnavailableError
from epsim._util.units_and_rounding import ceil_div
from epsim.backends.gpu import driver_queries
from epsim.backends.gpu.launch import launcher_env
from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.backends.gpu.toolchain import vendor_wheels

_RDMA_DEVICES = Path("/sys/class/infiniband")
_IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")


@dataclass(frozen=True)
class Machine:
    """The GPUs, NICs and driver of the host that the kernels run on."""

    gpu_name: str
    num_gpus: int
    """The number of GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    capability: tuple[int, int]
    num_sms: int
    memory_bytes: int
    nvlink: bool
    """Whether all visible GPUs are NVLink peers. It is false for a single GPU."""
    num_nics: int
    """The number of RDMA devices."""
    nvshmem: str | None
    """The version of the installed NVSHMEM wheel, if there is one."""
    gpu_uuids: tuple[str, ...] = ()
    orders_rdma_writes: bool = True
    """Whether the GPU orders GPUDirect RDMA writes. NCCL decides from this whether a flush needs a DUMP."""
    has_imex_channel: bool = False
    cuda_driver: str = ""
    """The newest CUDA version that the driver supports, such as "13.0"."""
    launcher: LauncherEnv | None = None
    """This task's rank and peers, if torchrun or Slurm started this process."""

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def num_hosts(self) -> int:
        """The number of hosts in the job. All are assumed to be like this one."""
        return self.launcher.num_hosts if self.launcher else 1

    def gpu_by_rank(self, ep: int) -> list[int]:
        """Returns each rank's GPU index on its host. If there are too few GPUs, neighbouring ranks share one."""
        ranks_per_host = ep // self.num_hosts
        num_gpus_used = min(self.num_gpus, ranks_per_host)
        return [rank * num_gpus_used // ranks_per_host for rank in range(ranks_per_host)] * self.num_hosts

    def ranks_per_gpu(self, ep: int) -> int:
        """Returns the number of ranks on the GPU that has the most."""
        return ceil_div(ep, self.num_gpus * self.num_hosts)

    def sms_per_rank(self, ep: int) -> int:
        return self.num_sms // self.ranks_per_gpu(ep)

    def first_gpu(self) -> "Machine":
        """Returns this machine reduced to one host and its first GPU."""
        return replace(self, num_gpus=1, gpu_uuids=self.gpu_uuids[:1], nvlink=False, launcher=None)

    def description(self) -> dict[str, Any]:
        """Returns the description that is saved with a measurement. Users' files hold its keys, so they are fixed."""
        described = {key: value for key, value in asdict(self).items() if key not in ("gpu_uuids", "launcher")}
        return described | {"capability": "{}.{}".format(*self.capability), "num_hosts": self.num_hosts}


@functools.cache
def detect() -> Machine:
    """Describes this host. Raises `UnavailableError`, with the reason, if it cannot run the kernels."""
    cuda = driver_queries.DriverApi()
    devices = range(cuda.device_count())
    names = {cuda.device_name(device) for device in devices}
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
    uuids = tuple(cuda.device_uuid(device) for device in devices)
    nvshmem = vendor_wheels.find_installed("nvshmem")
    return Machine(
        gpu_name=names.pop(),
        num_gpus=len(devices),
        capability=cuda.compute_capability(),
        num_sms=cuda.num_sms(),
        memory_bytes=cuda.memory_bytes(),
        nvlink=len(uuids) > 1 and _are_nvlink_peers(uuids),
        num_nics=len(list(_RDMA_DEVICES.glob("*"))),
        nvshmem=nvshmem.version if nvshmem else None,
        gpu_uuids=uuids,
        orders_rdma_writes=cuda.orders_rdma_writes(),
        has_imex_channel=any(os.access(channel, os.R_OK) for channel in _IMEX_CHANNELS.glob("channel*")),
        cuda_driver=cuda.cuda_version(),
        launcher=launcher_env.from_environment(),
    )


def _are_nvlink_peers(uuids: Sequence[str]) -> bool:
    try:
        import pynvml
    except ImportError as error:
        raise UnavailableError(
            "epsim needs NVML to find out how the GPUs are linked. Run `pip install nvidia-ml-py`."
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
