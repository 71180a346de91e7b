"""Reads this host's GPUs and NICs from sysfs and nvidia-smi, for the GPU backend and for `epsim probe`.

`root` is the folder that holds proc, sys and dev.
"""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from epsim._util.errors import InputError
from epsim._util.pasted_output import strip_ansi_codes
from epsim.inputs.readers.cluster_inventory import (
    ClusterInventory,
    GpuSlot,
    HostInventory,
    NicDistance,
    NicPort,
    NicSlot,
)
from epsim.inputs.readers.cluster_listings import read_listings
from epsim.inputs.readers.nvidia_smi_topo import PCIE_LEVELS

_NVIDIA_SMI_TIMEOUT_S = 60
_FARTHEST = NicDistance(PCIE_LEVELS.index("SYS"), "SYS")


def read_system_file(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def list_folder(folder: Path, prefix: str = "") -> list[Path] | None:
    try:
        return sorted(path for path in folder.iterdir() if path.name.startswith(prefix))
    except OSError:
        return None


def has_imex_channel(root: Path) -> bool | None:
    """Returns whether this process may open an IMEX channel, or None if no NVIDIA device file is visible."""
    channels = list_folder(root / "dev/nvidia-caps-imex-channels", "channel")
    if channels is None and not list_folder(root / "dev", "nvidia"):
        return None
    return any(os.access(channel, os.R_OK) for channel in channels or ())


def read_ports(root: Path) -> tuple[NicPort, ...] | None:
    """Returns every port of every RDMA device, or None if sysfs does not show them."""
    if (devices := list_folder(root / "sys/class/infiniband")) is None:
        return None
    ports = []
    for device in devices:
        part_id = re.fullmatch(r"MT(\d+)", read_system_file(device / "hca_type") or "")
        vendor_id = re.fullmatch(r"0x[\da-f]{4}", read_system_file(device / "device/vendor") or "")
        for port in list_folder(device / "ports") or ():
            state = read_system_file(port / "state")
            rate = re.match(r"\d+(?:\.\d+)?", read_system_file(port / "rate") or "")
            ports.append(
                NicPort(
                    device=device.name,
                    active=state.endswith("ACTIVE") if state else None,
                    gbit=float(rate[0]) if rate else None,
                    link_layer=read_system_file(port / "link_layer"),
                    part_id=int(part_id[1]) if part_id else None,
                    vendor_id=int(vendor_id[0], 16) if vendor_id else None,
                )
            )
    return tuple(ports)


def read_usable_ports(root: Path) -> tuple[NicPort, ...]:
    """Returns the active ports of the RDMA devices that this process may open.

    A container's sysfs often lists all of the host's devices, although its /dev has only some of them, or none.
    """
    device_files = list_folder(root / "dev/infiniband", "uverbs") or ()
    # A name is None if sysfs does not say which device the file belongs to. Then it may be any of them.
    names = {
        read_system_file(root / "sys/class/infiniband_verbs" / path.name / "ibdev")
        for path in device_files
        if os.access(path, os.R_OK | os.W_OK)
    }
    return tuple(port for port in read_ports(root) or () if port.active and names & {port.device, None})


def _run_nvidia_smi(*arguments: str) -> str:
    """Returns the output of nvidia-smi, which is empty if the command is missing or fails."""
    try:
        process = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, errors="replace", timeout=_NVIDIA_SMI_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return strip_ansi_codes(process.stdout) if process.returncode == 0 else ""


def read_free_memory_gib() -> float | None:
    """Returns the free memory of the GPU that has the least, or None if nvidia-smi does not show it."""
    listing = _run_nvidia_smi("--query-gpu=memory.free", "--format=csv,noheader")
    free_mib = [int(mib) for mib in re.findall(r"^(\d+) MiB$", listing, re.MULTILINE)]
    return round(min(free_mib) / 1024, 2) if free_mib else None


def read_inventory(root: Path, ports: tuple[NicPort, ...] | None) -> ClusterInventory:
    """Returns all of the host's GPUs and NICs, whether or not this process can use them."""
    gpu_listing = _run_nvidia_smi("--query-gpu=name,compute_cap", "--format=csv,noheader")
    gpus = re.findall(r"^(.+?), *(?:(\d+)\.(\d))?", gpu_listing, re.MULTILINE)
    if not gpus:
        for folder in list_folder(root / "proc/driver/nvidia/gpus") or ():
            # The driver does not list the compute capability, so its two groups are empty.
            gpus += re.findall(r"^Model:\s*(.+)()()", read_system_file(folder / "information") or "", re.MULTILINE)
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


def read_visible_host(root: Path, gpu_uuids: Sequence[str], ports: Sequence[NicPort]) -> HostInventory:
    """Returns the part of the host that a run can use: the GPUs with those UUIDs, in that order, and those ports."""
    host = read_inventory(root, None).host
    uuid_listing = _run_nvidia_smi("--query-gpu=uuid,index", "--format=csv,noheader")
    labels = {uuid: f"GPU{index}" for uuid, index in re.findall(r"^(GPU-\S+), *(\d+)", uuid_listing, re.MULTILINE)}
    indices = {slot.label: index for index, slot in enumerate(host.gpus if host else ())}
    visible = [indices[labels[uuid]] for uuid in gpu_uuids if labels.get(uuid) in indices]
    if host is None or len(visible) < len(gpu_uuids):
        return with_ports(_host_without_topology(len(gpu_uuids), ()), ports)
    return with_ports(with_gpus(host, visible), ports)


def with_gpus(host: HostInventory, indices: Sequence[int]) -> HostInventory:
    """Returns the host with only the GPUs of those indices, in that order."""
    islands = host.nvlink_islands and tuple(
        tuple(indices.index(gpu) for gpu in island if gpu in indices) for island in host.nvlink_islands
    )
    return replace(host, gpus=tuple(host.gpus[index] for index in indices), nvlink_islands=islands)


def with_ports(host: HostInventory, ports: Sequence[NicPort]) -> HostInventory:
    """Returns the host with one NIC for each device among `ports`. A device that it lacks is far from every GPU."""
    known = {nic.label: index for index, nic in enumerate(host.nics)}
    port_by_device = {port.device: port for port in ports}
    nics = tuple(
        NicSlot(label=name, place=host.nics[known[name]].place if name in known else ("socket0",), ports=(port,))
        for name, port in port_by_device.items()
    )
    gpus = tuple(
        replace(gpu, nics=tuple(gpu.nics[known[name]] if name in known else _FARTHEST for name in port_by_device))
        for gpu in host.gpus
    )
    return replace(host, gpus=gpus, nics=nics)
