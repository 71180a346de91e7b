"""Tells a NIC's kind from its vendor id, its card type or its name, and says how epsim simulates that kind.

The link layer is not enough: older rdma-core prints InfiniBand for EFA, and Omni-Path's driver always does.
The ids and the driver names are those of rdma-core's providers (691953d8d) and of the PCI ID database.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from epsim.inputs.readers.cluster_inventory import NicPort


class NicKind(NamedTuple):
    """A family of NICs that share a driver."""

    title: str
    names: str
    """A pattern for the start of the device's name, as its driver gives it, or of `ibstat`'s CA type."""
    vendor_ids: tuple[int, ...] = ()
    keys: Mapping[str, object] = {}
    """The keys of a topology file that follow from the kind. Without `network`, the link layer decides."""
    link_layer: str = ""
    """The real link layer, if the tools print another."""
    not_modelled: str = ""
    """What epsim lacks for this kind, if its `network` is only the nearest that epsim has."""


def _on_roce(part: str) -> dict[str, object]:
    return {"network": "roce", "nic": part}


_NO_GPU_POSTING = {"mlx5_queues": False, "gpu_can_post": False}
_INTEL = 0x8086

# ibv_devinfo prints Mellanox's IEEE number, 0x02c9, as the vendor id.
CONNECTX = NicKind("NVIDIA ConnectX (mlx5)", r"mlx5|MT41[1-9]\d|MT416\d\d", (0x15B3, 0x02C9))
EFA = NicKind("AWS EFA", r"efa", (0x1D0F,), {"network": "efa"}, "EFA")
_CONNECTX_3 = NicKind("ConnectX-3 (mlx4)", r"mlx4|MT4099|MT410\d", (), _NO_GPU_POSTING)
_OMNI_PATH = NicKind(
    "Omni-Path (hfi1)", r"hfi1|opa[opsx][\da-f]", (0x1175,), {"network": "tcp"}, "Omni-Path", "PSM2 and libfabric"
)
_OTHER = NicKind(
    "another vendor's NIC",
    r"iw[opsx][\da-f]|iWARP|mana|hns|qedr|cxgb|usnic",
    (),
    {"network": "roce", **_NO_GPU_POSTING},
)
_KINDS = (
    CONNECTX,
    EFA,
    NicKind("Alibaba eRDMA", r"erdma", (0x1DED,), _on_roce("erdma"), not_modelled="eRDMA's own transport"),
    NicKind("Broadcom (bnxt_re)", r"bnxt|Broadcom", (0x14E4,), _on_roce("thor2")),
    NicKind("AMD Pollara (ionic)", r"ionic", (0x1DD8,), _on_roce("pollara")),
    NicKind("Intel (irdma)", r"irdma|i40iw", (_INTEL,), _on_roce("e810")),
    NicKind("HPE Slingshot (cxi)", r"cxi\d|hsn\d", (0x17DB, 0x1590), {"network": "tcp"}, "Slingshot", "libfabric"),
    _OMNI_PATH,
    NicKind("software RDMA (rxe or siw)", r"rxe|siw", (0xFFFFFF,), {"network": "tcp"}, not_modelled="software RDMA"),
    _CONNECTX_3,
    _OTHER,
)
# udev names a device by its protocol and its PCI address. "rdma" is for one that is not InfiniBand, RoCE, iWARP or OPA.
_NAME_OF_OTHER_PROTOCOL = re.compile(r"rdma(?:[Pp]\d|[osx][\da-f])")


def identify_nic(port: NicPort) -> NicKind | None:
    """Returns the port's kind, or None if the listings do not tell it, as with udev's name `rocep1s0` alone."""
    labels = (port.device, port.card_type or "")
    by_name = next((kind for kind in _KINDS if any(re.match(kind.names, label) for label in labels)), None)
    by_vendor = next((kind for kind in _KINDS if port.vendor_id in kind.vendor_ids), None)
    if port.vendor_id == _INTEL and port.link_layer != "Ethernet":
        return _OMNI_PATH
    if by_name is _CONNECTX_3:
        return by_name
    if kind := by_vendor or by_name:
        return kind
    # mlx5 always states a card type that starts with MT.
    is_other = port.vendor_id or (port.card_type and not port.card_type.startswith("MT"))
    return _OTHER if is_other and not looks_like_efa(port) else None


def looks_like_efa(port: NicPort) -> bool:
    """Returns whether the port has no usual protocol and no known vendor. In GPU clusters, only EFA is like that."""
    is_named_so = _NAME_OF_OTHER_PROTOCOL.match(port.device) and port.link_layer != "Ethernet"
    return not port.vendor_id and bool(is_named_so or port.link_layer in ("Unspecified", "Unknown"))


def likely_kind(port: NicPort) -> NicKind | None:
    """Returns the port's kind, or EFA if the port only looks like it."""
    return identify_nic(port) or (EFA if looks_like_efa(port) else None)


def link_layer(port: NicPort) -> str | None:
    """Returns the port's real link layer, which for some kinds is not the one that the tools print."""
    kind = likely_kind(port)
    return (kind and kind.link_layer) or port.link_layer
