"""Reads this host's GPUs, NICs, driver settings and package versions, without privileges."""

import os
import re
import resource
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from epsim import libraries
from epsim._util.errors import InputError, UnavailableError
from epsim._util.pasted_output import strip_ansi_codes
from epsim.backends.gpu import driver_queries
from epsim.inputs.readers.cluster_inventory import (
    ClusterInventory,
    GpuSlot,
    HostInventory,
    NicDistance,
    NicPort,
    NicSlot,
)
from epsim.inputs.readers.cluster_listings import read_listings
from epsim.inputs.resolve.ignored_settings import is_tuning_variable

_NVIDIA_SMI_TIMEOUT_S = 60
_PACKAGES = {
    "torch": ("torch",),
    "nccl": ("nvidia-nccl-cu13", "nvidia-nccl-cu12"),
    "nvshmem": ("nvidia-nvshmem-cu13", "nvidia-nvshmem-cu12"),
}
_SECRET_VARIABLE = re.compile(r"TOKEN$|SECRET|PASSWORD|API_KEY")


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    """What could be read about this host. None means unknown, because a container hides much of its host.

    The names of the fields after `inventory` are keys of `epsim probe --json`.
    """

    inventory: ClusterInventory
    num_sms: int | None
    orders_rdma_writes: bool | None
    driver_version: str | None
    stream_mem_ops: bool | None
    """Whether the driver was loaded with EnableStreamMemOPs=1."""
    peer_mapping_override: bool | None
    """Whether the driver was loaded with PeerMappingOverride=1."""
    gdrcopy: bool | None
    peer_memory_module: bool | None
    verbs_access: bool | None
    """Whether this process may open a /dev/infiniband/uverbs device."""
    memlock_unlimited: bool
    imex_channel: bool | None
    versions: Mapping[str, str | None]
    env: Mapping[str, str]
    """The environment variables that the libraries read, except those that look like secrets."""


def read_host_facts(root: Path) -> HostFacts:
    """Reads the proc, sys and dev folders in `root`, and queries nvidia-smi and the CUDA driver."""
    ports, params = _read_ports(root), _read_text(root / "proc/driver/nvidia/params")
    modules = _read_text(root / "proc/modules")
    version = re.search(r"\b\d{3,}\.\d+(?:\.\d+)?\b", _read_text(root / "proc/driver/nvidia/version") or "")
    verbs_devices = _list_folder(root / "dev/infiniband", "uverbs")
    peer_memory_paths = "sys/module/nvidia_peermem", "sys/kernel/mm/memory_peers/nv_mem"
    num_sms, orders_rdma_writes = _read_cuda_attributes()

    def has_module(name: str, *paths: str) -> bool | None:
        if any(os.access(root / path, os.F_OK) for path in paths):
            return True
        return None if modules is None else bool(re.search(rf"^{name} ", modules, re.MULTILINE))

    def has_parameter(pattern: str) -> bool | None:
        return None if params is None else bool(re.search(pattern, params, re.MULTILINE))

    return HostFacts(
        inventory=_read_inventory(root, ports),
        num_sms=num_sms,
        orders_rdma_writes=orders_rdma_writes,
        driver_version=version[0] if version else None,
        stream_mem_ops=has_parameter(r"^EnableStreamMemOPs: *1\b"),
        peer_mapping_override=has_parameter(r"^RegistryDwords:.*\bPeerMappingOverride=(?:0x)?1\b"),
        gdrcopy=has_module("gdrdrv", "dev/gdrdrv"),
        peer_memory_module=has_module("(?:nvidia_peermem|nv_peer_mem)", *peer_memory_paths),
        verbs_access=any(os.access(path, os.R_OK | os.W_OK) for path in verbs_devices or ()) if ports else None,
        memlock_unlimited=resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY,
        imex_channel=_has_imex_channel(root),
        versions={name: _installed_version(packages) for name, packages in _packages().items()},
        env={
            name: value
            for name, value in sorted(os.environ.items())
            if _is_library_variable(name) and not _SECRET_VARIABLE.search(name)
        },
    )


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def _list_folder(folder: Path, prefix: str = "") -> list[Path] | None:
    try:
        return sorted(path for path in folder.iterdir() if path.name.startswith(prefix))
    except OSError:
        return None


def _packages() -> dict[str, tuple[str, ...]]:
    """Returns the software whose version is reported, each with the names under which it may be installed."""
    return _PACKAGES | {name: (name,) for library in libraries.find_all() if (name := library.python_package)}


def _is_library_variable(name: str) -> bool:
    return is_tuning_variable(name) or any(name in library.other_host_variables for library in libraries.find_all())


def _installed_version(packages: tuple[str, ...]) -> str | None:
    return next((found.version for name in packages for found in metadata.distributions(name=name)), None)


def _has_imex_channel(root: Path) -> bool | None:
    """Returns whether this process may open an IMEX channel, or None if no NVIDIA device file is visible."""
    channels = _list_folder(root / "dev/nvidia-caps-imex-channels", "channel")
    if channels is None and not _list_folder(root / "dev", "nvidia"):
        return None
    return any(os.access(channel, os.R_OK) for channel in channels or ())


def _read_ports(root: Path) -> tuple[NicPort, ...] | None:
    if (devices := _list_folder(root / "sys/class/infiniband")) is None:
        return None
    ports = []
    for device in devices:
        part_id = re.fullmatch(r"MT(\d+)", _read_text(device / "hca_type") or "")
        for port in _list_folder(device / "ports") or ():
            state, rate = _read_text(port / "state"), re.match(r"\d+(?:\.\d+)?", _read_text(port / "rate") or "")
            ports.append(
                NicPort(
                    device=device.name,
                    active=state.endswith("ACTIVE") if state else None,
                    gbit=float(rate[0]) if rate else None,
                    link_layer=_read_text(port / "link_layer"),
                    part_id=int(part_id[1]) if part_id else None,
                )
            )
    return tuple(ports)


def _read_cuda_attributes() -> tuple[int | None, bool | None]:
    """Returns the number of SMs, and whether the GPU orders GPUDirect RDMA writes. Both need a CUDA driver."""
    try:
        cuda = driver_queries.AttributeReader()
        ordering = cuda.attribute(driver_queries.RDMA_WRITES_ORDERING)
        return cuda.attribute(driver_queries.NUM_SMS), ordering >= driver_queries.ORDERS_WRITES_FOR_OWNER
    except UnavailableError:
        return None, None


def _run_nvidia_smi(*arguments: str) -> str:
    """Returns the output of nvidia-smi, which is empty if the command is missing or fails."""
    try:
        process = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, errors="replace", timeout=_NVIDIA_SMI_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return strip_ansi_codes(process.stdout) if process.returncode == 0 else ""


def _read_inventory(root: Path, ports: tuple[NicPort, ...] | None) -> ClusterInventory:
    gpu_listing = _run_nvidia_smi("--query-gpu=name,compute_cap", "--format=csv,noheader")
    gpus = re.findall(r"^(.+?), *(?:(\d+)\.(\d))?", gpu_listing, re.MULTILINE)
    if not gpus:
        for folder in _list_folder(root / "proc/driver/nvidia/gpus") or ():
            # The driver does not list the compute capability, so its two groups are empty.
            gpus += re.findall(r"^Model:\s*(.+)()()", _read_text(folder / "information") or "", re.MULTILINE)
    if not gpus:
        return ClusterInventory(ports=ports)
    try:
        inventory = read_listings(_run_nvidia_smi("topo", "-m")) or ClusterInventory()
    except InputError as error:
        inventory = ClusterInventory(notes=(f"nvidia-smi topo -m could not be read: {error}",))
    name, major, minor = gpus[0]
    host = replace(
        inventory.host or _host_without_topology(len(gpus), ports or ()),
        gpu_name=name,
        sm_version=int(major + minor) if major else None,
    )
    notes = inventory.notes
    if len(set(gpus)) > 1:
        notes += ("this host has several GPU models, and epsim uses the first for all GPUs",)
    return ClusterInventory(formats=("epsim probe",), host=host, ports=ports, notes=notes)


def _host_without_topology(num_gpus: int, ports: tuple[NicPort, ...]) -> HostInventory:
    """Returns a host in which every NIC is equally near to every GPU, for when `nvidia-smi topo -m` is missing."""
    reach, place = (NicDistance(0, "unknown"),) * len(ports), ("socket0",)
    return HostInventory(
        gpus=tuple(GpuSlot(label=f"GPU{index}", place=place, nics=reach) for index in range(num_gpus)),
        nics=tuple(NicSlot(label=port.device, place=place, ports=(port,)) for port in ports),
    )
