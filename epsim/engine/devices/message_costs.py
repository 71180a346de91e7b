"""What a message costs besides its bytes on the links: a CPU proxy's time, a NIC's message rate and a bond's port.

Each cost is a load on one more link, so that flows share it as they share the wires.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from epsim._util.arrays import Bools, Floats, Ints
from epsim.engine.argument_checks import check_integer, check_number, check_type, reject
from epsim.engine.devices.network import Network
from epsim.job.topology.rank_placement import Topology

Ordering = Literal["network", "sender", "receiver"]
"""What keeps a signal behind the data that was posted before it on the same QP.

- `network`: only the network, so on one that delivers in any order, nothing does.
- `sender`: the sender holds the signal until the data is complete, which costs a round trip.
- `receiver`: the receiver counts the writes that arrive, and applies the signal once all have come.
"""


@dataclass(frozen=True, kw_only=True)
class Proxy:
    """A rank's CPU threads that take commands from its GPU and post them to the NIC. They ring for every command."""

    threads: int
    fifo_depth: int
    """The most commands that one rank has in flight, over all its FIFOs. A full FIFO blocks the GPU."""
    command_us: float
    """The time that a thread spends on one command."""
    arrival_us: float = 0.0
    """The time that a thread of the receiver spends on one message, such as to count it."""
    latency_us: float = 0.0
    """The time that passing through the proxies adds to a message, during which their threads are free."""
    gbytes_s: float | None = None
    """The rate at which one thread copies payload, as it must to send or receive by TCP. By default it copies none."""

    def __post_init__(self) -> None:
        for name in ("threads", "fifo_depth"):
            check_integer(f"Proxy's {name}", getattr(self, name))
        for name in ("command_us", "arrival_us", "latency_us"):
            check_number(f"Proxy's {name}", getattr(self, name))
        if self.gbytes_s is not None:
            check_number("Proxy's gbytes_s", self.gbytes_s, positive=True)


def check_transport(owner: str, proxy: Proxy | None, ordering: Ordering) -> None:
    if proxy is not None:
        check_type(f"{owner} proxy", proxy, Proxy)
    if ordering not in get_args(Ordering):
        reject(f"{owner} ordering", ordering, " or ".join(map(repr, get_args(Ordering))))


class MessageCosts:
    """Works out the extra loads of the messages that cross NICs. It adds each link on first use."""

    def __init__(
        self, topology: Topology, network: Network, *, nic_messages_per_us: float | None, nic_efficiency: float
    ) -> None:
        """`nic_messages_per_us` is None if the NICs' message rate is never the limit."""
        self._topology, self._network, self._nic_messages_per_us = topology, network, nic_messages_per_us
        self._nic_efficiency = nic_efficiency
        self._links: dict[tuple[str, float], int] = {}
        self._links_by_rank: dict[tuple[str, float, bool], Ints] = {}

    def are_free(self, proxy: Proxy | None, num_qps: int) -> bool:
        """Returns whether `loads` would return nothing."""
        return not (proxy or self._nic_messages_per_us or num_qps < self._topology.hosts.ports_per_nic)

    def loads(
        self,
        sources: Ints,
        targets: Ints,
        via_nic: Bools,
        *,
        messages: Floats,
        size_bytes: Floats,
        latency_us: Floats,
        proxy: Proxy | None,
        num_qps: int,
    ) -> tuple[Ints, Floats]:
        """Returns more links, and the load of each flow on them. Both are links x flows.

        Each flow has that many `messages` and bytes, and is spread over `num_qps` QPs.
        """
        rows: list[tuple[Ints, Floats]] = []
        if proxy:
            # A thread offers one microsecond of work per microsecond, and so does a slot of the FIFO.
            threads = self._per_rank("CPU proxy", proxy.threads)
            copy_us = size_bytes / (proxy.gbytes_s * 1e3) if proxy.gbytes_s else 0.0
            slot_us = 2 * latency_us + proxy.latency_us + proxy.command_us
            rows += [
                (threads[sources], messages * proxy.command_us + copy_us),
                (threads[targets], messages * proxy.arrival_us + copy_us),
                (self._per_rank("proxy FIFO", proxy.fifo_depth)[sources], messages * slot_us),
            ]
        if rate := self._nic_messages_per_us:
            rows.append((self._per_nic("message rate", rate)[sources], messages))
        if num_qps < (num_ports := self._topology.hosts.ports_per_nic):
            rows.append((self._port_links(sources, targets, num_ports, num_qps), size_bytes))
        links, amounts = (np.array(column) for column in zip(*rows, strict=True))
        is_loaded = via_nic & (amounts > 0)
        return links * is_loaded, np.where(is_loaded, amounts, 1.0)

    def _port_links(self, sources: Ints, targets: Ints, num_ports: int, num_qps: int) -> Ints:
        """Returns the link of the ports that each flow's QPs are on. A bond puts each QP on one port, in turn."""
        topology, num_groups = self._topology, num_ports // num_qps
        bytes_per_us = topology.nic_gbit / 8 * 1e3 * self._nic_efficiency * num_qps / num_ports
        groups = np.array([self._per_nic(f"port {group}", bytes_per_us) for group in range(num_groups)])
        return groups[(sources + targets) % num_groups, sources]

    def _per_rank(self, name: str, capacity: float) -> Ints:
        if (key := (name, capacity, False)) not in self._links_by_rank:
            ranks = range(self._topology.num_ranks)
            self._links_by_rank[key] = np.array([self._link(f"rank {rank} {name}", capacity) for rank in ranks])
        return self._links_by_rank[key]

    def _per_nic(self, name: str, capacity: float) -> Ints:
        """Returns the link of each rank's NIC. A NIC that stands for several has the capacity of them all."""
        if (key := (name, capacity, True)) not in self._links_by_rank:
            nodes = self._topology.graph.nodes
            self._links_by_rank[key] = np.array(
                [
                    self._link(f"{nic} {name}", capacity * nodes[nic].get("count", 1)) if nic else 0
                    for nic in self._topology.nics
                ]
            )
        return self._links_by_rank[key]

    def _link(self, name: str, capacity: float) -> int:
        if (name, capacity) not in self._links:
            self._links[name, capacity] = self._network.add_link(name, capacity)
        return self._links[name, capacity]
