"""The switches, adapters and cables of an InfiniBand fabric, as `ibnetdiscover` lists them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from statistics import median, median_high

import networkx as nx

from epsim._util.errors import InputError
from epsim.inputs.readers.cluster_inventory import ClusterInventory, Fabric

START = re.compile(r'^[ \t]*(Switch|Ca|Hca|Rt)[ \t]+\d+[ \t]+"([^"\n]+)"(?:[ \t]*#[ \t]*"([^"\n]*)")?', re.MULTILINE)

_CABLE = re.compile(r'\s*\[(\d+)\][^"]{0,60}"([^"]+)"\[(\d+)\].*\b(\d{1,2})x([A-Z]DR(?:10)?)\b')
_LANE_GBIT = {"SDR": 2, "DDR": 4, "QDR": 8, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}
_HOST = re.compile(r"(?!(?:localhost|ubuntu|ufm\S*) )(\S+) (?:HCA-\d+|mlx\w+|ib\w+)$")


@dataclass
class _Record:
    is_switch: bool
    description: str
    cables: dict[str, tuple[str, str, float, int]] = field(default_factory=dict)
    """By port: the peer, its port, the rate in Gb/s and the line."""


def read_ibnetdiscover(text: str) -> ClusterInventory:
    """Raises `InputError` unless every cable is listed alike from both of its ends."""
    records = _records(text)
    _check_cables(records)
    # Each switch lists its own SHARP engine as an adapter.
    adapters = {name for name, r in records.items() if not r.is_switch and "Aggregation Node" not in r.description}
    switches = {name for name, record in records.items() if record.is_switch}

    def rates(name: str, peers: set[str]) -> list[float]:
        return [gbit for peer, _, gbit, _ in records[name].cables.values() if peer in peers]

    spines = _spines(records, switches, adapters)
    leaves = sorted(name for name in switches - spines if rates(name, adapters))
    if not leaves:
        raise InputError("no switch in this fabric has an adapter")
    hosts = Counter(named[1] for name in adapters if (named := _HOST.match(records[name].description)))
    links = Counter(gbit for leaf in leaves for gbit in rates(leaf, adapters))
    link_gbit, nics_per_node = links.most_common(1)[0][0], median_high(hosts.values() or [1])
    ratios = [sum(rates(leaf, adapters)) / up for leaf in leaves if (up := sum(rates(leaf, switches)))]
    fabric = Fabric(
        nodes=len(hosts) or len(adapters),
        nodes_per_leaf=median_high(len(rates(leaf, adapters)) for leaf in leaves),
        nics_per_node=nics_per_node,
        link_gbit=link_gbit,
        oversubscription=round(max(median(ratios or [1.0]), 1.0), 2),
        details={
            "switches": len(switches),
            "leaf_switches": len(leaves),
            "spine_switches": len(switches) - len(leaves),
            "ca_records": len(records) - len(switches),
            "aggregation_node_records": len(records) - len(switches) - len(adapters),
            "named_compute_hosts": len(hosts),
            "switch_to_switch_cables": sum(len(rates(name, switches)) for name in switches) // 2,
            "leaf_uplinks_histogram": dict(sorted(Counter(len(rates(leaf, switches)) for leaf in leaves).items())),
            "worst_oversubscription": round(max(ratios, default=1.0), 2),
        },
    )
    slow, unnamed = sum(count for gbit, count in links.items() if gbit < link_gbit), len(adapters) - hosts.total()
    notes = [f"{slow} adapters' links are slower than {link_gbit:g} Gb/s"] * bool(slow)
    notes += [f"{unnamed} adapters name no compute host"] * bool(unnamed)
    return ClusterInventory(formats=("ibnetdiscover",), fabric=fabric, notes=tuple(notes))


def _spines(records: dict[str, _Record], switches: set[str], adapters: set[str]) -> set[str]:
    """A spine may have a management host, so the tiers are told by the cabling and not by who has an adapter."""
    graph = nx.Graph(
        (name, c[0]) for name in sorted(switches) for c in records[name].cables.values() if c[0] in switches
    )
    served = {name: sum(cable[0] in adapters for cable in records[name].cables.values()) for name in switches}
    return {name for name in graph if 4 * served[name] < median(served[peer] for peer in graph[name])}


def _records(text: str) -> dict[str, _Record]:
    records: dict[str, _Record] = {}
    record = None
    for number, line in enumerate(text.split("\n"), start=1):
        if start := START.match(line):
            if start[2] in records:
                raise InputError(f"line {number}: {start[2]:.40} is listed twice")
            record = records[start[2]] = _Record(start[1] == "Switch", start[3] or "")
        elif record and re.match(r"\s*\[\d", line):
            if not (cable := _CABLE.match(line[:400])) or cable[5] not in _LANE_GBIT:
                raise InputError(
                    f"line {number}: expected a port, its peer and a speed such as 4xNDR; is it cut short?"
                )
            record.cables[cable[1]] = cable[2], cable[3], float(int(cable[4]) * _LANE_GBIT[cable[5]]), number
    return records


def _check_cables(records: dict[str, _Record]) -> None:
    for name, record in records.items():
        for port, (peer, peer_port, gbit, line) in record.cables.items():
            back = records[peer].cables.get(peer_port) if peer in records else None
            if back is None:
                raise InputError(f"line {line}: {peer:.40} does not list this cable; the listing is cut short")
            if back[:3] != (name, port, gbit):
                raise InputError(f"line {line}: line {back[3]} lists the other end of this cable differently")
