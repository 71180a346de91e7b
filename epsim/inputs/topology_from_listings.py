"""Converts what cluster listings say into the keys of a topology file, and assumes what they leave out.

Each assumption is recorded as a line of the `assumed` list. A line starts with the topology key that overrides it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from epsim.inputs.readers.cluster_inventory import ClusterInventory, FabricSummary, HostInventory, NicPort, NicSlot
from epsim.job.topology import part_catalogue

TopologyKeys = dict[str, Any]

MAX_NODES = 512
"""The most nodes that are taken from a fabric listing."""

_GPU_BY_NVLINKS = {18: "h100", 6: "h100", 8: "h800"}
_GPU_BY_SM_VERSION = {80: "a100", 86: "l20", 89: "l20", 90: "h100", 100: "b200", 103: "b300", 120: "l20"}
_CLOSEST_CATALOGUE_GPU = {"a800": "a800"}  # This serves the variants that have no part of their own.
_GRACE_CPU_AFFINITY = "0-71"  # A Grace CPU has 72 cores.
_USUAL_NIC_GBIT_BY_GPU = {"a100": 200.0, "a800": 200.0, "l20": 200.0, "l40s": 200.0, "b300": 800.0, "gb300": 800.0}
_NETWORK_BY_LINK_LAYER = {"Ethernet": "roce", "EFA": "efa"}
_DEFAULT_NIC_GBIT = 400.0


def build_topology_table(inventory: ClusterInventory, gpu: str | None = None) -> TopologyKeys:
    """Returns the keys of a topology file for `inventory`. `gpu` names the GPU model, which is otherwise guessed."""
    assumed: list[str] = []
    gpu = gpu and part_catalogue.gpu_part_name(gpu)
    table: TopologyKeys = {"format": 1, "title": f"From {', '.join(inventory.formats)}"}
    if inventory.host:
        table |= _host_keys(inventory.host, inventory.ports, gpu or _guess_gpu(inventory.host, assumed), assumed)
    else:
        base = "nvl72" if inventory.fabric and inventory.fabric.nodes_per_block else "h100-ib"
        table |= {"base": base} | ({"gpu": gpu} if gpu else {})
        assumed.append(f"gpu: the nodes are those of {base}, since no listing shows a host's GPUs")
        if inventory.ports is not None:
            ports = _select_scale_out_ports(inventory.ports)
            table |= _nic_keys(ports, table.get("gpu", ""), assumed)
            if len(ports) < len(inventory.ports):
                reason = "the others are down, or of another rate or link layer" if ports else "none is up"
                assumed.append(f"nics_per_node: {len(ports)} of {len(inventory.ports)} ports, since {reason}")
    if inventory.fabric:
        table |= _fabric_keys(inventory.fabric, table, assumed)
    elif table["nics_per_node"]:
        assumed.append("oversubscription: none, with rail-optimised leaves, since no listing shows the fabric")
    return table | {"assumed": assumed}


def _guess_gpu(host: HostInventory, assumed: list[str]) -> str:
    """Returns the catalogue GPU that the listing names, or else the one that best fits the host's other facts."""
    if host.gpu_name and (named := part_catalogue.match_shipped_gpu(host.gpu_name)):
        return named
    closest = next((gpu for name, gpu in _CLOSEST_CATALOGUE_GPU.items() if name in (host.gpu_name or "").lower()), None)
    by_sm_version = _GPU_BY_SM_VERSION.get(host.sm_version or 0)
    if closest:
        guess = closest
    elif host.nvlinks == 18 and len(host.gpus) == 4 and host.gpus[0].cpus == _GRACE_CPU_AFFINITY:
        guess = "gb200"
    elif host.nvlinks:
        by_nvlinks = _GPU_BY_NVLINKS.get(host.nvlinks, "a100")
        guess = by_sm_version if by_sm_version in ("a100", "b200", "b300") else by_nvlinks
    elif host.nvlinks == 0 and len(host.gpus) > 1:
        guess = by_sm_version or "l20"
    else:
        # The thresholds separate the x16 rates of PCIe 6, 5 (63 GB/s) and 4.
        pcie_gbytes_s = host.pcie_gbytes_s or 63
        guess = by_sm_version or ("b300" if pcie_gbytes_s > 70 else "h100" if pcie_gbytes_s > 35 else "a100")
    reason = f"epsim has no part for the {host.gpu_name}" if host.gpu_name else "the model is not stated"
    assumed.append(f"gpu: {guess}, since {reason}")
    return guess


def _host_keys(
    host: HostInventory, listed_ports: tuple[NicPort, ...] | None, gpu: str, assumed: list[str]
) -> TopologyKeys:
    nics = _select_nics(host, listed_ports, assumed)
    keys: TopologyKeys = {"gpu": gpu, "gpus_per_node": len(host.gpus)}
    keys |= _nic_keys([nic.ports[0] for nic in nics], gpu, assumed)
    if host.gpudirect_rdma is False:
        keys["gpudirect_rdma"] = False
    nic_paths = [nic.place for nic in nics]
    if nics and all(min(slot.nics).level == "SYS" for slot in host.gpus):
        nic_paths = [host.gpus[index * len(host.gpus) // len(nics)].place for index in range(len(nics))]
        assumed.append("host: each NIC is beside a GPU, since SYS to every NIC usually means that PCIe is hidden")
    host_table: TopologyKeys = {
        "gpus": ["/".join(slot.place) for slot in host.gpus],
        "nics": [
            {"place": "/".join(path)} | ({"gbit": gbit} if gbit and gbit < keys["nic_gbit"] else {})
            for path, gbit in zip(nic_paths, (nic.ports[0].gbit for nic in nics), strict=True)
        ],
    }
    if host.nvlink_islands is not None:
        host_table["nvlink_islands"] = [list(group) for group in host.nvlink_islands if len(group) > 1]
    elif len(host.gpus) > 1:
        assumed.append("host: all its GPUs share NVLink if that model has it, since the listing does not say")
    if gpu.lower().startswith("gb"):
        assumed.append("nodes_per_nvlink_domain: 1, since a tray does not show its rack; NVL72 has 18")
    link_keys = {"nvlinks": host.nvlinks, "pcie_gbytes_s": host.pcie_gbytes_s}
    return keys | {"host": host_table | {key: value for key, value in link_keys.items() if value}}


def _select_scale_out_ports(ports: Sequence[NicPort], *, any_rate: bool = False) -> list[NicPort]:
    """Returns the RDMA ports that are up and have the link layer and rate with the most total bandwidth.

    The other ports are taken to serve storage or management. With `any_rate`, only the link layer must match.
    """

    def port_type(port: NicPort) -> tuple[str | None, float | None]:
        return port.link_layer, None if any_rate else port.gbit

    up = [port for port in ports if port.is_rdma and port.active is not False]
    total_gbit = Counter[tuple[str | None, float | None]]()
    for port in up:
        total_gbit[port_type(port)] += round(port.gbit or 1)
    selected = [port for port in up if port_type(port) == total_gbit.most_common(1)[0][0]]
    # Padding the numbers sorts mlx5_2 before mlx5_10.
    return sorted(selected, key=lambda port: re.sub(r"\d+", lambda number: number[0].zfill(4), port.device))


def _select_nics(host: HostInventory, listed_ports: tuple[NicPort, ...] | None, assumed: list[str]) -> list[NicSlot]:
    """Returns a one-port NIC for each port that a GPU uses, in the GPUs' order, which is the order of the rails.

    `listed_ports` come from a tool such as `ibstat`, and replace the host's own ports of the same name.
    """
    # Active ports sort last, so that a device with several ports is represented by an active one.
    listed_by_name = {port.device: port for port in sorted(listed_ports or (), key=lambda port: bool(port.active))}
    # Each entry is a NIC's index and one of its ports.
    ports = [(nic, listed_by_name.get(port.device, port)) for nic, slot in enumerate(host.nics) for port in slot.ports]
    unlisted = [port.device or host.nics[nic].label for nic, port in ports if port.device not in listed_by_name]
    if listed_ports and unlisted:
        assumed.append(f"host: {', '.join(unlisted)} up, since the list of adapters does not have them")
    usable = _select_scale_out_ports([port for _, port in ports if port.link_layer], any_rate=True)
    ports = [(nic, port) for nic, port in ports if port in usable or not port.link_layer]
    used = [ports[index] for index in _assign_ports_to_gpus(host, ports)]
    if len(used) < len(ports):
        assumed.append(f"nics_per_node: {len(used)} of {len(ports)} ports, since each GPU uses only its nearest")
    if any(port.active is None for _, port in used) and not listed_ports:
        assumed.append("host: the NICs are up, which only ibstat, ibstatus or ibv_devinfo can tell")
    return [replace(host.nics[nic], ports=(port,)) for nic, port in used]


def _assign_ports_to_gpus(host: HostInventory, ports: list[tuple[int, NicPort]]) -> list[int]:
    """Gives each GPU one port: the nearest, then the fastest, then the least used.

    `ports` holds (NIC index, port) pairs. Returns the indices of the pairs in use, in the order of their GPUs.
    """
    if not ports:
        return []
    distances = [[slot.nics[nic] for nic, _ in ports] for slot in host.gpus]
    gpus_by_port: dict[int, list[int]] = {}
    # The GPUs that are nearest to a NIC choose first, so that a distant GPU does not take their port.
    for gpu in sorted(range(len(host.gpus)), key=lambda gpu: min(distances[gpu])):
        costs = [
            (distances[gpu][index], -(port.gbit or 0), len(gpus_by_port.get(index, ())))
            for index, (_, port) in enumerate(ports)
        ]
        gpus_by_port.setdefault(costs.index(min(costs)), []).append(gpu)
    return sorted(gpus_by_port, key=gpus_by_port.__getitem__)


def _nic_keys(ports: list[NicPort], gpu: str, assumed: list[str]) -> TopologyKeys:
    if not ports:
        return {"nics_per_node": 0}
    names = [port.device for port in ports]
    gbit = max((port.gbit for port in ports if port.gbit), default=None)
    link_layer = next((port.link_layer for port in ports if port.link_layer), None)
    has_roce_names = any(word in name for name in names for word in ("roce", "bond"))
    keys: TopologyKeys = {
        "nics_per_node": len(ports),
        "nic_gbit": gbit or _USUAL_NIC_GBIT_BY_GPU.get(gpu, _DEFAULT_NIC_GBIT),
        "network": _NETWORK_BY_LINK_LAYER.get(link_layer or ("Ethernet" if has_roce_names else ""), "infiniband"),
    }
    if not gbit:
        assumed.append(f"nic_gbit: {keys['nic_gbit']:g}, since no listing gives the rate")
    if not link_layer:
        assumed.append(f"network: {keys['network']}, since no listing gives the link layer")
    # NIC0 is a column label of `nvidia-smi topo -m`, not a device name.
    return keys | ({"nic_names": names} if all(names) and not names[0].startswith("NIC") else {})


def _fabric_keys(fabric: FabricSummary, table: TopologyKeys, assumed: list[str]) -> TopologyKeys:
    """Returns the fabric's keys, and removes from `assumed` the earlier assumptions that the fabric settles."""
    keys: TopologyKeys = {"nodes": min(fabric.nodes, MAX_NODES), "oversubscription": fabric.oversubscription}
    if fabric.nodes > MAX_NODES:
        assumed.append(f"nodes: {MAX_NODES} of the {fabric.nodes}, which is more than one job spans")
    if fabric.nodes_per_block:
        keys |= {"nodes_per_nvlink_domain": fabric.nodes_per_block, "imex_channel": True}
        assumed[:] = [line for line in assumed if not line.startswith("nodes_per_nvlink_domain:")]
        assumed.append("imex_channel: each block is an NVLink domain, with an IMEX channel")
    else:
        keys["nodes_per_leaf"] = fabric.nodes_per_leaf
        assumed.append(
            f"nodes_per_leaf: every leaf is like the median one, with a rail of {fabric.nodes_per_leaf} nodes"
        )
    if fabric.link_gbit:
        keys |= {"nic_gbit": fabric.link_gbit, "network": "infiniband"}
        keys["nics_per_node"] = table.get("nics_per_node", fabric.nics_per_node)
        assumed[:] = [line for line in assumed if not line.startswith(("nic_gbit:", "network:"))]
    else:
        assumed.append("oversubscription: none, since Slurm gives no bandwidths")
    return {key: value for key, value in keys.items() if value is not None}
