"""Describes the machine that the ranks run on as a scenario's cluster, so that the prediction is for that machine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from epsim._util.errors import UnavailableError
from epsim.backends.gpu import host_inventory
from epsim.backends.gpu.machine import Machine
from epsim.formats.scenario import Cluster
from epsim.inputs.readers.cluster_inventory import ClusterInventory, HostInventory, NicPort
from epsim.inputs.topology_from_listings import TopologyKeys, build_topology_table
from epsim.job.topology import part_catalogue
from epsim.job.topology.hca_list import nvshmem_accepts


class UnknownGpuError(UnavailableError):
    """epsim ships no part for this GPU, so kernels can run on it but their times cannot be predicted."""


def machine_cluster(
    machine: Machine, ep: int, *, num_software_nics: int, env: Mapping[str, str] | None = None
) -> Cluster:
    """Returns the cluster of the GPUs that `ep` ranks use on `machine`, and of the NICs that serve those GPUs.

    A host with no usable NIC gets `num_software_nics`. `env` is the scenario's `stack.env`, which may choose other NICs
    than the nearest. Raises `UnavailableError` if the ranks cannot share the GPUs evenly, and else `UnknownGpuError`
    if there is no part for the GPU.
    """
    num_hosts = machine.num_hosts
    num_gpus = min(ep, machine.num_gpus * num_hosts)
    if ep % num_gpus or num_gpus % num_hosts:
        raise UnavailableError(f"{ep} ranks cannot share this machine's {num_gpus} GPUs evenly")
    part, gpus_per_host = _part_name(machine), num_gpus // num_hosts
    has_nvlink = machine.nvlink or machine.nvlink_spans_hosts

    table: TopologyKeys = {"nvswitches": int(has_nvlink), "nics_per_node": machine.num_nics, "assumed": []}
    if machine.host:
        host = host_inventory.with_gpus(machine.host, range(gpus_per_host))
        host = host_inventory.with_ports(host, _chosen_ports(machine.ports, env or {}))
        table = _host_table(host, part, has_nvlink=has_nvlink)
    if not table["nics_per_node"]:
        table |= _software_nic_keys(table, num_software_nics)

    # Within one host, nothing that was assumed about the network or the rack matters.
    assumed = [line for line in table["assumed"] if num_hosts > 1 and not line.startswith("nodes_per_nvlink_domain:")]
    if machine.nvlink_spans_hosts:
        table["nodes_per_nvlink_domain"] = num_hosts
        assumed.append(f"nodes_per_nvlink_domain: {num_hosts}, since this host is in a multi-node NVLink clique")
    real = {
        "num_sms": machine.num_sms,
        "orders_rdma_writes": machine.orders_rdma_writes,
        "memory_gib": machine.memory_bytes / 2**30,
    }
    table |= {
        "title": "This machine",
        "gpu": part_catalogue.load_gpu(part).model_dump() | real,
        "nodes": num_hosts,
        "gpus_per_node": gpus_per_host,
        "imex_channel": machine.has_imex_channel,
        "assumed": assumed,
    }
    return Cluster(topology=table, ranks_per_gpu=ep // num_gpus)


def with_similar_gpu(machine: Machine) -> Machine:
    """Returns the machine under the name of the shipped GPU of the nearest generation, to choose defaults by."""
    names = part_catalogue.list_shipped_names(part_catalogue.PARTS / "gpus")
    nearest = min(names, key=lambda name: abs(part_catalogue.load_gpu(name).sm_version - machine.sm_version))
    return replace(machine, gpu_name=nearest)


def _part_name(machine: Machine) -> str:
    if name := part_catalogue.match_shipped_gpu(machine.gpu_name):
        return name
    folder = part_catalogue.PARTS / "gpus"
    raise UnknownGpuError(f"there is no description of the {machine.gpu_name}; add one to {folder}")


def _chosen_ports(ports: Sequence[NicPort], env: Mapping[str, str]) -> Sequence[NicPort]:
    """Returns the ports that NVSHMEM's variables leave, so that each GPU gets the nearest of those.

    If they leave none, it returns all, and the library's model then reports that the variables hide every NIC.
    """
    return [port for port in ports if nvshmem_accepts(port.device, env)] or ports


def _host_table(host: HostInventory, part: str, *, has_nvlink: bool) -> TopologyKeys:
    """Returns the topology that `epsim probe` gives the host. `has_nvlink` says that all its GPUs are NVLink peers."""
    if has_nvlink:
        islands = [list(range(len(host.gpus)))]
    else:
        islands = [list(island) for island in host.nvlink_islands or () if len(island) > 1]
    table = build_topology_table(ClusterInventory(host=replace(host, nvlink_islands=())), part)
    # This is set here because a listing drops an island of one GPU, which multi-node NVLink still joins to others.
    table["host"]["nvlink_islands"] = islands
    return table


def _software_nic_keys(table: TopologyKeys, count: int) -> TopologyKeys:
    """Returns the keys that add `count` NICs of the default rate, spread evenly over the GPUs."""
    if "host" not in table:
        return {"nics_per_node": count}
    places = table["host"]["gpus"]
    nics = [{"place": places[index * len(places) // count]} for index in range(count)]
    return {"nics_per_node": count, "host": table["host"] | {"nics": nics}}
