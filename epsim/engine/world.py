"""`World`, the simulated cluster, which holds all devices of one run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.argument_checks import MAX_VALUE, check_integer, reject, to_int_array
from epsim.engine.calls import CallInstance
from epsim.engine.devices.barriers import Barriers
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.local_sync import SmPool
from epsim.engine.devices.message_costs import MessageCosts, Ordering, Proxy, check_transport
from epsim.engine.devices.network import Network
from epsim.engine.devices.pipeline_runner import PipelineRunner
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.scheduled_queues import ScheduledQueuePairs
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.devices.timed_queues import TimedQueuePairs
from epsim.engine.devices.token_ledger import TokenLedger
from epsim.engine.devices.trace import Trace
from epsim.engine.fault_injection import FaultInjector
from epsim.engine.scheduling.priorities import RandomScheduler
from epsim.engine.scheduling.scheduler import Scheduler
from epsim.engine.simpy_events import Environment
from epsim.engine.simulated_rank import SimulatedRank
from epsim.engine.verbs import Verb
from epsim.engine.waits import BlockedWait
from epsim.fabric.time_steps import TimeResolution
from epsim.formats.result import Finding
from epsim.job.job import AnyJob
from epsim.job.time_model_constants import LAUNCH_US, SHARED_LAUNCH_US

COARSE = TimeResolution(step_fraction=0.25, min_step_fraction=0.025, slack=0.005)
EXACT = TimeResolution()

Rewrite = Callable[[int, Verb], Verb | None]
"""A hook that gets each rank and verb before the verb runs, and returns the verb to run, or None to drop it."""


@dataclass(slots=True)
class TimelineSpan:
    """A kernel or a wait on one rank's timeline. If it never ended, `end_us` is None."""

    rank: int
    call: str
    name: str
    start_us: float
    end_us: float | None
    waiting: bool


class World:
    """The devices of the simulated cluster, for one run. A protocol allocates its flags and QPs here.

    `schedule` is a scheduler, the seed of a random one, or None for a timed run. In a timed run, `resolution` sets the
    network's time steps, and `by_chunk` simulates pipelines chunk by chunk and credit by credit.
    """

    def __init__(
        self,
        job: AnyJob,
        *,
        schedule: Scheduler | int | None = None,
        resolution: TimeResolution = COARSE,
        by_chunk: bool = False,
        rewrite: Rewrite | None = None,
    ) -> None:
        self.env, self.topology, self._rewrite = Environment(), job.topology, rewrite
        self.scheduler = RandomScheduler(schedule) if isinstance(schedule, int) else schedule
        if self.scheduler:
            self.scheduler.attach(self.env)
        self.launch_us = job.constant(LAUNCH_US)
        if num_others := min(self.topology.ranks_per_gpu, self.topology.num_ranks) - 1:
            # MPS starts the ranks' kernels one after another.
            self.launch_us += num_others * job.constant(SHARED_LAUNCH_US)
        self.call_names, self.compute_us = job.stated.workload.calls, job.stated.workload.compute_us
        self.uses_schedules = job.stated.uses_schedules
        self.faults = FaultInjector(job.stated.fault, self.topology, self.launch_us)

        links = job.topology.links
        efficiency = {kind: job.constant(job.efficiency_constant(kind)) for kind in set(links.kinds[1:])}
        healthy_gbytes_s = links.gbytes_s * np.array([efficiency.get(kind, 1.0) for kind in links.kinds])
        gbytes_s, is_cut = self.faults.apply_slow_links(healthy_gbytes_s), self.faults.cut_link_mask()
        self.network = Network(self.env, self.topology, gbytes_s, is_cut, resolution)
        self.ledger, self.trace = TokenLedger(), Trace(self.env)
        costs = MessageCosts(
            self.topology,
            self.network,
            nic_messages_per_us=job.nic_messages_per_us,
            nic_efficiency=efficiency.get("network", 1.0),
        )
        self.devices = Devices(self.env, self.topology, self.network, costs, self.ledger, self.scheduler, self.trace)
        self.barriers = Barriers(self.devices)
        self.pipelines = PipelineRunner(self.devices, self.barriers, by_chunk=by_chunk)
        num_sms = self.topology.num_sms
        self.ranks = [SimulatedRank(rank, SmPool(self.env, num_sms)) for rank in range(self.topology.num_ranks)]
        self.all_queue_pairs: list[QueuePairs] = []
        self.timeline: list[TimelineSpan] = []
        self.nic_bytes: dict[str, Floats] = {}
        """`SimulationRecord.nic_bytes`, for a caller that holds only the world."""
        self.bad_accesses: dict[str, Finding] = {}
        """By id, the first finding about a step that was wrong in itself, such as an access out of bounds."""
        self.crashes: list[Finding] = []
        """A finding for each program that raised an exception under a schedule."""

    @property
    def checks_races(self) -> bool:
        """Whether this run is under a schedule. If not, a protocol may save the work of computing its slots."""
        return self.scheduler is not None

    def call_number(self, rank: int, name: str | None = None) -> int:
        """Returns the number of calls that the rank made before its current one: all, or only those of that name."""
        state = self.ranks[rank]
        if name is None or not state.timings:
            return max(len(state.timings) - 1, 0)
        return state.calls_started.get(name, 0) - (state.timings[-1].call_name == name)

    def flags(
        self, name: str, writers: Ints | Sequence[int] | Callable[[int], Ints], *, bits: int | None = None
    ) -> Flags:
        """Allocates, on every rank, one word for each element of `writers`, which is the rank that should signal it.

        If the writers differ from one reading rank to another, pass a function of the reading rank. With `bits`, the
        words are unsigned and of that width, and wrap. Without it, or with 64, they are signed and never wrap.
        """
        all_flags, num_ranks = self.devices.flags, self.topology.num_ranks
        bits = None if bits == 64 else bits
        if bits is not None:
            check_integer(f"bits of {name!r}", bits, below=63)
        if not callable(writers) and not np.ndim(writers):
            reject(f"writers of {name!r}", writers, "an array with a rank for each word")

        def writers_to(reader: int) -> Ints:
            ranks = writers(reader) if callable(writers) else writers
            return to_int_array(f"writers of {name!r}", ranks, below=num_ranks)

        all_flags.append(Flags(self.env, num_ranks, len(all_flags), name, writers_to, bits))
        return all_flags[-1]

    def queue_pairs(
        self,
        *,
        per_peer: int = 1,
        depth: int = 1024,
        mapped: Ints | None = None,
        checks_credit: bool = True,
        hears_doorbells: bool = True,
        wiring: Ints | None = None,
        proxy: Proxy | None = None,
        ordering: Ordering = "network",
    ) -> QueuePairs:
        """Creates QPs from every rank to every rank. `QueuePairs` describes the arguments."""
        check_integer("queue_pairs' per_peer", per_peer)
        check_integer("queue_pairs' depth", depth)
        check_transport("queue_pairs'", proxy, ordering)
        if mapped is not None:
            mapped = to_int_array("queue_pairs' mapped", mapped, minimum=-MAX_VALUE)
            if len(mapped) != self.topology.num_ranks:
                reject("queue_pairs' mapped", mapped, f"a number for each of {self.topology.num_ranks} ranks")
        kind = ScheduledQueuePairs if self.scheduler else TimedQueuePairs
        qps = kind(self.devices, per_peer, depth, mapped, checks_credit, hears_doorbells, wiring, proxy, ordering)
        self.all_queue_pairs.append(qps)
        return qps

    def retest(self, wait: BlockedWait) -> None:
        """Makes a wait test its condition again, after something other than a device has changed it."""
        if self.scheduler:
            self.scheduler.wake(wait.rank)
        elif wait.retest and not wait.retest.triggered:
            wait.retest.succeed()

    def report(self, finding: Finding | None) -> None:
        if finding:
            self.bad_accesses.setdefault(finding.id, finding)

    def in_place_of(self, verb: Verb, rank: int, instance: CallInstance) -> list[Verb]:
        """Returns the verbs that the rank runs when its program yields `verb`, after the rewrite hook and faults."""
        rewritten = self._rewrite(rank, verb) if self._rewrite else verb
        return [] if rewritten is None else self.faults.apply_to_verb(rewritten, rank, instance.name)
