"""Ranks placed on a graph's GPUs: who can reach whom, and by which links."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import networkx as nx
import numpy as np

from epsim._util.arrays import Bools, Floats, Ints, runs
from epsim._util.errors import InputError
from epsim.job.topology.cluster_layout import Hosts
from epsim.job.topology.links import Links
from epsim.job.topology.shortest_routes import Plane, along, padded

NicChoice = Literal["nearest_least_used", "nearest_first", "by_local_rank", "first"]


class Topology:
    """Ranks fill the GPUs in the order in which the graph lists them."""

    def __init__(
        self,
        graph: nx.DiGraph,
        num_ranks: int,
        *,
        ranks_per_gpu: int = 1,
        usable_nics: Collection[int] | None = None,
        nic_choice: NicChoice = "nearest_least_used",
    ) -> None:
        """`usable_nics` limits each node to those of its NICs, counted from 0."""
        gpus = [name for name, kind in graph.nodes(data="kind") if kind == "gpu"]
        if num_ranks > len(gpus) * ranks_per_gpu:
            raise InputError(
                f"workload.ep = {num_ranks}, but the cluster has only {len(gpus)} GPUs; add nodes or lower ep"
            )
        self.graph, self.num_ranks, self.ranks_per_gpu = graph, num_ranks, ranks_per_gpu
        self.hosts = Hosts(**graph.graph)
        self.gpu = self.hosts.gpu
        self.gpus = [gpus[rank // ranks_per_gpu] for rank in range(num_ranks)]
        self.node: Ints = np.array([graph.nodes[gpu]["node"] for gpu in self.gpus])
        self.links = Links(graph)
        self.hbm: Ints = np.array([self.links.hbm[gpu] for gpu in self.gpus])
        self.node_nics: dict[int, list[str]] = {}
        for name, data in graph.nodes(data=True):
            if data["kind"] == "nic":
                self.node_nics.setdefault(data["node"], []).append(name)
        self._usable_nics, self._nic_choice = usable_nics, nic_choice

    def using_nics(self, usable_nics: Collection[int], nic_choice: NicChoice) -> "Topology":
        return Topology(
            self.graph, self.num_ranks, ranks_per_gpu=self.ranks_per_gpu, usable_nics=usable_nics, nic_choice=nic_choice
        )

    @property
    def num_nodes(self) -> int:
        """Those that hold a rank."""
        return len(set(self.node.tolist()))

    @property
    def num_sms(self) -> int:
        """What one rank may use."""
        return max(self.gpu.num_sms // self.ranks_per_gpu, 1)

    @property
    def nics_per_node(self) -> int:
        return max(map(len, self.node_nics.values()), default=0)

    @property
    def gbit_per_gpu(self) -> float:
        """The rate of the NICs in use, over the ranks."""
        network = self.links.wires["network"]
        links = [link for nic in set(self.nics) if nic in network for _, _, link in network.out_edges(nic, data="link")]
        return float(8 * self.links.gbytes_s[links].sum() / self.num_ranks)

    @cached_property
    def oversubscription(self) -> float:
        """The worst leaf's rate down to its NICs over its rate up. A leaf with no way up carries only its rail."""
        worst, kinds = 1.0, dict(self.graph.nodes(data="kind"))
        for leaf in (name for name, kind in kinds.items() if kind == "leaf"):
            rates = [(kinds[other] == "nic", link["gbytes_s"]) for other, link in self.graph[leaf].items()]
            if up := sum(rate for is_down, rate in rates if not is_down):
                worst = max(worst, sum(rate for is_down, rate in rates if is_down) / up)
        return round(worst, 2)

    @cached_property
    def nvlink_domain(self) -> Ints:
        """Equal for ranks that NVLink joins, or that share a GPU."""
        has_nvlink = np.array([gpu in self.links.wires["nvlink"] for gpu in self.gpus])
        return np.where(has_nvlink, self._nvlink.island, 2 * self.num_ranks + self.hbm)

    @property
    def nvlink_domain_size(self) -> int:
        """The most consecutive ranks that NVLink joins, in equal groups throughout the job."""
        return int(np.gcd.reduce(runs(self.nvlink_domain)[1]))

    @property
    def nvlink_spans_nodes(self) -> bool:
        return self._num_node_domains > len(set(self.nvlink_domain.tolist()))

    @cached_property
    def peer_domain(self) -> Ints:
        """Equal for ranks that can store into each other's memory, over NVLink or PCIe."""
        groups = nx.utils.UnionFind()
        if not self.has_full_nvlink:
            for domain, island in zip(self.nvlink_domain.tolist(), self._pcie.island.tolist(), strict=True):
                groups.union(("nvlink", domain), ("pcie", island))
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(groups["nvlink", d], len(numbers)) for d in self.nvlink_domain.tolist()])

    @cached_property
    def has_full_nvlink(self) -> bool:
        """No two ranks of a node depend on PCIe to reach each other."""
        return self._num_node_domains == self.num_nodes

    @property
    def _num_node_domains(self) -> int:
        return len(set(zip(self.node.tolist(), self.nvlink_domain.tolist(), strict=True)))

    def on_one_network(self, ranks: Ints | int, peers: Ints) -> Bools:
        """Whether each rank's NIC can reach its peer's."""
        has_nic = np.array([nic is not None for nic in self.nics])
        return np.asarray((self._network.island[ranks] == self._network.island[peers]) & has_nic[peers])

    @cached_property
    def nics(self) -> list[str | None]:
        """The NIC that each rank uses."""
        return [way[-1] if way else None for way in self._ways_to_nics]

    def routes(self, sources: Ints, targets: Ints, via_nic: Bools) -> Ints:
        """The links from each source to its target, as hops x pairs. Each pair must be reachable that way."""
        same_gpu = ~via_nic & (self.hbm[sources] == self.hbm[targets])
        on_nvlink = ~via_nic & ~same_gpu & (self.nvlink_domain[sources] == self.nvlink_domain[targets])
        blocks = []
        for chosen, find in (
            (same_gpu, lambda sources, _: self.hbm[sources][np.newaxis]),
            (on_nvlink, lambda sources, targets: self._nvlink.routes(sources, targets)),
            (~(via_nic | same_gpu | on_nvlink), lambda sources, targets: self._pcie.routes(sources, targets)),
            (via_nic, self._nic_routes),
        ):
            if len(pairs := np.flatnonzero(chosen)):
                blocks.append((pairs, find(sources[pairs], targets[pairs])))
        table = np.zeros((max((len(block) for _, block in blocks), default=1), len(sources)), np.int64)
        for pairs, block in blocks:
            table[: len(block), pairs] = block
        return table

    def never_full(self, gbytes_s: Floats) -> Bools:
        """The PCIe links that carry only the traffic of NICs, and are faster than those NICs together."""
        idle = np.isinf(gbytes_s)
        if self.has_full_nvlink and all(self.nics):
            links, nic_links = self._behind_nics
            idle[links] = (np.bincount(links, gbytes_s[nic_links], len(idle)) <= gbytes_s)[links]
        return idle

    @cached_property
    def _behind_nics(self) -> tuple[Ints, Ints]:
        """Each PCIe link to or from a NIC, with the link to the NIC's leaf that carries the same traffic, or 0."""
        hops, leaf_links = self._nic_hops, self._network.access
        if not all(len(links) for links in leaf_links):
            leaf_links = np.zeros((1, self.num_ranks), np.int64), np.zeros((1, self.num_ranks), np.int64)
        pairs = [np.stack(np.broadcast_arrays(*way)).reshape(2, -1) for way in zip(hops, leaf_links, strict=True)]
        links, nic_links = np.unique(np.hstack(pairs), axis=1)
        return links, nic_links

    def _nic_routes(self, sources: Ints, targets: Ints) -> Ints:
        to_nic, from_nic = self._nic_hops
        return np.vstack([to_nic.take(sources, 1), self._network.routes(sources, targets), from_nic.take(targets, 1)])

    @cached_property
    def _nvlink(self) -> Plane:
        return Plane(self.links.wires["nvlink"], self.gpus)

    @cached_property
    def _pcie(self) -> Plane:
        return Plane(self.links.wires["pcie"], self.gpus)

    @cached_property
    def _network(self) -> Plane:
        seed = self.hosts.ecmp_seed if self.hosts.network_routing == "ecmp" else None
        return Plane(self.links.wires["network"], [nic or "" for nic in self.nics], hash_seed=seed)

    @cached_property
    def _nic_hops(self) -> tuple[Ints, Ints]:
        pcie, ways = self.links.wires["pcie"], self._ways_to_nics
        return padded([along(pcie, way) for way in ways]), padded([along(pcie, way[::-1]) for way in ways])

    @cached_property
    def _ways_to_nics(self) -> list[list[str]]:
        pcie, users = self.links.wires["pcie"], Counter[str]()
        ways: list[list[str]] = []
        first_rank: dict[int, int] = {}
        for gpu, node in zip(self.gpus, self.node.tolist(), strict=True):
            paths = nx.single_source_shortest_path(pcie, gpu) if gpu in pcie else {}
            nics = [
                nic
                for index, nic in enumerate(self.node_nics.get(node, ()))
                if nic in paths and (self._usable_nics is None or index in self._usable_nics)
            ]
            if self._nic_choice in ("first", "by_local_rank") and nics:
                local_rank = len(ways) - first_rank.setdefault(node, len(ways))
                nics = [nics[local_rank % len(nics) if self._nic_choice == "by_local_rank" else 0]]
            shares = self._nic_choice == "nearest_least_used"
            ways.append(
                min((paths[nic] for nic in nics), key=lambda way: (len(way), shares * users[way[-1]]), default=[])
            )
            users.update(ways[-1][-1:])
        return ways
