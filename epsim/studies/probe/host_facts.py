"""Reads this host's GPUs, NICs, driver settings and package versions, without privileges."""

import os
import re
import resource
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from epsim import libraries
from epsim._util.errors import UnavailableError
from epsim.backends.gpu import driver_queries
from epsim.backends.gpu.host_inventory import (
    has_imex_channel,
    list_folder,
    read_free_memory_gib,
    read_inventory,
    read_ports,
    read_system_file,
)
from epsim.inputs.readers.cluster_inventory import ClusterInventory
from epsim.inputs.resolve.ignored_settings import is_tuning_variable
from epsim.studies.probe.rdma_setup import Bond, read_bonds, read_rdma_core_version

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
    free_memory_gib: float | None
    """The free memory of the GPU that has the least."""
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
    bonds: Mapping[str, Bond]
    memlock_unlimited: bool
    imex_channel: bool | None
    versions: Mapping[str, str | None]
    env: Mapping[str, str]
    """The environment variables that the libraries read, except those that look like secrets."""


def read_host_facts(root: Path) -> HostFacts:
    """Reads the proc, sys and dev folders in `root`, and queries nvidia-smi and the CUDA driver."""
    ports, params = read_ports(root), read_system_file(root / "proc/driver/nvidia/params")
    modules = read_system_file(root / "proc/modules")
    version = re.search(r"\b\d{3,}\.\d+(?:\.\d+)?\b", read_system_file(root / "proc/driver/nvidia/version") or "")
    verbs_devices = list_folder(root / "dev/infiniband", "uverbs")
    peer_memory_paths = "sys/module/nvidia_peermem", "sys/kernel/mm/memory_peers/nv_mem"
    num_sms, orders_rdma_writes = _read_cuda_attributes()

    def has_module(name: str, *paths: str) -> bool | None:
        if any(os.access(root / path, os.F_OK) for path in paths):
            return True
        return None if modules is None else bool(re.search(rf"^{name} ", modules, re.MULTILINE))

    def has_parameter(pattern: str) -> bool | None:
        return None if params is None else bool(re.search(pattern, params, re.MULTILINE))

    return HostFacts(
        inventory=read_inventory(root, ports),
        num_sms=num_sms,
        free_memory_gib=read_free_memory_gib(),
        orders_rdma_writes=orders_rdma_writes,
        driver_version=version[0] if version else None,
        stream_mem_ops=has_parameter(r"^EnableStreamMemOPs: *1\b"),
        peer_mapping_override=has_parameter(r"^RegistryDwords:.*\bPeerMappingOverride=(?:0x)?1\b"),
        gdrcopy=has_module("gdrdrv", "dev/gdrdrv"),
        peer_memory_module=has_module("(?:nvidia_peermem|nv_peer_mem)", *peer_memory_paths),
        verbs_access=any(os.access(path, os.R_OK | os.W_OK) for path in verbs_devices or ()) if ports else None,
        bonds=read_bonds(root),
        memlock_unlimited=resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY,
        imex_channel=has_imex_channel(root),
        versions=_read_versions() | {name: read_rdma_core_version(root, name) for name in ("libibverbs", "libmlx5")},
        env={
            name: value
            for name, value in sorted(os.environ.items())
            if _is_library_variable(name) and not _SECRET_VARIABLE.search(name)
        },
    )


def _read_versions() -> dict[str, str | None]:
    """Returns the versions of the dependencies and of each library's package.

    A library may be installed under a longer name, as sgl-deep-ep provides `deep_ep`. That name is then listed too.
    """
    versions = {name: _installed_version(packages) for name, packages in _PACKAGES.items()}
    installed = sorted({canonicalize_name(found.name or "") for found in metadata.distributions()})
    for package in dict.fromkeys(filter(None, (library.python_package for library in libraries.find_all()))):
        if package not in versions:
            own_name = canonicalize_name(package)
            other_names = [name for name in installed if name != own_name and f"-{own_name}-" in f"-{name}-"]
            versions[package] = _installed_version((package, *other_names))
            versions |= {name: _installed_version((name,)) for name in other_names}
    return versions


def _is_library_variable(name: str) -> bool:
    return is_tuning_variable(name) or any(name in library.other_host_variables for library in libraries.find_all())


def _installed_version(packages: tuple[str, ...]) -> str | None:
    return next((found.version for name in packages for found in metadata.distributions(name=name)), None)


def _read_cuda_attributes() -> tuple[int | None, bool | None]:
    """Returns the number of SMs, and whether the GPU orders GPUDirect RDMA writes. Both need a CUDA driver."""
    try:
        cuda = driver_queries.AttributeReader()
        return cuda.num_sms(), cuda.orders_rdma_writes()
    except UnavailableError:
        return None, None
