"""Converts what cluster listings say into the keys of a topology file, and assumes what they leave out.

Each assumption is recorded as a line of the `assumed` list. A line starts with the topology key that overrides it.
"""

from typing import Any

from epsim.inputs.nics_from_listings import nic_keys, select_nics, select_scale_out_ports
from epsim.inputs.readers.cluster_inventory import ClusterInventory, FabricSummary, HostInventory, NicPort
from epsim.job.topology import part_catalogue

TopologyKeys = dict[str, Any]

MAX_NODES = 512
"""The most nodes that are taken from a fabric listing."""

_GPU_BY_NVLINKS = {18: "h100", 6: "h100", 8: "h800"}
_GPU_BY_SM_VERSION = {80: "a100", 86: "l20", 89: "l20", 90: "h100", 100: "b200", 103: "b300", 120: "l20"}
_CLOSEST_CATALOGUE_GPU = {"a800": "a800"}  # This serves the variants that have no part of their own.
_GRACE_CPU_AFFINITY = "0-71"  # A Grace CPU has 72 cores.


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
            ports = select_scale_out_ports(inventory.ports)
            table |= nic_keys(ports, table.get("gpu", ""), assumed)
            if len(ports) < len(inventory.ports):
                reason = "the others are down, or of another kind, rate or link layer" if ports else "none is up"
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
    nics = select_nics(host, listed_ports, assumed)
    keys: TopologyKeys = {"gpu": gpu, "gpus_per_node": len(host.gpus)}
    keys |= nic_keys([nic.ports[0] for nic in nics], gpu, assumed)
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
