"""Reads the switches, HCAs and cables of an InfiniBand fabric from the output of `ibnetdiscover`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from statistics import median, median_high
from typing import NamedTuple

import networkx as nx

from epsim._util.errors import InputError
from epsim.inputs.readers.cluster_inventory import ClusterInventory, FabricSummary

# Matches: Ca  1 "H-0002c903"  # "gpu01 HCA-1"
DEVICE_HEADING = re.compile(
    r'^[ \t]*(?P<kind>Switch|Ca|Hca|Rt)[ \t]+\d+[ \t]+"(?P<name>[^"\n]+)"(?:[ \t]*#[ \t]*"(?P<description>[^"\n]*)")?',
    re.MULTILINE,
)
# Matches the start of a cable's line: [1
_CABLE_START = re.compile(r"\s*\[\d")
# Matches: [1]  "S-fc6a1c03"[17]  # "leaf01" lid 4 4xNDR
_CABLE = re.compile(
    r'\s*\[(?P<port>\d+)\][^"]{0,60}"(?P<peer>[^"]+)"\[(?P<peer_port>\d+)\]'
    r".*\b(?P<lanes>\d{1,2})x(?P<speed>[A-Z]DR(?:10)?)\b"
)
# Matches "gpu01 HCA-1" and "gpu01 mlx5_0". Default host names and UFM management servers do not match.
_COMPUTE_HOST_DESCRIPTION = re.compile(r"(?!(?:localhost|ubuntu|ufm\S*) )(?P<host>\S+) (?:HCA-\d+|mlx\w+|ib\w+)$")
_GBIT_PER_LANE = {"SDR": 2, "DDR": 4, "QDR": 8, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}


class _Cable(NamedTuple):
    peer: str
    peer_port: str
    gbit: float
    line_number: int


@dataclass
class _FabricDevice:
    is_switch: bool
    description: str
    cables: dict[str, _Cable] = field(default_factory=dict)
    """The cable in each of the device's ports, by port number."""


def read_ibnetdiscover(text: str) -> ClusterInventory:
    """Summarises the fabric by its median leaf. Raises `InputError` unless both ends of every cable agree."""
    devices = _parse_devices(text)
    _check_cables(devices)
    switches = {name for name, device in devices.items() if device.is_switch}
    # A switch's SHARP engine is listed as an HCA, with the description "Aggregation Node".
    hcas = {name for name in devices.keys() - switches if "Aggregation Node" not in devices[name].description}

    def rates_gbit(name: str, peers: set[str]) -> list[float]:
        return [cable.gbit for cable in devices[name].cables.values() if cable.peer in peers]

    leaves = sorted(name for name in switches - _find_spines(devices, switches, hcas) if rates_gbit(name, hcas))
    if not leaves:
        raise InputError("no switch in this fabric is connected to an HCA")
    downlinks_gbit = [rates_gbit(leaf, hcas) for leaf in leaves]
    uplinks_gbit = [rates_gbit(leaf, switches) for leaf in leaves]
    ratios = [sum(down) / sum(up) for down, up in zip(downlinks_gbit, uplinks_gbit, strict=True) if sum(up)]
    links_by_gbit = Counter(gbit for rates in downlinks_gbit for gbit in rates)
    link_gbit = links_by_gbit.most_common(1)[0][0]
    hcas_by_host = Counter(
        match["host"] for name in hcas if (match := _COMPUTE_HOST_DESCRIPTION.match(devices[name].description))
    )
    fabric = FabricSummary(
        nodes=len(hcas_by_host) or len(hcas),
        nodes_per_leaf=median_high(map(len, downlinks_gbit)),
        nics_per_node=median_high(hcas_by_host.values() or [1]),
        link_gbit=link_gbit,
        oversubscription=round(max(median(ratios or [1.0]), 1.0), 2),
        details={
            "switches": len(switches),
            "leaf_switches": len(leaves),
            "spine_switches": len(switches) - len(leaves),
            "ca_records": len(devices) - len(switches),
            "aggregation_node_records": len(devices) - len(switches) - len(hcas),
            "named_compute_hosts": len(hcas_by_host),
            "switch_to_switch_cables": sum(len(rates_gbit(name, switches)) for name in switches) // 2,
            "leaf_uplinks_histogram": dict(sorted(Counter(map(len, uplinks_gbit)).items())),
            "worst_oversubscription": round(max(ratios, default=1.0), 2),
        },
    )
    notes = []
    if num_slow := sum(count for gbit, count in links_by_gbit.items() if gbit < link_gbit):
        notes.append(f"{num_slow} HCA links are slower than {link_gbit:g} Gb/s")
    if num_unnamed := len(hcas) - hcas_by_host.total():
        notes.append(f"the descriptions of {num_unnamed} HCAs do not name a compute host")
    return ClusterInventory(formats=("ibnetdiscover",), fabric=fabric, notes=tuple(notes))


def _find_spines(devices: dict[str, _FabricDevice], switches: set[str], hcas: set[str]) -> set[str]:
    """Returns the switches that have less than a quarter as many HCAs as their median neighbour.

    Having no HCA would be too strict a test, because a management host may be connected to a spine.
    """
    peers = {name: [cable.peer for cable in devices[name].cables.values()] for name in sorted(switches)}
    graph = nx.Graph((name, peer) for name in peers for peer in peers[name] if peer in switches)
    num_hcas = {name: sum(peer in hcas for peer in peers[name]) for name in switches}
    return {name for name in graph if 4 * num_hcas[name] < median(num_hcas[peer] for peer in graph[name])}


def _parse_devices(text: str) -> dict[str, _FabricDevice]:
    devices: dict[str, _FabricDevice] = {}
    device = None
    for line_number, line in enumerate(text.split("\n"), start=1):
        if heading := DEVICE_HEADING.match(line):
            if (name := heading["name"]) in devices:
                raise InputError(f"line {line_number}: {name:.40} is listed twice")
            device = devices[name] = _FabricDevice(heading["kind"] == "Switch", heading["description"] or "")
        elif device and _CABLE_START.match(line):
            if not (cable := _CABLE.match(line[:400])) or cable["speed"] not in _GBIT_PER_LANE:
                raise InputError(
                    f"line {line_number}: expected a port, its peer and a speed such as 4xNDR; "
                    "the listing may be cut short"
                )
            gbit = float(int(cable["lanes"]) * _GBIT_PER_LANE[cable["speed"]])
            device.cables[cable["port"]] = _Cable(cable["peer"], cable["peer_port"], gbit, line_number)
    return devices


def _check_cables(devices: dict[str, _FabricDevice]) -> None:
    for name, device in devices.items():
        for port, (peer, peer_port, gbit, line_number) in device.cables.items():
            other_end = devices[peer].cables.get(peer_port) if peer in devices else None
            if other_end is None:
                raise InputError(f"line {line_number}: {peer:.40} does not list this cable; the listing is cut short")
            if (other_end.peer, other_end.peer_port, other_end.gbit) != (name, port, gbit):
                raise InputError(
                    f"line {line_number}: line {other_end.line_number} lists the other end of this cable differently"
                )
