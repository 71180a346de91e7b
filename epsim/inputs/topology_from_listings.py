"""From what listings say about a cluster to the keys of a topology file. What they leave out is assumed, and listed."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from epsim.inputs.readers.cluster_inventory import ClusterInventory, Fabric, Host, NicSlot, Port
from epsim.job.topology import part_catalogue

Keys = dict[str, Any]

MAX_NODES = 512

_BY_NVLINKS = {18: "h100", 6: "h100", 8: "h800"}
_BY_SM_VERSION = {80: "a100", 86: "l20", 89: "l20", 90: "h100", 100: "b200", 103: "b300", 120: "l20"}
_TWINS = {"a800": "a100"}
_NIC_GBIT = {"a100": 200.0, "l20": 200.0, "b300": 800.0, "gb300": 800.0}


def topology_table(inventory: ClusterInventory, gpu: str | None = None) -> Keys:
    """`assumed` has a sentence for each guess, led by the key that overrides it."""
    assumed: list[str] = []
    table: Keys = {"format": 1, "title": f"From {', '.join(inventory.formats)}"}
    if inventory.host:
        table |= _host_keys(inventory.host, inventory.ports, gpu or _guess_gpu(inventory.host, assumed), assumed)
    else:
        base = "nvl72" if inventory.fabric and inventory.fabric.nodes_per_block else "h100-ib"
        table |= {"base": base} | ({"gpu": gpu} if gpu else {})
        assumed.append(f"gpu: the nodes are those of {base}, since no listing shows a host's GPUs")
        if inventory.ports is not None:
            ports = _compute_ports(inventory.ports)
            table |= _nic_keys(ports, table.get("gpu", ""), assumed)
            if len(ports) < len(inventory.ports):
                why = "the others are down, or of another rate or link layer" if ports else "none is up"
                assumed.append(f"nics_per_node: {len(ports)} of {len(inventory.ports)} ports, since {why}")
    if inventory.fabric:
        table |= _fabric_keys(inventory.fabric, table, assumed)
    elif table["nics_per_node"]:
        assumed.append("oversubscription: none, with rail-optimised leaves, since no listing shows the fabric")
    return table | {"assumed": assumed}


def _guess_gpu(host: Host, assumed: list[str]) -> str:
    if host.gpu_name and (named := part_catalogue.gpu_called(host.gpu_name)):
        return named
    twin = next((part for word, part in _TWINS.items() if word in (host.gpu_name or "").lower()), None)
    by_sm = _BY_SM_VERSION.get(host.sm_version or 0)
    if twin:
        guess = twin
    elif host.nvlinks == 18 and len(host.gpus) == 4 and host.gpus[0].cpus == "0-71":
        guess = "gb200"  # Grace has 72 cores
    elif host.nvlinks:
        by_links = _BY_NVLINKS.get(host.nvlinks, "a100")
        guess = by_sm if by_sm in ("a100", "b200", "b300") else by_links
    elif host.nvlinks == 0 and len(host.gpus) > 1:
        guess = by_sm or "l20"
    else:
        pcie = host.pcie_gbytes_s or 63
        guess = by_sm or ("b300" if pcie > 70 else "h100" if pcie > 35 else "a100")
    why = f"epsim has no part for the {host.gpu_name}" if host.gpu_name else "the model is not stated"
    assumed.append(f"gpu: {guess}, since {why}")
    return guess


def _host_keys(host: Host, ports: tuple[Port, ...] | None, gpu: str, assumed: list[str]) -> Keys:
    nics = _nics_in_use(host, ports, assumed)
    keys: Keys = {"gpu": gpu, "gpus_per_node": len(host.gpus)}
    keys |= _nic_keys([nic.ports[0] for nic in nics], gpu, assumed)
    if host.gpudirect_rdma is False:
        keys["gpudirect_rdma"] = False
    places = [nic.place for nic in nics]
    if nics and all(min(slot.nics).level == "SYS" for slot in host.gpus):
        places = [host.gpus[index * len(host.gpus) // len(nics)].place for index in range(len(nics))]
        assumed.append("host: each NIC is beside a GPU, since SYS to every NIC usually means that PCIe is hidden")
    wiring: Keys = {
        "gpus": ["/".join(slot.place) for slot in host.gpus],
        "nics": [
            {"place": "/".join(place)} | ({"gbit": gbit} if gbit and gbit < keys["nic_gbit"] else {})
            for place, gbit in zip(places, (nic.ports[0].gbit for nic in nics), strict=True)
        ],
    }
    if host.nvlink_islands is not None:
        wiring["nvlink_islands"] = [list(island) for island in host.nvlink_islands if len(island) > 1]
    elif len(host.gpus) > 1:
        assumed.append("host: all its GPUs share NVLink if that model has it, since the listing does not say")
    if gpu.lower().startswith("gb"):
        assumed.append("nodes_per_nvlink_domain: 1, since a tray does not show its rack; NVL72 has 18")
    stated = {"nvlinks": host.nvlinks, "pcie_gbytes_s": host.pcie_gbytes_s}
    return keys | {"host": wiring | {key: value for key, value in stated.items() if value}}


def _compute_ports(ports: tuple[Port, ...] | list[Port], *, any_rate: bool = False) -> list[Port]:
    """Those that are up, of the link layer and rate that carry most. The others are for storage or management."""

    def kind(port: Port) -> tuple[str | None, float | None]:
        return port.link_layer, None if any_rate else port.gbit

    up = [port for port in ports if port.is_rdma and port.active is not False]
    totals = Counter[tuple[str | None, float | None]]()
    for port in up:
        totals[kind(port)] += round(port.gbit or 1)
    chosen = [port for port in up if kind(port) == totals.most_common(1)[0][0]]
    return sorted(chosen, key=lambda port: re.sub(r"\d+", lambda number: number[0].zfill(4), port.device))


def _nics_in_use(host: Host, listed: tuple[Port, ...] | None, assumed: list[str]) -> list[NicSlot]:
    """In the order of their GPUs, which is that of the rails. A GPU takes one port: its nearest, then the fastest."""
    by_name = {port.device: port for port in sorted(listed or (), key=lambda port: bool(port.active))}
    ports = [(index, by_name.get(port.device, port)) for index, nic in enumerate(host.nics) for port in nic.ports]
    if listed and (unlisted := [p.device or host.nics[i].label for i, p in ports if p.device not in by_name]):
        assumed.append(f"host: {', '.join(unlisted)} up, since the list of adapters does not have them")
    usable = _compute_ports([port for _, port in ports if port.link_layer], any_rate=True)
    ports = [(i, port) for i, port in ports if port in usable or not port.link_layer]
    users: dict[int, list[int]] = {}
    reaches = [[slot.nics[index] for index, _ in ports] for slot in host.gpus]
    for gpu in sorted(range(len(reaches)) if ports else (), key=lambda gpu: min(reaches[gpu])):
        costs = [(reaches[gpu][n], -(port.gbit or 0), len(users.get(n, ()))) for n, (_, port) in enumerate(ports)]
        users.setdefault(costs.index(min(costs)), []).append(gpu)
    if len(users) < len(ports):
        assumed.append(f"nics_per_node: {len(users)} of {len(ports)} ports, since each GPU uses only its nearest")
    if any(ports[n][1].active is None for n in users) and not listed:
        assumed.append("host: the NICs are up, which only ibstat, ibstatus or ibv_devinfo can tell")
    return [replace(host.nics[ports[n][0]], ports=(ports[n][1],)) for n in sorted(users, key=users.__getitem__)]


def _nic_keys(ports: list[Port], gpu: str, assumed: list[str]) -> Keys:
    if not ports:
        return {"nics_per_node": 0}
    names = [port.device for port in ports]
    gbit = max((port.gbit for port in ports if port.gbit), default=None)
    layer = next((port.link_layer for port in ports if port.link_layer), None)
    looks_like_roce = any(word in name for name in names for word in ("roce", "bond"))
    keys: Keys = {
        "nics_per_node": len(ports),
        "nic_gbit": gbit or _NIC_GBIT.get(gpu, 400.0),
        "network": "roce" if layer == "Ethernet" or (not layer and looks_like_roce) else "infiniband",
    }
    if not gbit:
        assumed.append(f"nic_gbit: {keys['nic_gbit']:g}, since no listing gives the rate")
    if not layer:
        assumed.append(f"network: {keys['network']}, since no listing gives the link layer")
    return keys | ({"nic_names": names} if all(names) and not names[0].startswith("NIC") else {})


def _fabric_keys(fabric: Fabric, table: Keys, assumed: list[str]) -> Keys:
    keys: Keys = {"nodes": min(fabric.nodes, MAX_NODES), "oversubscription": fabric.oversubscription}
    if fabric.nodes > MAX_NODES:
        assumed.append(f"nodes: {MAX_NODES} of the {fabric.nodes}, which is more than one job spans")
    if fabric.nodes_per_block:
        keys |= {"nodes_per_nvlink_domain": fabric.nodes_per_block, "imex_channel": True}
        assumed[:] = [line for line in assumed if not line.startswith("nodes_per_nvlink_domain:")]
        assumed.append("imex_channel: each block is an NVLink domain, with an IMEX channel")
    else:
        keys["nodes_per_leaf"] = fabric.nodes_per_leaf
        assumed.append(f"nodes_per_leaf: every leaf is like the median one, with a rail of {fabric.nodes_per_leaf}")
    if fabric.link_gbit:
        keys |= {"nic_gbit": fabric.link_gbit, "network": "infiniband"}
        keys["nics_per_node"] = table.get("nics_per_node", fabric.nics_per_node)
        assumed[:] = [line for line in assumed if not line.startswith(("nic_gbit:", "network:"))]
    else:
        assumed.append("oversubscription: none, since Slurm gives no bandwidths")
    return {key: value for key, value in keys.items() if value is not None}
