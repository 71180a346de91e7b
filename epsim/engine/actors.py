"""Actors: SimPy processes that carry out a program's verbs on the devices."""

from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim.arrays import Ints
from epsim.engine import queues, verbs
from epsim.engine.barriers import Meeting
from epsim.engine.clock import call_at
from epsim.engine.memory import Flags
from epsim.engine.queues import QueuePairs
from epsim.engine.streams import OpenStream
from epsim.engine.verbs import Deadline, Program
from epsim.engine.world import World
from epsim.fabric.sharing import NO_LINK, Paths

Steps = Generator[simpy.Event, object, None]


@dataclass(frozen=True, slots=True)
class FlagWait:
    flags: Flags
    words: Ints | slice
    at_least: Ints | int


@dataclass(frozen=True, slots=True)
class CompletionWait:
    qps: QueuePairs
    words: Ints
    at_least: Ints


@dataclass(frozen=True, slots=True)
class SmWait:
    kernel: str
    num_sms: int


Awaited = FlagWait | CompletionWait | Meeting | OpenStream | SmWait


@dataclass(slots=True, eq=False)
class Blocked:
    """An edge of the wait-for graph, before it is known who is at the other end."""

    rank: int
    call: str
    on: Awaited
    deadline: Deadline | None
    since_us: float


@dataclass
class Rank:
    """Runs one rank's calls."""

    world: World
    rank: int
    call_name: str = ""
    call: int = -1
    kernel_us: float = 0.0
    finish_us: float | None = 0.0
    """When its last call ended; None while it is inside one."""
    blocked: list[Blocked] = field(default_factory=list)
    overdue: list[Blocked] = field(default_factory=list)
    """Waits that did end, but only after their deadline."""

    def run_call(self, number: int, name: str, program: Program) -> Steps:
        self.call, self.call_name, self.kernel_us, self.finish_us = number, name, 0.0, None
        yield from self._run(program)
        self.finish_us = self.world.env.now

    def _run(self, program: Program) -> Steps:
        world, rank = self.world, self.rank
        for planned in program:
            match world.rewrite(rank, planned) if world.rewrite else planned:
                case verbs.Post() as verb:
                    yield from self._post(verb)
                case verbs.Wait(flags, words, at_least=at_least, deadline=deadline):
                    wait = FlagWait(flags, slice(None) if words is None else words, at_least)
                    yield from self._block(flags.wait(rank, wait.words, at_least), wait, deadline)
                    flags.mark_seen(rank)
                case verbs.Copy() as verb:
                    yield self._copy(verb)
                case verbs.Compute(time_us):
                    yield world.env.timeout(time_us)
                case verbs.Launch() as verb:
                    yield from self._launch(verb)
                case verbs.Barrier(name, ranks, cost_us=cost_us, peer_atomics=atomics, deadline=deadline):
                    meeting = world.barriers.enter(rank, ranks, name, cost_us, peer_atomics=atomics)
                    yield from self._block(meeting.passed, meeting, deadline)
                case verbs.Stream(pipeline, deadline):
                    meeting = world.barriers.enter(rank, range(world.topology.num_ranks), pipeline.name, None)
                    yield from self._block(meeting.passed, meeting, deadline)
                    flowing = world.streams.open(pipeline, meeting, self.call)
                    yield from self._block(flowing.passed[rank], flowing, deadline)
                case verbs.Reset(flags):
                    flags.reset(rank)
                case verbs.Ring(qps):
                    qps.ring(rank)
                case verbs.Flush(qps, deadline):
                    yield from self._drain(qps, 0, deadline)
                case None:
                    pass
                case other:
                    raise TypeError(f"a program yielded {other!r}, which is not a verb")

    def _block(self, event: simpy.Event, on: Awaited, deadline: Deadline | None) -> Steps:
        env = self.world.env
        self.blocked.append(blocked := Blocked(self.rank, self.call_name, on, deadline, env.now))
        yield event
        self.blocked.remove(blocked)
        if deadline and env.now - blocked.since_us > deadline.seconds * 1e6:
            self.overdue.append(blocked)

    def _post(self, verb: verbs.Post) -> Steps:
        if not len(verb.peers):
            return
        requests = queues.blank_requests(len(verb.peers))
        requests[queues.QUEUE], requests[queues.RING] = (
            verb.qps.queues(self.rank, verb.peers, verb.qp),
            verb.ring,
        )
        if isinstance(verb, verbs.Signal):
            requests[queues.FLAGS], requests[queues.WORD] = verb.flags.number, verb.words
            requests[queues.AMOUNT] = verb.add
        elif isinstance(verb, verbs.Transfer):
            requests[queues.SIZE], requests[queues.IS_GET] = verb.size_bytes, isinstance(verb, verbs.Get)
            requests[queues.LIMIT] = self.world.network.limit_link(self.rank, verb.limit)
            if verb.cargo:
                requests[queues.SERIAL] = self.world.ledger.write(self.call, verb.cargo, len(verb.peers))
        verb.qps.post(requests)
        if verb.qps.checks_credit:
            yield from self._drain(verb.qps, verb.qps.depth, None)

    def _drain(self, qps: QueuePairs, outstanding: int, deadline: Deadline | None) -> Steps:
        """Waits until no send queue holds more than `outstanding` requests."""
        targets = qps.reserved[self.rank] - outstanding
        words = np.flatnonzero(targets > 0)
        if outstanding:
            words = words[qps.via_nic(self.rank, words // qps.per_peer)]
        if len(words):
            wait = CompletionWait(qps, words, targets[words])
            yield from self._block(qps.completed.wait(self.rank, words, wait.at_least), wait, deadline)

    def _copy(self, verb: verbs.Copy) -> simpy.Event:
        env, network, topology = self.world.env, self.world.network, self.world.topology
        if verb.source is not None:
            verb.source.reads.append((self.rank, env.now, self.call))
        hbm, limit = topology.hbm[self.rank], network.limit_link(self.rank, verb.limit)
        hbm_bytes = (verb.read_bytes + verb.written_bytes) / 2
        if topology.ranks_per_gpu == 1 or not hbm_bytes:
            return env.timeout(
                max(network.time_alone_us(hbm, hbm_bytes), network.time_alone_us(limit, verb.read_bytes))
            )
        # Ranks on one GPU contend for its memory.
        done, read_share = env.event(), verb.read_bytes / hbm_bytes
        paths = Paths(np.array([[hbm], [limit if read_share else NO_LINK]]), np.array([[1.0], [read_share or 1.0]]))
        network.send(paths, np.array([hbm_bytes]), lambda _, sent_us: call_at(env, sent_us[0], done.succeed))
        return done

    def _launch(self, verb: verbs.Launch) -> Steps:
        env, sms = self.world.env, self.world.sms[self.rank]
        yield env.timeout(self.world.launch_us)
        yield from self._block(sms.get(verb.num_sms), SmWait(verb.name, verb.num_sms), None)
        start_us = env.now
        if len(verb.roles) == 1:
            yield from self._run(verb.roles[0])
        else:
            yield env.all_of([env.process(self._run(role)) for role in verb.roles])
        sms.put(verb.num_sms)
        if verb.main:
            self.kernel_us += env.now - start_us
