"""Places ranks on a cluster's GPUs, and says which ranks can reach each other and over which links."""

import pickle
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import networkx as nx
import numpy as np

from epsim._util.arrays import Bools, Floats, Ints, find_equal_runs, true_indices
from epsim._util.errors import InputError
from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import ClusterAttributes
from epsim.job.topology.host_paths import SharedMemoryRoutes, paths_to_nics
from epsim.job.topology.link_table import LinkTable
from epsim.job.topology.part_catalogue import NetworkProperties
from epsim.job.topology.path_choice import PathChoice, devices_of_kind, graph_in_use, nics_by_node
from epsim.job.topology.shortest_routes import RouteTable, links_along, pad_routes, replace_routes

_NETWORK_OVERRIDES = {"ordered_delivery", "atomics", "gpu_can_post", "mlx5_queues"}


class Topology:
    """A cluster with a job's ranks placed on it. Ranks fill the GPUs in the order in which the graph lists them."""

    def __init__(
        self, cluster: nx.DiGraph, num_ranks: int, *, ranks_per_gpu: int = 1, paths: PathChoice | None = None
    ) -> None:
        """Raises `InputError` if the graph has too few GPUs."""
        self.cluster, self.paths = cluster, paths or PathChoice()
        """The cluster's whole graph, and how the library uses it. `graph` is what the library sees."""
        graph = graph_in_use(cluster, self.paths)
        gpus = devices_of_kind(graph, "gpu")
        if num_ranks > len(gpus) * ranks_per_gpu:
            raise InputError(
                f"workload.ep = {num_ranks}, but the cluster has only {len(gpus)} GPUs; add nodes or lower ep"
            )
        self.graph, self.num_ranks, self.ranks_per_gpu = graph, num_ranks, ranks_per_gpu
        self.hosts = ClusterAttributes.model_construct(**graph.graph)  # They were checked when they were read.
        """The properties that hold for the whole cluster, such as the type of network."""
        self.gpu = self.hosts.gpu
        """The type of every GPU."""
        self.gpus = [gpus[rank // ranks_per_gpu] for rank in range(num_ranks)]
        """The name of each rank's GPU in the graph."""
        self.node: Ints = np.array([graph.nodes[gpu]["node"] for gpu in self.gpus])
        """The number of each rank's node."""
        self._variants: dict[PathChoice, Topology] = {self.paths: self}
        self._link_tables: dict[tuple[nx.DiGraph, bool], LinkTable] = {}

    def using(self, **changes: Any) -> "Topology":
        """Returns the same placement with these fields of its `PathChoice` changed."""
        if (paths := replace(self.paths, **changes)) not in self._variants:
            variant = Topology(self.cluster, self.num_ranks, ranks_per_gpu=self.ranks_per_gpu, paths=paths)
            variant._variants, variant._link_tables = self._variants, self._link_tables
            self._variants[paths] = variant
        return self._variants[paths]

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process then builds the graph and its routes once, for all the jobs that have this placement."""
        original = next(iter(self._variants.values()))
        return _restore, (original._pickled_placement, self.paths)

    @cached_property
    def _pickled_placement(self) -> bytes:
        return pickle.dumps((self.cluster, self.num_ranks, self.ranks_per_gpu))

    @cached_property
    def links(self) -> LinkTable:
        """The name, kind, bandwidth and latency of each link, indexed by the link numbers that `routes` returns."""
        has_shared_memory = self.paths.p2p_reach is not None
        if (key := (self.graph, has_shared_memory)) not in self._link_tables:
            self._link_tables[key] = LinkTable(self.graph, has_shared_memory=has_shared_memory)
        return self._link_tables[key]

    @cached_property
    def hbm(self) -> Ints:
        """The link number of each rank's HBM. Ranks that share a GPU have the same one."""
        return np.array([self.links.hbm[gpu] for gpu in self.gpus])

    @cached_property
    def node_nics(self) -> dict[int, list[str]]:
        """The names of each node's NICs, by the node's number. A node without NICs has no entry."""
        return nics_by_node(self.graph)

    @cached_property
    def installed_nics(self) -> dict[int, list[str]]:
        """The same for the whole cluster, which includes the NICs that the library cannot use or counts as one."""
        return self.node_nics if self.graph is self.cluster else nics_by_node(self.cluster)

    @property
    def network_name(self) -> str:
        """The type of network that the traffic between nodes uses."""
        return "tcp" if self.paths.over_tcp else self.hosts.network

    @cached_property
    def network(self) -> NetworkProperties:
        """What that network can do."""
        usual = part_catalogue.load_link_parameters().networks[self.network_name]
        stated = {key: value for key in _NETWORK_OVERRIDES if (value := getattr(self.hosts, key)) is not None}
        return usual.model_copy(update=stated) if usual.rdma else usual

    @cached_property
    def nic_rates_gbit(self) -> list[float]:
        """The rate of each NIC that is in use, in Gb/s and in rising order. A stripe counts as one of its NICs."""
        network, rates = self.links.wires["network"], []
        for nic in {nic for nic in self.nics if nic in network}:
            gbytes_s = sum(self.links.gbytes_s[edge["link"]] for edge in network[nic].values())
            rates.append(float(8 * gbytes_s / self.graph.nodes[nic].get("count", 1)))
        return sorted(rates)

    @property
    def nic_gbit(self) -> float:
        """The median of those rates, or 0 if no NIC is in use."""
        return self.nic_rates_gbit[len(self.nic_rates_gbit) // 2] if self.nic_rates_gbit else 0.0

    @property
    def stages_through_host(self) -> bool:
        """Whether data passes through host memory on its way to and from a NIC, for want of GPUDirect RDMA."""
        return self.paths.over_tcp or self.paths.avoids_gpudirect or not self.hosts.gpudirect_rdma

    def via_shared_memory(self, sources: Ints, targets: Ints) -> Bools:
        """Returns whether each pair of ranks, unless it uses NICs, exchanges data through its node's host memory."""
        if not self.links.shared_memory or self.has_full_nvlink:
            return np.zeros(len(sources), bool)
        is_apart = (self.nvlink_domain[sources] != self.nvlink_domain[targets]) & (
            self.node[sources] == self.node[targets]
        )
        return is_apart & self._shared_memory_routes.is_beyond_p2p(sources, targets)

    @cached_property
    def num_nodes(self) -> int:
        """The number of nodes that have at least one rank."""
        return len(set(self.node.tolist()))

    @cached_property
    def ranks_share_gpu(self) -> bool:
        return len(set(self.gpus)) < self.num_ranks

    @property
    def num_sms(self) -> int:
        """The number of SMs that one rank may use. Ranks that share a GPU divide its SMs equally."""
        return max(self.gpu.num_sms // self.ranks_per_gpu, 1)

    @cached_property
    def nics_per_node(self) -> int:
        """The largest number of NICs in any node, whether or not they are used."""
        return max(map(len, self.node_nics.values()), default=0)

    @cached_property
    def gbit_per_gpu(self) -> float:
        """The total rate of the NICs in use divided by the number of ranks, in Gb/s."""
        network = self.links.wires["network"]
        links = [link for nic in set(self.nics) if nic in network for _, _, link in network.out_edges(nic, data="link")]
        return float(8 * self.links.gbytes_s[links].sum() / self.num_ranks)

    @cached_property
    def oversubscription(self) -> float:
        """The highest ratio of any leaf's bandwidth to its NICs to its uplink bandwidth, and at least 1.

        A leaf without uplinks is ignored, because it carries only its own rail's traffic.
        """
        highest, kinds = 1.0, dict(self.graph.nodes(data="kind"))
        for leaf in (name for name, kind in kinds.items() if kind == "leaf"):
            neighbours = self.graph[leaf].items()
            down_gbytes_s = sum(link["gbytes_s"] for name, link in neighbours if kinds[name] == "nic")
            if up_gbytes_s := sum(link["gbytes_s"] for name, link in neighbours if kinds[name] != "nic"):
                highest = max(highest, down_gbytes_s / up_gbytes_s)
        return round(highest, 2)

    @cached_property
    def nvlink_domain(self) -> Ints:
        """A label for each rank. Ranks have the same label if NVLink connects them or they share a GPU."""
        has_nvlink = np.array([gpu in self.links.wires["nvlink"] for gpu in self.gpus])
        # The component labels are below 2 x ranks, so a GPU without NVLink gets a label of its own above them.
        return np.where(has_nvlink, self._nvlink_routes.component, 2 * self.num_ranks + self.hbm)

    @cached_property
    def nvlink_domain_size(self) -> int:
        """The largest group size that divides the ranks into consecutive groups, each inside one NVLink domain."""
        _, domain_sizes = find_equal_runs(self.nvlink_domain)
        return int(np.gcd.reduce(domain_sizes))

    @cached_property
    def nvlink_spans_nodes(self) -> bool:
        """Whether some NVLink domain has ranks on more than one node, as in an NVL72."""
        return self._num_node_and_domain_pairs > len(set(self.nvlink_domain.tolist()))

    @cached_property
    def peer_domain(self) -> Ints:
        """A label for each rank. Ranks with the same label need no NIC: they use NVLink, PCIe or shared memory."""
        groups = nx.utils.UnionFind()
        if not self.has_full_nvlink:
            within_node = self.node if self.links.shared_memory else self._pcie_routes.component
            for nvlink, pcie in zip(self.nvlink_domain.tolist(), within_node.tolist(), strict=True):
                groups.union(("nvlink", nvlink), ("pcie", pcie))
        labels: dict[object, int] = {}
        return np.array(
            [labels.setdefault(groups["nvlink", domain], len(labels)) for domain in self.nvlink_domain.tolist()]
        )

    @cached_property
    def has_full_nvlink(self) -> bool:
        """Whether the ranks of each node are all in one NVLink domain, so that none needs PCIe to reach another."""
        return self._num_node_and_domain_pairs == self.num_nodes

    @cached_property
    def _num_node_and_domain_pairs(self) -> int:
        return len(set(zip(self.node.tolist(), self.nvlink_domain.tolist(), strict=True)))

    def on_one_network(self, ranks: Ints | int, peers: Ints) -> Bools:
        """Returns whether each rank's NIC can reach the NIC of its peer. It is false if either has no NIC."""
        return np.asarray(self._network_routes.component[ranks] == self._network_of_nic[peers])

    @cached_property
    def _network_of_nic(self) -> Ints:
        """The label of each rank's network, or -1 for a rank without a NIC."""
        return np.where([nic is not None for nic in self.nics], self._network_routes.component, -1)

    @cached_property
    def nics(self) -> list[str | None]:
        """The name of the NIC that each rank uses, or None for a rank that has none."""
        return [path[-1] if path else None for path in self._paths_to_nics]

    def routes(self, sources: Ints, targets: Ints, via_nic: Bools) -> Ints:
        """Returns the link numbers from each source rank to its target rank, as hops x pairs, padded with link 0.

        A pair uses its NICs if its `via_nic` is true. Otherwise it uses HBM if it shares a GPU, NVLink if it shares an
        NVLink domain, and else PCIe or shared memory. The caller must have checked that each pair is connected.
        """
        num_via_nic = np.count_nonzero(via_nic)
        if not num_via_nic:
            return self._routes_without_nics(sources, targets)
        # Routing every pair and then replacing some routes is faster than to fill the table in two parts.
        table = self._nic_routes.routes(sources, targets)
        if num_via_nic == len(sources):
            return table
        pairs = true_indices(~via_nic)
        return replace_routes(table, pairs, self._routes_without_nics(sources[pairs], targets[pairs]))

    def _routes_without_nics(self, sources: Ints, targets: Ints) -> Ints:
        source_hbm = self.hbm[sources]
        same_gpu = source_hbm == self.hbm[targets]
        if np.count_nonzero(same_gpu) == len(sources):
            return source_hbm[np.newaxis]
        is_apart = self.nvlink_domain[sources] != self.nvlink_domain[targets]
        has_nvlink_pair = np.count_nonzero(same_gpu | is_apart) < len(sources)
        table = self._nvlink_routes.routes(sources, targets) if has_nvlink_pair else np.zeros((0, len(sources)), int)
        if len(pairs := true_indices(same_gpu)):
            table = replace_routes(table, pairs, source_hbm[pairs][np.newaxis])
        if np.count_nonzero(is_apart):
            in_host_memory = self.via_shared_memory(sources, targets)
            if len(pairs := true_indices(is_apart & ~in_host_memory)):
                table = replace_routes(table, pairs, self._pcie_routes.routes(sources[pairs], targets[pairs]))
            if len(pairs := true_indices(in_host_memory)):
                table = replace_routes(table, pairs, self._shared_memory_routes.routes(sources[pairs], targets[pairs]))
        return table

    def never_full(self, gbytes_s: Floats) -> Bools:
        """Returns which links can never be a bottleneck, given the bandwidth of every link in `gbytes_s`.

        These are the links of infinite bandwidth, and the PCIe links that carry only NIC traffic and are at least as
        fast as those NICs together.
        """
        is_never_full = np.isinf(gbytes_s)
        if self.has_full_nvlink and all(self.nics):
            pcie_links, nic_links = self._pcie_and_nic_link_pairs
            nic_total_gbytes_s = np.bincount(pcie_links, gbytes_s[nic_links], len(gbytes_s))
            is_never_full[pcie_links] = (nic_total_gbytes_s <= gbytes_s)[pcie_links]
        return is_never_full

    @cached_property
    def _pcie_and_nic_link_pairs(self) -> tuple[Ints, Ints]:
        """Each PCIe link to or from a NIC, paired with the link between NIC and leaf that carries the same traffic.

        The second link of a pair is 0 if the NIC has no single leaf.
        """
        leaf_links = self._network_routes.uplinks, self._network_routes.downlinks
        if not all(len(links) for links in leaf_links):
            leaf_links = np.zeros((1, self.num_ranks), np.int64), np.zeros((1, self.num_ranks), np.int64)
        pairs = {
            pair
            for pcie, leaf in zip(self._pcie_links_to_and_from_nics, leaf_links, strict=True)
            for hop in pcie.tolist()
            for pair in zip(hop, leaf[0].tolist(), strict=True)
        }
        pcie_links, nic_links = np.array(sorted(pairs), np.int64).reshape(-1, 2).T
        return pcie_links, nic_links

    @cached_property
    def _nic_routes(self) -> RouteTable:
        """The routes from GPU to GPU through their NICs."""
        return self._network_routes.extended(*self._pcie_links_to_and_from_nics)

    @cached_property
    def _nvlink_routes(self) -> RouteTable:
        return RouteTable(self.links.wires["nvlink"], self.gpus)

    @cached_property
    def _pcie_routes(self) -> RouteTable:
        return RouteTable(self.links.wires["pcie"], self.gpus)

    @cached_property
    def _network_routes(self) -> RouteTable:
        seed = self.hosts.ecmp_seed if self.hosts.network_routing == "ecmp" else None
        return RouteTable(self.links.wires["network"], [nic or "" for nic in self.nics], ecmp_seed=seed)

    @cached_property
    def _pcie_links_to_and_from_nics(self) -> tuple[Ints, Ints]:
        """The links from each rank's GPU to its NIC, and those back. Each array is hops x ranks."""
        pcie, paths = self.links.wires["pcie"], self._paths_to_nics
        return (
            pad_routes([links_along(pcie, path) for path in paths]),
            pad_routes([links_along(pcie, path[::-1]) for path in paths]),
        )

    @cached_property
    def _paths_to_nics(self) -> list[list[str]]:
        """For each rank, the devices from its GPU to the NIC that it chooses. It is empty if it can use no NIC."""
        pcie = self.links.wires["pcie"]
        return paths_to_nics(self.graph, pcie, self.gpus, self.paths, is_staged=self.stages_through_host)

    @cached_property
    def _shared_memory_routes(self) -> SharedMemoryRoutes:
        assert self.paths.p2p_reach
        return SharedMemoryRoutes(self.graph, self.links, self.gpus, self.paths.p2p_reach, self._pcie_routes.component)


def _restore(pickled_placement: bytes, paths: PathChoice) -> Topology:
    return _load_placement(pickled_placement).using(**vars(paths))


@lru_cache(maxsize=8)
def _load_placement(pickled_placement: bytes) -> Topology:
    cluster, num_ranks, ranks_per_gpu = pickle.loads(pickled_placement)
    return Topology(cluster, num_ranks, ranks_per_gpu=ranks_per_gpu)
