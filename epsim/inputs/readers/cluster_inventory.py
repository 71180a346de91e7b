"""The facts about a cluster that its listings give, in one form for all tools.

A listing is the output of a tool such as `nvidia-smi topo -m` or `ibstat`. A field is `None` if no listing gives it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

MAX_DEVICES = 128
"""The most GPUs that one host may have. The same limit applies to its NICs."""

PciePath = tuple[str, ...]
"""A CPU socket, then the PCIe switches between it and a device, such as `("socket0", "pcie1")`."""


class NicDistance(NamedTuple):
    """The distance from a GPU to a NIC. The nearer of two NICs compares as less."""

    distance: int
    level: str
    """The name that users see for this distance, such as PIX or SYS."""


@dataclass(frozen=True, kw_only=True)
class NicPort:
    """One port of a NIC. `epsim inspect --json` prints the field names as keys."""

    device: str
    """The name of the device that the port belongs to, such as mlx5_0."""
    active: bool | None = None
    gbit: float | None = None
    """The link rate in Gb/s."""
    link_layer: str | None = None
    physical_state: str | None = None
    card: str | None = None
    """A GUID that all ports of one card share."""
    part_id: int | None = None
    """The vendor's part number, such as 4129 for ConnectX-7."""
    vendor_id: int | None = None
    card_type: str | None = None
    """The CA type that `ibstat` prints, such as MT4129."""
    is_rdma: bool = True


@dataclass(frozen=True, kw_only=True)
class GpuSlot:
    """A GPU's position in its host."""

    label: str
    place: PciePath
    numa: int | None = None
    cpus: str | None = None
    """The CPU affinity as the listing prints it, such as 0-31,64-95."""
    nics: tuple[NicDistance, ...] = ()
    """The distance to each of the host's NICs, in the host's order."""

    @property
    def nearest_nics(self) -> list[int]:
        """The indices of all NICs at the shortest distance."""
        return [nic for nic, distance in enumerate(self.nics) if distance == min(self.nics)]


@dataclass(frozen=True, kw_only=True)
class NicSlot:
    """A NIC's position in its host, and its ports."""

    label: str
    place: PciePath
    ports: tuple[NicPort, ...]


@dataclass(frozen=True, kw_only=True)
class HostInventory:
    """The GPUs and NICs of one host, and the links between them."""

    gpus: tuple[GpuSlot, ...]
    nics: tuple[NicSlot, ...]
    nvlink_islands: tuple[tuple[int, ...], ...] | None = None
    """The groups of GPU indices that NVLink connects. A GPU without NVLink is a group of one."""
    nvlinks: int | None = None
    """The n of NVn. With an NVSwitch it counts all links of a GPU, and otherwise the links between two GPUs."""
    gpu_name: str | None = None
    sm_version: int | None = None
    pcie_gbytes_s: float | None = None
    gpudirect_rdma: bool | None = None


@dataclass(frozen=True, kw_only=True)
class FabricSummary:
    """The size and shape of the network between hosts. `epsim inspect --json` prints the field names as keys."""

    nodes: int
    """The size of the largest set of nodes that can reach each other."""
    nodes_per_leaf: int | None = None
    nodes_per_block: int | None = None
    """The size of a block in Slurm's block plugin, which epsim treats as an NVLink domain."""
    nics_per_node: int | None = None
    link_gbit: float | None = None
    oversubscription: float | None = None
    details: dict[str, object] = field(default_factory=dict)
    """Further facts that `epsim inspect` shows and the simulator does not use."""


@dataclass(frozen=True, kw_only=True)
class ClusterInventory:
    """Everything that one or more listings say about a cluster."""

    formats: tuple[str, ...] = ()
    """The names of the formats that were read."""
    host: HostInventory | None = None
    ports: tuple[NicPort, ...] | None = None
    """The ports that a port listing such as `ibstat` shows."""
    fabric: FabricSummary | None = None
    notes: tuple[str, ...] = ()
    """Remarks for the user about anything unusual in the listings."""
