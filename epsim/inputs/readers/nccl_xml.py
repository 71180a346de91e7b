"""NCCL's topology XML: a dump from `NCCL_TOPO_DUMP_FILE`, or a cloud's hint file."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import ErrorString

import networkx as nx
from defusedxml import ElementTree

from epsim._util.errors import InputError
from epsim.inputs.readers.cluster_inventory import (
    MAX_DEVICES,
    ClusterInventory,
    GpuSlot,
    Host,
    NicSlot,
    Place,
    Port,
    Reach,
)

START = re.compile(r"<system[\s>]")

_MAX_DEPTH = 16
_NVSWITCH_CLASS, _INFINIBAND_CLASS, _AMAZON = "0x0680", "0x0207", "0x1d0f"
# From the PCI ID database.
_GPU_NAMES = {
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

Found = tuple[Element, Place, int | None]
"""A PCI device, its place and its NUMA node."""


def read_nccl_xml(text: str) -> ClusterInventory:
    """Raises `InputError`, also for a file that declares entities."""
    system = _parse(text)
    if len({cpu.get("host_hash") for cpu in system.iter("cpu")} - {None}) > 1:
        raise InputError("its cpu elements are of several hosts; keep those of one host_hash")
    devices = [
        found
        for number, cpu in enumerate(system.iter("cpu"))
        for found in _devices(cpu, (f"socket{number}",), _integer(cpu, "numaid"))
    ]
    bus_ids = [pci.get("busid", "") for pci, _, _ in devices]
    gpus = [found for found in devices if _is(found[0], "0x03", "gpu")]
    nics = [found for found in devices if _is(found[0], "0x02", "nic")]
    if not gpus:
        raise InputError("this NCCL topology lists no GPUs; have NCCL write a whole one with NCCL_TOPO_DUMP_FILE")
    if max(len(gpus), len(nics), len(devices) // 4) > MAX_DEVICES:
        raise InputError(f"the limit is {MAX_DEVICES} GPUs in a host, and as many NICs")
    if twice := [bus_id for bus_id in bus_ids if bus_id and bus_ids.count(bus_id) > 1]:
        line = text.count("\n", 0, max(text.rfind(f'busid="{twice[0]}"'), 0)) + 1
        raise InputError(f"line {line}: the bus id {twice[0]:.40} is there twice")
    elements = [element for pci, _, _ in gpus if (element := pci.find("gpu")) is not None]
    if is_dump := len(elements) == len(gpus):
        gpus.sort(key=lambda found: _integer(found[0].findall("gpu")[0], "dev") or 0)
    p2p_groups, nvlinks = _nvlink([pci for pci, _, _ in gpus]) if is_dump else (None, None)
    rdma_nets = [net for net in system.iter("net") if _is_rdma(net)]
    host = Host(
        gpus=tuple(
            GpuSlot(
                label=pci.get("busid", ""), place=place, numa=numa, nics=tuple(_reach(place, nic[1]) for nic in nics)
            )
            for pci, place, numa in gpus
        ),
        nics=tuple(NicSlot(label=pci.get("busid", ""), place=place, ports=_ports(pci)) for pci, place, _ in nics),
        nvlink_islands=p2p_groups,
        nvlinks=nvlinks,
        gpu_name=_GPU_NAMES.get(gpus[0][0].get("device", "").lower()),
        sm_version=_integer(elements[0], "sm") if elements else None,
        pcie_gbytes_s=min(filter(None, (_pcie_gbytes_s(pci) for pci, _, _ in gpus)), default=None),
        gpudirect_rdma=any(net.get("gdr") != "0" for net in rdma_nets) if rdma_nets else None,
    )
    notes = ["its NICs are EFA, which is simulated as RoCE, and on which IBGDA and GDAKI do not run"] * any(
        pci.get("vendor") == _AMAZON for pci, _, _ in nics
    )
    notes += ["its GPUs are of several kinds, and the first is taken"] * (len({g[0].get("device") for g in gpus}) > 1)
    return ClusterInventory(formats=("NCCL topology XML",), host=host, notes=tuple(notes))


def _parse(text: str) -> Element:
    if declared := re.search(r"<!(?:DOCTYPE|ENTITY)", text):
        line = text.count("\n", 0, declared.start()) + 1
        raise InputError(f"line {line}: XML entities and DOCTYPE are not read, and NCCL writes none; remove them")
    uncommented = re.sub(r"<!--.*?(?:-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text, flags=re.DOTALL)
    if not (start := START.search(uncommented)):
        raise InputError("its system element is inside a comment")
    body, end, rest = uncommented[start.start() :].partition("</system>")
    lines_before = uncommented.count("\n", 0, start.start())
    if second := START.search(rest):
        line = lines_before + (body + rest[: second.start()]).count("\n") + 1
        raise InputError(f"line {line}: a second system element; keep one")
    try:
        return ElementTree.fromstring((body + end).rstrip())
    except ParseError as error:
        reason = ErrorString(error.code) if end else "it is cut short"
        raise InputError(f"line {lines_before + error.position[0]}: not valid XML: {reason}") from None


def _devices(parent: Element, place: Place, numa: int | None) -> Iterator[Found]:
    if len(place) > _MAX_DEPTH:
        raise InputError(f"its pci elements nest more than {_MAX_DEPTH} deep")
    for number, pci in enumerate(parent.findall("pci")):
        if pci.find("pci") is None:
            yield pci, place, numa
        else:
            # Switches' bus ids may be made up, so they are named by position.
            yield from _devices(pci, (*place, f"{place[-1].replace('socket', 'pcie')}.{number}"), numa)


def _is(pci: Element, class_prefix: str, child: str) -> bool:
    is_display = child == "gpu" and pci.get("vendor", "0x10de").lower() != "0x10de"
    return pci.find(child) is not None or (pci.get("class", "").startswith(class_prefix) and not is_display)


def _integer(element: Element, key: str) -> int | None:
    if not (value := element.get(key, "").strip()):
        return None
    if not re.fullmatch(r"-?\d{1,9}", value):
        raise InputError(f'{element.tag} has {key}="{value:.40}": expected a whole number')
    return int(value) if int(value) >= 0 else None


def _reach(gpu: Place, nic: Place) -> Reach:
    shared = len(set(gpu) & set(nic))
    return Reach(-shared, ("other cpu", "same cpu", "switch")[min(shared, 2)])


def _is_rdma(net: Element) -> bool:
    """NCCL lists socket interfaces too, as port 0."""
    return net.get("port") != "0"


def _ports(pci: Element) -> tuple[Port, ...]:
    layer = "InfiniBand" if pci.get("class", "").startswith(_INFINIBAND_CLASS) else "Ethernet"
    ports = tuple(
        Port(
            device=net.get("name", ""),
            gbit=(_integer(net, "speed") or 0) / 1000 or None,
            link_layer=layer,
            card=net.get("guid"),
            is_rdma=_is_rdma(net),
        )
        for net in pci.iter("net")
    )
    return ports or (Port(device="", link_layer=layer),)


def _pcie_gbytes_s(pci: Element) -> float | None:
    speed, width = re.match(r"(\d{1,3}(?:\.\d)?) *GT/s", pci.get("link_speed", "")), _integer(pci, "link_width")
    # 128b/130b encoding.
    return round(float(speed[1]) * width / 8 * 128 / 130, 1) if speed and width else None


def _nvlink(gpus: list[Element]) -> tuple[tuple[tuple[int, ...], ...], int]:
    numbers = {pci.get("busid", "").lower(): number for number, pci in enumerate(gpus)}
    graph, counts = nx.empty_graph(len(gpus)), []
    for number, pci in enumerate(gpus):
        to_switches = 0
        for link in pci.iter("nvlink"):
            if link.get("tclass", "").startswith(_NVSWITCH_CLASS):
                graph.add_edge(number, "nvswitch")
                to_switches += _integer(link, "count") or 1
            elif (peer := numbers.get(link.get("target", "").lower(), number)) != number:
                graph.add_edge(number, peer)
                counts.append(_integer(link, "count") or 1)
        counts += [to_switches] * bool(to_switches)
    p2p_groups = (tuple(sorted(group - {"nvswitch"})) for group in nx.connected_components(graph))
    return tuple(p2p_groups), min(counts, default=0)
