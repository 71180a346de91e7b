"""What listings say about a cluster, whichever tool printed them. `None` is what they do not say."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAX_DEVICES = 128
"""GPUs in one host, and as many NICs."""

Place = tuple[str, ...]
"""A CPU socket, then the PCIe switches on the way down to a device."""


class Reach(NamedTuple):
    """How far a NIC is from a GPU. Less is nearer."""

    distance: int
    level: str


@dataclass(frozen=True, kw_only=True)
class Port:
    device: str
    active: bool | None = None
    gbit: float | None = None
    link_layer: str | None = None
    physical_state: str | None = None
    card: str | None = None
    """Equal for the ports of one card."""
    part_id: int | None = None
    is_rdma: bool = True


@dataclass(frozen=True, kw_only=True)
class GpuSlot:
    label: str
    place: Place
    numa: int | None = None
    cpus: str | None = None
    nics: tuple[Reach, ...] = ()

    @property
    def nearest_nics(self) -> list[int]:
        return [nic for nic, reach in enumerate(self.nics) if reach == min(self.nics)]


@dataclass(frozen=True, kw_only=True)
class NicSlot:
    label: str
    place: Place
    ports: tuple[Port, ...]


@dataclass(frozen=True, kw_only=True)
class Host:
    gpus: tuple[GpuSlot, ...]
    nics: tuple[NicSlot, ...]
    nvlink_islands: tuple[tuple[int, ...], ...] | None = None
    """A GPU without NVLink is an island alone."""
    nvlinks: int | None = None
    """The n of NVn: a GPU's total behind a switch, and a pair's otherwise."""
    gpu_name: str | None = None
    sm_version: int | None = None
    pcie_gbytes_s: float | None = None
    gpudirect_rdma: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Fabric:
    nodes: int
    """The most that can reach each other."""
    nodes_per_leaf: int | None = None
    nodes_per_block: int | None = None
    nics_per_node: int | None = None
    link_gbit: float | None = None
    oversubscription: float | None = None
    details: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ClusterInventory:
    formats: tuple[str, ...] = ()
    host: Host | None = None
    ports: tuple[Port, ...] | None = None
    fabric: Fabric | None = None
    notes: tuple[str, ...] = ()
    """What is odd about the listings."""
