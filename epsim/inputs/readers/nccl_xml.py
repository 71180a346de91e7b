"""Reads one host from NCCL's topology XML: a dump from `NCCL_TOPO_DUMP_FILE`, or a cloud provider's hint file."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import ErrorString

import networkx as nx
from defusedxml import ElementTree

from epsim._util.errors import InputError
from epsim.inputs.readers.cluster_inventory import (
    MAX_DEVICES,
    ClusterInventory,
    GpuSlot,
    HostInventory,
    NicDistance,
    NicPort,
    NicSlot,
    PciePath,
)

# Matches the start of: <system version="1">
SYSTEM_TAG = re.compile(r"<system[\s>]")
# Matches the start of: <!ENTITY a "b">
_DECLARATION = re.compile(r"<!(?:DOCTYPE|ENTITY)")
# Matches <!-- a comment -->, and also a comment that is never closed.
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
# Finds 32.0 in "32.0 GT/s PCIe".
_LINK_SPEED = re.compile(r"(\d{1,3}(?:\.\d)?) *GT/s")
_INTEGER = re.compile(r"-?\d{1,9}")
_HEX_ID = re.compile(r"0x[\da-fA-F]{1,4}")

_MAX_PCIE_DEPTH = 16
# These class prefixes, vendor ids and device ids are from the PCI ID database.
_DISPLAY_CLASS, _NETWORK_CLASS, _NVSWITCH_CLASS = "0x03", "0x02", "0x0680"
_FABRIC_CLASSES = ("0x0207", "0x0208")  # InfiniBand, and Omni-Path, whose driver calls it InfiniBand too
_NVIDIA_VENDOR, _AMAZON_VENDOR = "0x10de", "0x1d0f"
_GPU_BY_DEVICE_ID = {
    "0x20b0": "A100",
    "0x20b2": "A100",
    "0x2324": "H800",
    "0x2329": "H20",
    "0x2330": "H100",
    "0x2335": "H200",
    "0x26ba": "L20",
    "0x2901": "B200",
    "0x2941": "GB200",
    "0x3182": "B300",
}


class _PciEndpoint(NamedTuple):
    """A `pci` element that has no other below it, and so is a device and not a switch."""

    pci: Element
    place: PciePath
    numa: int | None

    @property
    def bus_id(self) -> str:
        return self.pci.get("busid", "")


def read_nccl_xml(text: str) -> ClusterInventory:
    """Returns the host that the XML describes.

    Raises `InputError` if the XML is invalid, declares entities, lists no GPU or describes several hosts.
    """
    system = _parse_system_element(text)
    gpus, nics = _find_gpus_and_nics(system, text)
    # Only a dump has a `gpu` element for every GPU. A hint file gives neither the GPUs' order nor their NVLinks.
    gpu_elements = [element for gpu in gpus if (element := gpu.pci.find("gpu")) is not None]
    if is_dump := len(gpu_elements) == len(gpus):
        gpus.sort(key=lambda gpu: _get_integer(gpu.pci.findall("gpu")[0], "dev") or 0)
    nvlink_islands, nvlinks = _read_nvlinks(gpus) if is_dump else (None, None)
    rdma_nets = [net for net in system.iter("net") if _is_rdma(net)]
    host = HostInventory(
        gpus=tuple(
            GpuSlot(label=gpu.bus_id, place=gpu.place, numa=gpu.numa, nics=tuple(_distance(gpu, nic) for nic in nics))
            for gpu in gpus
        ),
        nics=tuple(NicSlot(label=nic.bus_id, place=nic.place, ports=_read_ports(nic.pci)) for nic in nics),
        nvlink_islands=nvlink_islands,
        nvlinks=nvlinks,
        gpu_name=_GPU_BY_DEVICE_ID.get(gpus[0].pci.get("device", "").lower()),
        sm_version=_get_integer(gpu_elements[0], "sm") if gpu_elements else None,
        pcie_gbytes_s=min(filter(None, (_read_pcie_gbytes_s(gpu.pci) for gpu in gpus)), default=None),
        gpudirect_rdma=any(net.get("gdr") != "0" for net in rdma_nets) if rdma_nets else None,
    )
    notes = []
    if len({gpu.pci.get("device") for gpu in gpus}) > 1:
        notes.append("the host has several GPU models, and epsim uses the first for all GPUs")
    return ClusterInventory(formats=("NCCL topology XML",), host=host, notes=tuple(notes))


def _parse_system_element(text: str) -> Element:
    """Parses the one `system` element and ignores the text around it. Errors give line numbers in `text`."""
    if declaration := _DECLARATION.search(text):
        line_number = text.count("\n", 0, declaration.start()) + 1
        raise InputError(
            f"line {line_number}: XML entities and DOCTYPE are not supported, and NCCL writes none; remove them"
        )
    uncommented = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    if not (start := SYSTEM_TAG.search(uncommented)):
        raise InputError("the system element is inside a comment")
    body, closing_tag, rest = uncommented[start.start() :].partition("</system>")
    lines_before = uncommented.count("\n", 0, start.start())
    if second := SYSTEM_TAG.search(rest):
        line_number = lines_before + (body + rest[: second.start()]).count("\n") + 1
        raise InputError(f"line {line_number}: there is a second system element; keep only one")
    try:
        return ElementTree.fromstring((body + closing_tag).rstrip())
    except ParseError as error:
        reason = ErrorString(error.code) if closing_tag else "it is cut short"
        raise InputError(f"line {lines_before + error.position[0]}: not valid XML: {reason}") from None


def _find_gpus_and_nics(system: Element, text: str) -> tuple[list[_PciEndpoint], list[_PciEndpoint]]:
    """Returns the GPUs and the NICs in the file's order. `text` serves only to give an error its line number."""
    if len({cpu.get("host_hash") for cpu in system.iter("cpu")} - {None}) > 1:
        raise InputError("the cpu elements belong to several hosts; keep only those of one host_hash")
    endpoints = [
        endpoint
        for socket, cpu in enumerate(system.iter("cpu"))
        for endpoint in _walk_pci_tree(cpu, (f"socket{socket}",), _get_integer(cpu, "numaid"))
    ]
    gpus = [endpoint for endpoint in endpoints if _is_gpu(endpoint.pci)]
    nics = [endpoint for endpoint in endpoints if _is_nic(endpoint.pci)]
    if not gpus:
        raise InputError("this NCCL topology lists no GPUs; set NCCL_TOPO_DUMP_FILE to have NCCL write a complete one")
    if max(len(gpus), len(nics), len(endpoints) // 4) > MAX_DEVICES:
        raise InputError(f"the limit is {MAX_DEVICES} GPUs and {MAX_DEVICES} NICs per host")
    bus_ids = [endpoint.bus_id for endpoint in endpoints]
    if repeated := [bus_id for bus_id in bus_ids if bus_id and bus_ids.count(bus_id) > 1]:
        line_number = text.count("\n", 0, max(text.rfind(f'busid="{repeated[0]}"'), 0)) + 1
        raise InputError(f"line {line_number}: the bus id {repeated[0]:.40} appears twice")
    return gpus, nics


def _walk_pci_tree(parent: Element, place: PciePath, numa: int | None) -> Iterator[_PciEndpoint]:
    if len(place) > _MAX_PCIE_DEPTH:
        raise InputError(f"the pci elements are nested more than {_MAX_PCIE_DEPTH} deep")
    for index, pci in enumerate(parent.findall("pci")):
        if pci.find("pci") is None:
            yield _PciEndpoint(pci, place, numa)
        else:
            # A switch's bus id may be made up, so the switch is named by its position.
            yield from _walk_pci_tree(pci, (*place, f"{place[-1].replace('socket', 'pcie')}.{index}"), numa)


def _is_gpu(pci: Element) -> bool:
    # Another vendor's device of the display class is the host's VGA controller.
    is_nvidia = pci.get("vendor", _NVIDIA_VENDOR).lower() == _NVIDIA_VENDOR
    return pci.find("gpu") is not None or (pci.get("class", "").startswith(_DISPLAY_CLASS) and is_nvidia)


def _is_nic(pci: Element) -> bool:
    return pci.find("nic") is not None or pci.get("class", "").startswith(_NETWORK_CLASS)


def _is_rdma(net: Element) -> bool:
    """Returns False for a socket interface, which NCCL lists with port 0."""
    return net.get("port") != "0"


def _get_integer(element: Element, attribute: str) -> int | None:
    """Returns None if the attribute is missing, empty or negative."""
    if not (value := element.get(attribute, "").strip()):
        return None
    if not _INTEGER.fullmatch(value):
        raise InputError(f'a {element.tag} element has {attribute}="{value:.40}": expected a whole number')
    return int(value) if int(value) >= 0 else None


def _distance(gpu: _PciEndpoint, nic: _PciEndpoint) -> NicDistance:
    """Ranks a NIC as nearer the more of its PCIe path it shares with the GPU."""
    num_shared = len(set(gpu.place) & set(nic.place))
    return NicDistance(-num_shared, ("other cpu", "same cpu", "switch")[min(num_shared, 2)])


def _read_ports(pci: Element) -> tuple[NicPort, ...]:
    """Returns one port per `net` element, or one unnamed port if there is none, as in a hint file."""
    link_layer = "InfiniBand" if pci.get("class", "").startswith(_FABRIC_CLASSES) else "Ethernet"
    vendor_id = int(vendor, 16) if _HEX_ID.fullmatch(vendor := pci.get("vendor", "")) else None
    # Amazon's ordinary Ethernet adapter has the same vendor and class as EFA.
    is_rdma = vendor != _AMAZON_VENDOR or pci.get("device", "0xef").lower().startswith("0xef")
    ports = tuple(
        NicPort(
            device=net.get("name", ""),
            gbit=(_get_integer(net, "speed") or 0) / 1000 or None,  # NCCL writes the speed in Mb/s.
            link_layer=link_layer,
            card=net.get("guid"),
            vendor_id=vendor_id,
            is_rdma=is_rdma and _is_rdma(net),
        )
        for net in pci.iter("net")
    )
    return ports or (NicPort(device="", link_layer=link_layer, vendor_id=vendor_id, is_rdma=is_rdma),)


def _read_pcie_gbytes_s(pci: Element) -> float | None:
    speed, lanes = _LINK_SPEED.match(pci.get("link_speed", "")), _get_integer(pci, "link_width")
    # PCIe's 128b/130b encoding carries 128 bits of data in every 130.
    return round(float(speed[1]) * lanes / 8 * 128 / 130, 1) if speed and lanes else None


def _read_nvlinks(gpus: list[_PciEndpoint]) -> tuple[tuple[tuple[int, ...], ...], int]:
    """Returns the groups of GPUs that NVLink connects, and the fewest links from a GPU to a peer or to NVSwitches."""
    index_by_bus_id = {gpu.bus_id.lower(): index for index, gpu in enumerate(gpus)}
    graph, link_counts = nx.empty_graph(len(gpus)), []
    for index, gpu in enumerate(gpus):
        links_to_switches = 0
        for link in gpu.pci.iter("nvlink"):
            if link.get("tclass", "").startswith(_NVSWITCH_CLASS):
                graph.add_edge(index, "nvswitch")
                links_to_switches += _get_integer(link, "count") or 1
            elif (peer := index_by_bus_id.get(link.get("target", "").lower(), index)) != index:
                graph.add_edge(index, peer)
                link_counts.append(_get_integer(link, "count") or 1)
        if links_to_switches:
            link_counts.append(links_to_switches)
    groups = (tuple(sorted(group - {"nvswitch"})) for group in nx.connected_components(graph))
    return tuple(groups), min(link_counts, default=0)
