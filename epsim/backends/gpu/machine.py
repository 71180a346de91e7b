"""Detects this host's GPUs and NICs. Detection creates no CUDA context, so it takes no GPU memory."""

import ctypes
import functools
import importlib.util
import itertools
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from epsim._util.errors import UnavailableError
from epsim._util.units_and_rounding import ceil_div
from epsim.backends.gpu import driver_queries, host_inventory
from epsim.backends.gpu.launch import launcher_env
from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.backends.gpu.toolchain import vendor_wheels
from epsim.inputs.readers.cluster_inventory import HostInventory, NicPort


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
    """The number of RDMA devices that have an active port and that this process may open."""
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
    host: HostInventory | None = None
    """The PCIe tree and NVLinks of the visible GPUs and the usable NICs. It is not read for one GPU with no NIC."""
    nvlink_clique: str | None = None
    """The multi-node NVLink partition that the GPUs are in. It is read only with several hosts and an IMEX channel."""

    @property
    def arch(self) -> str:
        return f"sm_{self.sm_version}"

    @property
    def sm_version(self) -> int:
        return 10 * self.capability[0] + self.capability[1]

    @property
    def num_hosts(self) -> int:
        """The number of hosts in the job. All are assumed to be like this one."""
        return self.launcher.num_hosts if self.launcher else 1

    @property
    def nvlink_spans_hosts(self) -> bool:
        """Whether ranks can map the memory of other hosts, all of which are assumed to be in this host's clique."""
        return self.num_hosts > 1 and self.has_imex_channel and self.nvlink_clique is not None

    @property
    def ports(self) -> list[NicPort]:
        """One active port of each usable NIC."""
        return [nic.ports[0] for nic in self.host.nics] if self.host else []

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
        described = {key: value for key, value in asdict(self).items() if key not in ("gpu_uuids", "launcher", "host")}
        return described | {
            "capability": "{}.{}".format(*self.capability),
            "num_hosts": self.num_hosts,
            "nics": [{"device": port.device, "gbit": port.gbit, "link_layer": port.link_layer} for port in self.ports],
        }


@functools.cache
def detect(root: Path = Path("/")) -> Machine:
    """Describes this host, whose proc, sys and dev folders are in `root`.

    Raises `UnavailableError`, with the reason, if it cannot run the kernels, and `InputError` if a launcher started
    this task wrongly.
    """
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
    if launcher := launcher_env.from_environment():
        launcher_env.check_gpu_binding(launcher, num_visible_gpus=len(uuids), root=root)
    ports, has_imex_channel = host_inventory.read_usable_ports(root), bool(host_inventory.has_imex_channel(root))
    return Machine(
        gpu_name=names.pop(),
        num_gpus=len(devices),
        capability=cuda.compute_capability(),
        num_sms=cuda.num_sms(),
        memory_bytes=cuda.memory_bytes(),
        nvlink=len(uuids) > 1 and _are_nvlink_peers(uuids),
        num_nics=len({port.device for port in ports}),
        nvshmem=nvshmem.version if nvshmem else None,
        gpu_uuids=uuids,
        orders_rdma_writes=cuda.orders_rdma_writes(),
        has_imex_channel=has_imex_channel,
        cuda_driver=cuda.cuda_version(),
        launcher=launcher,
        host=host_inventory.read_visible_host(root, uuids, ports) if ports or len(uuids) > 1 else None,
        nvlink_clique=_read_nvlink_clique(uuids) if has_imex_channel and launcher and launcher.num_hosts > 1 else None,
    )


def _are_nvlink_peers(uuids: Sequence[str]) -> bool:
    with _nvml() as nvml:
        gpus = [nvml.nvmlDeviceGetHandleByUUID(name) for name in uuids]
        return all(
            nvml.nvmlDeviceGetP2PStatus(a, b, nvml.NVML_P2P_CAPS_INDEX_NVLINK) == nvml.NVML_P2P_STATUS_OK
            for a, b in itertools.combinations(gpus, 2)
        )


class _FabricInfo(ctypes.Structure):
    """NVML's `nvmlGpuFabricInfo_v2_t`. The copy in nvidia-ml-py 12.560 gives the UUID a wrong length."""

    _fields_ = (
        ("version", ctypes.c_uint32),
        ("cluster_uuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint32),
        ("clique_id", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
        ("health_mask", ctypes.c_uint32),
    )


def _read_nvlink_clique(uuids: Sequence[str]) -> str | None:
    """Returns "cluster UUID/clique id" if all the GPUs are in one clique, as NVSHMEM's mem_transport.cpp decides."""
    cliques = set()
    with _nvml() as nvml:
        for name in uuids:
            info = _FabricInfo(version=2 << 24 | ctypes.sizeof(_FabricInfo))
            try:
                nvml.nvmlDeviceGetGpuFabricInfoV(nvml.nvmlDeviceGetHandleByUUID(name), ctypes.byref(info))
            except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
                return None
            cluster = uuid.UUID(bytes=bytes(info.cluster_uuid))
            if info.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED or not cluster.int:
                return None
            cliques.add(f"{cluster}/{info.clique_id}")
    return cliques.pop() if len(cliques) == 1 else None


@contextmanager
def _nvml() -> Iterator[Any]:
    """Yields the initialized `pynvml` module, and turns its errors into `UnavailableError`."""
    try:
        import pynvml
    except ImportError as error:
        raise UnavailableError(
            "epsim needs NVML to find out how the GPUs are linked. Run `pip install nvidia-ml-py`."
        ) from error
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise UnavailableError(f"NVML cannot tell how the GPUs are linked: {error}. Check nvidia-smi.") from error
