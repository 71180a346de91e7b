"""Actors: SimPy processes that carry out a program's verbs on the devices."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim._util.arrays import Ints
from epsim._util.errors import InputError
from epsim.engine import argument_checks, verbs
from epsim.engine.checkers.token_delivery import NO_CALL, NO_TOKENS, Buffer
from epsim.engine.devices import queue_pairs
from epsim.engine.devices.barriers import BarrierState
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.pipeline import Tails
from epsim.engine.devices.pipeline_runner import OpenStream
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.simpy_events import call_at
from epsim.engine.verbs import Deadline, Program, Verb
from epsim.engine.world import CallInstance, Span, World
from epsim.fabric.max_min_fairness import NO_LINK, Paths
from epsim.formats.result import Finding

Steps = Generator[simpy.Event, object, None]


@dataclass(frozen=True, slots=True)
class FlagWait:
    flags: Flags
    words: Ints | slice
    at_least: Ints | int

    def lacking(self, rank: int) -> Ints:
        return np.arange(self.flags.num_words)[self.words][self.flags.short_of(rank, self.words, self.at_least)]


@dataclass(frozen=True, slots=True)
class CompletionWait:
    qps: QueuePairs
    words: Ints
    at_least: Ints


@dataclass(frozen=True, slots=True)
class SmWait:
    kernel: str
    num_sms: int


Awaited = FlagWait | CompletionWait | BarrierState | OpenStream | SmWait


@dataclass(slots=True, eq=False)
class Blocked:
    """An edge of the wait-for graph, before it is known who is at the other end."""

    rank: int
    instance: CallInstance
    verb: Verb
    on: Awaited
    event: simpy.Event
    deadline: Deadline | None
    since_us: float


@dataclass(slots=True)
class Timing:
    """One rank's part in one call."""

    start_us: float
    first_kernel_us: float | None = None
    kernel_us: float = 0.0
    end_us: float | None = None


@dataclass
class Rank:
    """Runs one rank's calls."""

    world: World
    rank: int
    timings: list[Timing] = field(default_factory=list)
    """For each call that it has begun."""
    blocked: list[Blocked] = field(default_factory=list)
    overdue: list[Blocked] = field(default_factory=list)
    """Waits that did end, but only after their deadline."""
    masked: set[int] = field(default_factory=set)
    """The ranks that it has given up on."""
    died_in: str | None = None

    def run(self, rounds: Iterable[tuple[simpy.Event, list[CallInstance]]]) -> Steps:
        """Each round's calls follow its start. A rank that was held up joins late."""
        env = self.world.env
        for start, instances in rounds:
            yield start
            for instance in instances:
                if instance.position and self.world.compute_us:
                    yield env.timeout(self.world.compute_us)
                self.timings.append(timing := Timing(env.now))
                if not self.world.faults.skips(self.rank, instance.name):
                    program = instance.call.program(self.rank)
                    argument_checks.program(f"what the program of {instance.name} returns", program)
                    yield from self._run(program, instance)
                timing.end_us = env.now

    def give_up(self, blocked: Blocked) -> None:
        """Ends a wait whose deadline masks the ranks that it lacks."""
        assert isinstance(blocked.on, FlagWait)
        self.masked.update(blocked.on.flags.writers(self.rank)[blocked.on.lacking(self.rank)].tolist())
        blocked.on.flags.abandon(self.rank, blocked.event)
        blocked.deadline = None
        blocked.event.succeed()

    def _run(self, program: Program, instance: CallInstance) -> Steps:
        world = self.world
        for planned in program:
            for verb in world.in_place_of(planned, self.rank, instance):
                if world.schedule and (stall_us := world.schedule.stall_us()):
                    yield world.env.timeout(stall_us)
                if self.died_in is not None:
                    yield world.env.event()
                yield from self._do(verb, instance)

    def _do(self, verb: Verb, instance: CallInstance) -> Steps:
        world, rank = self.world, self.rank
        match verb:
            case verbs.Post():
                yield from self._post(verb, instance)
            case verbs.Wait():
                yield from self._wait(verb, instance)
            case verbs.Read(flags, consume=consume):
                if not (self.masked or flags.holds_one_each(rank)):
                    message = (
                        f"in {instance.name}, rank {rank} uses {flags.name} while some are missing, or another call's"
                    )
                    fix = "Wait for the words first, and keep peers from writing them again until they are read."
                    world.misreads.append(Finding(id="wrong-counts", message=message, fix=fix))
                flags.take(rank, slice(None), int(consume))
            case verbs.Copy():
                yield self._copy(verb, instance)
            case verbs.Compute(time_us):
                yield world.env.timeout(time_us)
            case verbs.Spin():
                yield world.env.event()
            case verbs.Launch():
                yield from self._launch(verb, instance)
            case verbs.Barrier(name, ranks, cost_us=cost_us, communicator=group, peer_atomics=atomics):
                barrier = world.barriers.enter(rank, ranks, name, cost_us, communicator=group, peer_atomics=atomics)
                yield from self._block(verb, instance, barrier, barrier.passed, verb.deadline)
            case verbs.Stream(pipeline, deadline):
                barrier = world.barriers.enter(rank, range(world.topology.num_ranks), pipeline.name, None)
                stream = world.streams.join(rank, pipeline, barrier, instance.number)
                yield from self._block(verb, instance, stream, stream.passed[rank], deadline)
            case verbs.Reset(Flags() as flags):
                flags.reset(rank)
            case verbs.Reset(Buffer() as buffer):
                buffer.reads.append((rank, world.env.now, NO_CALL))
            case verbs.Reset(Tails() as tails):
                tails.clean_since_us[rank] = world.env.now
            case verbs.Ring(qps):
                qps.ring(rank)
            case verbs.Flush(qps, deadline):
                yield from self._drain(verb, instance, qps, 0, deadline)
            case verbs.Background(program):
                world.env.process(self._run(program, instance))
            case verbs.Die():
                self.died_in = instance.name
            case _:
                raise InputError(f"a program of {instance.name} yielded {verb!r}, which is not a verb")

    def _block(
        self, verb: Verb, instance: CallInstance, on: Awaited, event: simpy.Event, deadline: Deadline | None
    ) -> Steps:
        env = self.world.env
        self.blocked.append(blocked := Blocked(self.rank, instance, verb, on, event, deadline, env.now))
        yield event
        self.blocked.remove(blocked)
        if env.now > blocked.since_us:
            self.world.timeline.append(
                Span(self.rank, instance.name, verbs.label(verb), blocked.since_us, env.now, True)
            )
        if blocked.deadline and env.now - blocked.since_us > blocked.deadline.seconds * 1e6:
            self.overdue.append(blocked)

    def _wait(self, verb: verbs.Wait, instance: CallInstance) -> Steps:
        flags, at_least = verb.flags, verb.at_least
        words: Ints | slice = slice(None) if verb.words is None else verb.words
        if self.masked:
            at_least = at_least * ~np.isin(flags.writers(self.rank)[words], list(self.masked))
        event = flags.wait(self.rank, words, at_least)
        yield from self._block(verb, instance, FlagWait(flags, words, at_least), event, verb.deadline)
        flags.take(self.rank, words, at_least if verb.consume else 0)

    def _post(self, verb: verbs.Put | verbs.Get | verbs.Signal, instance: CallInstance) -> Steps:
        world = self.world
        if not len(verb.peers):
            return
        requests = queue_pairs.blank_requests(len(verb.peers))
        requests[queue_pairs.QUEUE], requests[queue_pairs.RING] = (
            verb.qps.queues(self.rank, verb.peers, verb.qp),
            verb.ring,
        )
        if isinstance(verb, verbs.Signal):
            requests[queue_pairs.FLAGS], requests[queue_pairs.WORD] = verb.flags.number, verb.words
            requests[queue_pairs.AMOUNT], requests[queue_pairs.PLAIN] = verb.add, not verb.atomic
        else:
            requests[queue_pairs.SIZE], requests[queue_pairs.IS_GET] = verb.size_bytes, isinstance(verb, verbs.Get)
            requests[queue_pairs.LIMIT] = world.network.limit_link(self.rank, verb.limit)
            if verb.cargo:
                requests[queue_pairs.SERIAL] = world.ledger.write(
                    instance.number, verb.cargo, len(verb.peers), verb.late_us
                )
            if isinstance(verb, verbs.Get) and verb.source:
                stale = [verb.source.filled_in.get(peer) != instance.number for peer in verb.peers.tolist()]
                requests[queue_pairs.SERIAL, stale] = NO_TOKENS
        if world.schedule and verb.posters > 1:
            requests = requests[:, world.schedule.slot_order(len(verb.peers), verb.posters)]
        verb.qps.post(requests)
        if verb.qps.checks_credit:
            yield from self._drain(verb, instance, verb.qps, verb.qps.depth, None)

    def _drain(
        self, verb: Verb, instance: CallInstance, qps: QueuePairs, outstanding: int, deadline: Deadline | None
    ) -> Steps:
        """Waits until no send queue holds more than `outstanding` requests."""
        targets = qps.reserved[self.rank] - outstanding
        words = np.flatnonzero(targets > 0)
        if outstanding:
            words = words[qps.via_nic(self.rank, words // qps.per_peer)]
        if len(words):
            wait = CompletionWait(qps, words, targets[words])
            yield from self._block(verb, instance, wait, qps.completed.wait(self.rank, words, wait.at_least), deadline)

    def _copy(self, verb: verbs.Copy, instance: CallInstance) -> simpy.Event:
        env, network, topology = self.world.env, self.world.network, self.world.topology
        if verb.source is not None:
            verb.source.reads.append((self.rank, env.now, instance.number))
        if verb.target is not None:
            verb.target.filled_in[self.rank] = instance.number
        hbm, limit = topology.hbm[self.rank], network.limit_link(self.rank, verb.limit)
        hbm_bytes = (verb.read_bytes + verb.written_bytes) / 2
        if topology.ranks_per_gpu == 1 or not hbm_bytes:
            times_us = network.time_alone_us(hbm, hbm_bytes), network.time_alone_us(limit, verb.read_bytes)
            return env.timeout(max(times_us))
        # Ranks on one GPU contend for its memory.
        done, read_share = env.event(), verb.read_bytes / hbm_bytes
        paths = Paths(np.array([[hbm], [limit if read_share else NO_LINK]]), np.array([[1.0], [read_share or 1.0]]))
        network.send(paths, np.array([hbm_bytes]), lambda _, sent_us: call_at(env, sent_us[0], done.succeed))
        return done

    def _launch(self, verb: verbs.Launch, instance: CallInstance) -> Steps:
        env, sms, timing = self.world.env, self.world.sms[self.rank], self.timings[instance.position]
        yield env.timeout(self.world.launch_us)
        yield from self._block(verb, instance, SmWait(verb.name, verb.num_sms), sms.get(verb.num_sms), None)
        self.world.timeline.append(span := Span(self.rank, instance.name, verb.name, env.now, None, False))
        timing.first_kernel_us = timing.first_kernel_us or env.now
        if len(verb.roles) == 1:
            yield from self._run(verb.roles[0], instance)
        else:
            yield env.all_of([env.process(self._run(role, instance)) for role in verb.roles])
        sms.put(verb.num_sms)
        span.end_us = env.now
        if verb.main:
            timing.kernel_us += env.now - span.start_us
