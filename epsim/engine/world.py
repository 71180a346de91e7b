"""The simulated cluster: its devices, and the memory and queues that a protocol sets up on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim._util.arrays import Ints
from epsim.engine import argument_checks
from epsim.engine.checkers.token_delivery import Ledger
from epsim.engine.devices.barriers import Barriers
from epsim.engine.devices.flags import Flags, Landings
from epsim.engine.devices.network import Network
from epsim.engine.devices.pipeline_runner import Streams
from epsim.engine.devices.queue_pairs import Devices, QueuePairs
from epsim.engine.fault_injection import Faults
from epsim.engine.seeded_schedule import Schedule
from epsim.engine.verbs import Program, Verb
from epsim.fabric.time_steps import Resolution
from epsim.formats.result import Finding
from epsim.job.constants import EFFICIENCY, LAUNCH_US
from epsim.job.job import AnyJob

COARSE = Resolution(step=0.25, shortest_step=0.025, slack=0.005)
EXACT = Resolution()

Rewrite = Callable[[int, Verb], Verb | None]
"""Sees each verb with its rank before it runs, and may change it or drop it."""


@dataclass
class Call:
    """One collective call, such as dispatch."""

    name: str
    program: Callable[[int], Program]
    """Gives a rank's program, afresh each time that the call is made."""
    destinations: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rank that must read each token id."""
    completes: str | None = None
    """It is the second half of the oldest open call of that name, and is made only where a scenario lists it."""

    def __post_init__(self) -> None:
        if not callable(self.program):
            argument_checks.refuse(
                f"the program of {self.name}", self.program, "a function of the rank, not yet called"
            )
        self.destinations = argument_checks.integers(f"destinations of {self.name}", self.destinations)


@dataclass(frozen=True)
class Protocol:
    calls: Sequence[Call]
    fixes: Mapping[str, str] = field(default_factory=dict)
    """The library's own advice for a finding of the engine, by the finding's id."""

    def __post_init__(self) -> None:
        if not (isinstance(self.calls, Sequence) and self.calls and all(isinstance(c, Call) for c in self.calls)):
            argument_checks.refuse("Protocol's calls", self.calls, "a list of one Call or more")
        if len(set(names := [call.name for call in self.calls])) < len(names):
            argument_checks.refuse(
                "the list of the calls' names", names, "free of repeats; workload.calls repeats a call"
            )


@dataclass(frozen=True, slots=True)
class CallInstance:
    """A call in its place in a run."""

    call: Call
    name: str
    """Such as "dispatch 2", for the second."""
    position: int
    number: int
    """What its tokens are tagged with: its position, or that of the call that it completes."""


@dataclass(slots=True)
class Span:
    """A kernel or a wait on one rank's timeline."""

    rank: int
    call: str
    name: str
    start_us: float
    end_us: float | None
    waiting: bool


class World:
    def __init__(
        self,
        job: AnyJob,
        *,
        schedule: int | None = None,
        resolution: Resolution = COARSE,
        by_chunk: bool = False,
        rewrite: Rewrite | None = None,
    ) -> None:
        """`by_chunk` moves streams chunk by chunk and credit by credit, as the seed of a `schedule` also does."""
        self.env, self.topology, self._rewrite = simpy.Environment(0.0), job.topology, rewrite
        self.schedule = None if schedule is None else Schedule(schedule)
        self.launch_us = job.constant(LAUNCH_US)
        self.call_names, self.compute_us = job.stated.workload.calls, job.stated.workload.compute_us
        self.faults = Faults(job.stated.fault, self.topology, self.launch_us)

        links = job.topology.links
        efficiency = {kind: job.constant(EFFICIENCY[kind]) for kind in set(links.kinds[1:])}
        gbytes_s = self.faults.slowed(links.gbytes_s * np.array([efficiency.get(kind, 1.0) for kind in links.kinds]))
        self.network = Network(self.env, self.topology, gbytes_s, self.faults.cut(), resolution, self.schedule)
        self.ledger = Ledger(self.topology.num_ranks)
        self._devices = Devices(
            self.env, self.topology, self.network, self.ledger, [], self.schedule, Landings(self.env)
        )
        self.barriers = Barriers(self._devices)
        self.streams = Streams(self._devices, by_chunk=by_chunk or schedule is not None)
        num_sms = self.topology.num_sms
        self.sms = [simpy.Container(self.env, num_sms, num_sms) for _ in range(self.topology.num_ranks)]
        self.all_queue_pairs: list[QueuePairs] = []
        self.timeline: list[Span] = []
        self.misreads: list[Finding] = []

    def flags(self, name: str, writers: Ints | Sequence[int] | Callable[[int], Ints]) -> Flags:
        """A word on every rank for each of `writers`: the rank that is meant to signal it.

        Where that differs from reader to reader, give a function of the reader.
        """
        known, num_ranks = self._devices.flags, self.topology.num_ranks
        if not callable(writers) and not np.ndim(writers):
            argument_checks.refuse(f"writers of {name!r}", writers, "an array with a rank for each word")

        def writers_to(reader: int) -> Ints:
            ranks = writers(reader) if callable(writers) else writers
            return argument_checks.integers(f"writers of {name!r}", ranks, below=num_ranks)

        known.append(Flags(self.env, num_ranks, len(known), name, writers_to))
        return known[-1]

    def queue_pairs(
        self,
        *,
        per_peer: int = 1,
        depth: int = 1024,
        mapped: Ints | None = None,
        checks_credit: bool = True,
        hears_doorbells: bool = True,
        wiring: Ints | None = None,
    ) -> QueuePairs:
        """Send queues between all ranks. See `QueuePairs`."""
        argument_checks.whole("queue_pairs' per_peer", per_peer)
        argument_checks.whole("queue_pairs' depth", depth)
        if mapped is not None:
            mapped = argument_checks.integers("queue_pairs' mapped", mapped, least=-argument_checks.LARGEST)
            if len(mapped) != self.topology.num_ranks:
                argument_checks.refuse(
                    "queue_pairs' mapped", mapped, f"a number for each of {self.topology.num_ranks} ranks"
                )
        qps = QueuePairs(self._devices, per_peer, depth, mapped, checks_credit, hears_doorbells, wiring)
        self.all_queue_pairs.append(qps)
        return qps

    def in_place_of(self, verb: Verb, rank: int, instance: CallInstance) -> list[Verb]:
        rewritten = self._rewrite(rank, verb) if self._rewrite else verb
        return [] if rewritten is None else self.faults.in_place_of(rewritten, rank, instance.name)
