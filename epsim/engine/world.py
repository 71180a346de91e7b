"""The simulated cluster: its devices, and the memory and queues that a protocol sets up on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim.arrays import Ints
from epsim.constants import EFFICIENCY, LAUNCH_US
from epsim.engine.barriers import Barriers
from epsim.engine.ledger import Ledger
from epsim.engine.memory import Flags
from epsim.engine.network import Network
from epsim.engine.queues import QueuePairs, Surroundings
from epsim.engine.streams import Streams
from epsim.engine.verbs import Program, Verb
from epsim.fabric.stepping import Resolution
from epsim.job import AnyJob

COARSE = Resolution(step=0.25, shortest_step=0.025, slack=0.005)
EXACT = Resolution()

Rewrite = Callable[[int, Verb], Verb | None]
"""Sees each verb with its rank before it runs, and may change it or drop it."""


@dataclass(frozen=True)
class Call:
    """One collective call, such as dispatch."""

    name: str
    program: Callable[[int], Program]
    destinations: Ints
    """The rank that must read each token id."""


@dataclass(frozen=True)
class Protocol:
    calls: Sequence[Call]
    fixes: Mapping[str, str] = field(default_factory=dict)
    """The library's own advice for a finding of the engine, by the finding's id."""


class World:
    def __init__(
        self, job: AnyJob, *, resolution: Resolution = COARSE, by_chunk: bool = False, rewrite: Rewrite | None = None
    ) -> None:
        """`by_chunk` moves streams chunk by chunk and credit by credit, and not as one flow a lane."""
        self.env = simpy.Environment()
        self.topology, self.rewrite = job.topology, rewrite
        self.launch_us = job.constant(LAUNCH_US)
        links = job.topology.links
        efficiency = {kind: job.constant(EFFICIENCY[kind]) for kind in set(links.kinds[1:])}
        gbytes_s = links.gbytes_s * np.array([efficiency.get(kind, 1.0) for kind in links.kinds])
        self.network = Network(self.env, links.names, gbytes_s, self.topology.never_full(gbytes_s), resolution)
        self.ledger = Ledger(self.topology.num_ranks)
        self.barriers = Barriers(self.env, self.topology)
        self.streams = Streams(self.env, self.topology, self.network, self.ledger, by_chunk=by_chunk)
        num_sms = self.topology.num_sms
        self.sms = [simpy.Container(self.env, num_sms, num_sms) for _ in range(self.topology.num_ranks)]
        self.all_flags: list[Flags] = []
        self.all_queue_pairs: list[QueuePairs] = []

    def flags(self, name: str, writers: Ints | Callable[[int], Ints]) -> Flags:
        """A word on every rank for each of `writers`. See `Flags`."""
        self.all_flags.append(Flags(self.env, self.topology.num_ranks, len(self.all_flags), name, writers))
        return self.all_flags[-1]

    def queue_pairs(
        self,
        *,
        per_peer: int = 1,
        depth: int = 1024,
        mapped: Ints | None = None,
        checks_credit: bool = True,
        wiring: Ints | None = None,
    ) -> QueuePairs:
        """Send queues between all ranks. See `QueuePairs`."""
        around = Surroundings(self.env, self.topology, self.network, self.ledger, self.all_flags)
        self.all_queue_pairs.append(
            QueuePairs(
                around,
                per_peer=per_peer,
                depth=depth,
                mapped=mapped,
                checks_credit=checks_credit,
                wiring=wiring,
            )
        )
        return self.all_queue_pairs[-1]
