"""What can be seen of this host with no privileges. `None` is unknown: a container hides much that is there."""

import os
import re
import resource
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from epsim._util.errors import InputError, UnavailableError
from epsim._util.files import plain
from epsim.backends.gpu import cuda_driver
from epsim.inputs.readers.cluster_inventory import ClusterInventory, GpuSlot, Host, NicSlot, Port, Reach
from epsim.inputs.readers.cluster_listings import read_listings

_SMI_TIMEOUT_S = 60
_PACKAGES = {
    "torch": ("torch",),
    "nccl": ("nvidia-nccl-cu13", "nvidia-nccl-cu12"),
    "nvshmem": ("nvidia-nvshmem-cu13", "nvidia-nvshmem-cu12"),
    "deep_ep": ("deep_ep",),
}
_VARIABLES = re.compile(r"(?:NVSHMEM|NCCL|EP|HYBRID_EP|NUM_OF_HYBRID_EP)_\w+|USE_MNNVL|DISABLE_SM90_FEATURES")
_SECRET = re.compile(r"TOKEN$|SECRET|PASSWORD|API_KEY")


@dataclass(frozen=True, kw_only=True)
class Facts:
    inventory: ClusterInventory
    num_sms: int | None
    orders_rdma_writes: bool | None
    driver_version: str | None
    stream_mem_ops: bool | None
    peer_mapping_override: bool | None
    gdrcopy: bool | None
    peer_memory_module: bool | None
    verbs_access: bool | None
    memlock_unlimited: bool
    imex_channel: bool | None
    versions: Mapping[str, str | None]
    env: Mapping[str, str]


def gather(root: Path) -> Facts:
    ports, params = _ports(root), _text(root / "proc/driver/nvidia/params")
    modules = _text(root / "proc/modules")
    version = re.search(r"\b\d{3,}\.\d+(?:\.\d+)?\b", _text(root / "proc/driver/nvidia/version") or "")
    verbs = _children(root / "dev/infiniband", "uverbs")
    peer_memory = "sys/module/nvidia_peermem", "sys/kernel/mm/memory_peers/nv_mem"
    num_sms, orders_rdma_writes = _cuda_attributes()

    def module(name: str, *paths: str) -> bool | None:
        if any(os.access(root / path, os.F_OK) for path in paths):
            return True
        return None if modules is None else bool(re.search(rf"^{name} ", modules, re.MULTILINE))

    def parameter(pattern: str) -> bool | None:
        return None if params is None else bool(re.search(pattern, params, re.MULTILINE))

    return Facts(
        inventory=_inventory(root, ports),
        num_sms=num_sms,
        orders_rdma_writes=orders_rdma_writes,
        driver_version=version[0] if version else None,
        stream_mem_ops=parameter(r"^EnableStreamMemOPs: *1\b"),
        peer_mapping_override=parameter(r"^RegistryDwords:.*\bPeerMappingOverride=(?:0x)?1\b"),
        gdrcopy=module("gdrdrv", "dev/gdrdrv"),
        peer_memory_module=module("(?:nvidia_peermem|nv_peer_mem)", *peer_memory),
        verbs_access=any(os.access(path, os.R_OK | os.W_OK) for path in verbs or ()) if ports else None,
        memlock_unlimited=resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY,
        imex_channel=_imex_channel(root),
        versions={name: _version(packages) for name, packages in _PACKAGES.items()},
        env={k: v for k, v in sorted(os.environ.items()) if _VARIABLES.fullmatch(k) and not _SECRET.search(k)},
    )


def _text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def _children(folder: Path, prefix: str = "") -> list[Path] | None:
    try:
        return sorted(path for path in folder.iterdir() if path.name.startswith(prefix))
    except OSError:
        return None


def _version(packages: tuple[str, ...]) -> str | None:
    return next((found.version for name in packages for found in metadata.distributions(name=name)), None)


def _imex_channel(root: Path) -> bool | None:
    """A channel that this process cannot open is one that it does not have."""
    channels = _children(root / "dev/nvidia-caps-imex-channels", "channel")
    if channels is None and not _children(root / "dev", "nvidia"):
        return None
    return any(os.access(channel, os.R_OK) for channel in channels or ())


def _ports(root: Path) -> tuple[Port, ...] | None:
    if (devices := _children(root / "sys/class/infiniband")) is None:
        return None
    ports = []
    for device in devices:
        part_id = re.fullmatch(r"MT(\d+)", _text(device / "hca_type") or "")
        for port in _children(device / "ports") or ():
            state, rate = _text(port / "state"), re.match(r"\d+(?:\.\d+)?", _text(port / "rate") or "")
            ports.append(
                Port(
                    device=device.name,
                    active=state.endswith("ACTIVE") if state else None,
                    gbit=float(rate[0]) if rate else None,
                    link_layer=_text(port / "link_layer"),
                    part_id=int(part_id[1]) if part_id else None,
                )
            )
    return tuple(ports)


def _cuda_attributes() -> tuple[int | None, bool | None]:
    try:
        cuda = cuda_driver.Driver()
        ordering = cuda.attribute(cuda_driver.RDMA_WRITES_ORDERING)
        return cuda.attribute(cuda_driver.NUM_SMS), ordering >= cuda_driver.ORDERS_WRITES_FOR_OWNER
    except UnavailableError:
        return None, None


def _nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, errors="replace", timeout=_SMI_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return plain(done.stdout) if done.returncode == 0 else ""


def _inventory(root: Path, ports: tuple[Port, ...] | None) -> ClusterInventory:
    listed = _nvidia_smi("--query-gpu=name,compute_cap", "--format=csv,noheader")
    gpus = re.findall(r"^(.+?), *(?:(\d+)\.(\d))?", listed, re.MULTILINE)
    for folder in [] if gpus else _children(root / "proc/driver/nvidia/gpus") or ():
        gpus += re.findall(r"^Model:\s*(.+)()()", _text(folder / "information") or "", re.MULTILINE)
    if not gpus:
        return ClusterInventory(ports=ports)
    try:
        inventory = read_listings(_nvidia_smi("topo", "-m")) or ClusterInventory()
    except InputError as error:
        inventory = ClusterInventory(notes=(f"nvidia-smi topo -m could not be read: {error}",))
    name, major, minor = gpus[0]
    host = replace(
        inventory.host or _unwired_host(len(gpus), ports or ()),
        gpu_name=name,
        sm_version=int(major + minor) if major else None,
    )
    mixed = ("the GPUs are of several kinds, and the first is taken",) * (len(set(gpus)) > 1)
    return ClusterInventory(formats=("epsim probe",), host=host, ports=ports, notes=inventory.notes + mixed)


def _unwired_host(num_gpus: int, ports: tuple[Port, ...]) -> Host:
    """Where there is no matrix, every NIC is as near as any other."""
    reach, place = (Reach(0, "unknown"),) * len(ports), ("socket0",)
    return Host(
        gpus=tuple(GpuSlot(label=f"GPU{index}", place=place, nics=reach) for index in range(num_gpus)),
        nics=tuple(NicSlot(label=port.device, place=place, ports=(port,)) for port in ports),
    )
