"""The SimPy process of one rank, which executes its programs' verbs on the devices and records what they wait for."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim._util.arrays import Ints
from epsim._util.errors import InputError
from epsim.engine import verbs
from epsim.engine.argument_checks import check_program
from epsim.engine.calls import CallInstance
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.barriers import BarrierState
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.pipeline import Tails
from epsim.engine.devices.pipeline_runner import PipelineState
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.token_buffers import NO_CALL, Buffer
from epsim.engine.simpy_events import call_at
from epsim.engine.verbs import Deadline, Program, Verb
from epsim.engine.world import TimelineSpan, World
from epsim.fabric.max_min_fairness import NO_LINK, FlowPaths
from epsim.formats.result import Finding

Events = Generator[simpy.Event, object, None]


@dataclass(frozen=True, slots=True)
class FlagWait:
    """A wait for words of `flags` to reach a value."""

    flags: Flags
    words: Ints | slice
    at_least: Ints | int

    def missing_words(self, rank: int) -> Ints:
        """Returns the awaited words that are still below their value."""
        return np.arange(self.flags.num_words)[self.words][self.flags.short_of(rank, self.words, self.at_least)]


@dataclass(frozen=True, slots=True)
class CompletionWait:
    """A wait for QPs to complete a number of requests. `words` indexes the rank's row of `qps.completed`."""

    qps: QueuePairs
    words: Ints
    at_least: Ints


@dataclass(frozen=True, slots=True)
class SmWait:
    """A kernel's wait for free SMs."""

    kernel: str
    num_sms: int


WaitTarget = FlagWait | CompletionWait | BarrierState | PipelineState | SmWait


@dataclass(slots=True, eq=False)
class BlockedWait:
    """A verb that is waiting. If the run gets stuck, the wait-for graph works out which ranks it depends on."""

    rank: int
    instance: CallInstance
    verb: Verb
    on: WaitTarget
    event: simpy.Event
    deadline: Deadline | None
    since_us: float


@dataclass(slots=True)
class CallTiming:
    """The times of one call on one rank."""

    start_us: float
    first_kernel_start_us: float | None = None
    kernel_us: float = 0.0
    """The total duration of the call's main kernels."""
    end_us: float | None = None


@dataclass
class RankProcess:
    """Runs one rank's calls."""

    world: World
    rank: int
    timings: list[CallTiming] = field(default_factory=list)
    """One entry for each call that the rank has started."""
    blocked: list[BlockedWait] = field(default_factory=list)
    """The waits that have not ended."""
    overdue: list[BlockedWait] = field(default_factory=list)
    """The waits that ended, but only after their deadline."""
    masked: set[int] = field(default_factory=set)
    """The ranks that this one has stopped waiting for."""
    died_in: str | None = None
    """The call in which a fault killed the rank."""

    def run(self, rounds: Iterable[tuple[simpy.Event, list[CallInstance]]]) -> Events:
        """Runs each round's calls after its start event. A rank that is still in an earlier round joins late."""
        env = self.world.env
        for start, instances in rounds:
            yield start
            for instance in instances:
                if instance.position and self.world.compute_us:
                    yield env.timeout(self.world.compute_us)
                self.timings.append(timing := CallTiming(env.now))
                if not self.world.faults.skips_call(self.rank, instance.name):
                    program = instance.call.program(self.rank)
                    check_program(f"what the program of {instance.name} returns", program)
                    yield from self._run_program(program, instance)
                timing.end_us = env.now

    def mask_silent_ranks(self, wait: BlockedWait) -> None:
        """Ends a wait whose masking deadline has expired, and masks the ranks whose signals are missing."""
        assert isinstance(wait.on, FlagWait)
        self.masked.update(wait.on.flags.writers(self.rank)[wait.on.missing_words(self.rank)].tolist())
        wait.on.flags.abandon(self.rank, wait.event)
        wait.deadline = None
        wait.event.succeed()

    def _run_program(self, program: Program, instance: CallInstance) -> Events:
        world = self.world
        for yielded in program:
            for verb in world.in_place_of(yielded, self.rank, instance):
                if world.schedule and (stall_us := world.schedule.stall_us()):
                    yield world.env.timeout(stall_us)
                if self.died_in is not None:
                    yield world.env.event()  # This event never fires, so every program of a dead rank stops here.
                yield from self._execute(verb, instance)

    def _execute(self, verb: Verb, instance: CallInstance) -> Events:
        world, rank = self.world, self.rank
        match verb:
            case verbs.Post():
                yield from self._post(verb, instance)
            case verbs.Wait():
                yield from self._wait_for_flags(verb, instance)
            case verbs.Read():
                self._read_flags(verb, instance)
            case verbs.Copy():
                yield self._copy(verb, instance)
            case verbs.Consume(buffer):
                yield self._copy(verbs.Copy(0, 0, source=buffer), instance)
            case verbs.Compute(time_us):
                yield world.env.timeout(time_us)
            case verbs.Spin():
                yield world.env.event()
            case verbs.Launch():
                yield from self._launch(verb, instance)
            case verbs.Barrier(name, ranks, cost_us=cost_us, communicator=group, peer_atomics=atomics):
                barrier = world.barriers.enter(rank, ranks, name, cost_us, communicator=group, peer_atomics=atomics)
                yield from self._block(verb, instance, barrier, barrier.passed, verb.deadline)
            case verbs.RunPipeline(pipeline, deadline):
                barrier = world.barriers.enter(rank, range(world.topology.num_ranks), pipeline.name, None)
                state = world.streams.join(rank, pipeline, barrier, instance.token_tag)
                yield from self._block(verb, instance, state, state.finished[rank], deadline)
            case verbs.Reset(Flags() as flags):
                flags.reset(rank)
            case verbs.Reset(Buffer() as buffer):
                buffer.reads.append((rank, world.env.now, NO_CALL))
            case verbs.Reset(Tails() as tails):
                tails.clean_since_us[rank] = world.env.now
            case verbs.RingDoorbell(qps):
                qps.ring(rank)
            case verbs.Flush(qps, deadline):
                yield from self._wait_for_completions(verb, instance, qps, 0, deadline)
            case verbs.Background(program):
                world.env.process(self._run_program(program, instance))
            case verbs.Die():
                self.died_in = instance.name
            case _:
                raise InputError(f"a program of {instance.name} yielded {verb!r}, which is not a verb")

    def _block(
        self, verb: Verb, instance: CallInstance, on: WaitTarget, event: simpy.Event, deadline: Deadline | None
    ) -> Events:
        """Waits for `event`, and records the wait for the checkers and the timeline."""
        env = self.world.env
        self.blocked.append(wait := BlockedWait(self.rank, instance, verb, on, event, deadline, env.now))
        yield event
        self.blocked.remove(wait)
        if env.now > wait.since_us:
            span = TimelineSpan(self.rank, instance.name, verbs.label(verb), wait.since_us, env.now, waiting=True)
            self.world.timeline.append(span)
        if wait.deadline and env.now - wait.since_us > wait.deadline.seconds * 1e6:
            self.overdue.append(wait)

    def _wait_for_flags(self, verb: verbs.Wait, instance: CallInstance) -> Events:
        flags, at_least = verb.flags, verb.at_least
        words: Ints | slice = slice(None) if verb.words is None else verb.words
        if self.masked:
            at_least = at_least * ~np.isin(flags.writers(self.rank)[words], list(self.masked))
        event = flags.wait(self.rank, words, at_least)
        yield from self._block(verb, instance, FlagWait(flags, words, at_least), event, verb.deadline)
        flags.take(self.rank, words, at_least if verb.consume else 0)

    def _read_flags(self, verb: verbs.Read, instance: CallInstance) -> None:
        flags, rank = verb.flags, self.rank
        if not (self.masked or flags.holds_one_each(rank)):
            message = f"in {instance.name}, rank {rank} uses {flags.name} while some are missing, or another call's"
            fix = "Wait for the words first, and keep peers from writing them again until they have been read."
            self.world.misreads.append(Finding(id="wrong-counts", message=message, fix=fix))
        flags.take(rank, slice(None), int(verb.consume))

    def _post(self, verb: verbs.Put | verbs.Get | verbs.Signal, instance: CallInstance) -> Events:
        world, num_requests = self.world, len(verb.peers)
        if not num_requests:
            return
        requests = wr.allocate(num_requests)
        requests[wr.QUEUE], requests[wr.RINGS_DOORBELL] = verb.qps.queues(self.rank, verb.peers, verb.qp), verb.ring
        if isinstance(verb, verbs.Signal):
            requests[wr.FLAGS], requests[wr.WORD] = verb.flags.number, verb.words
            requests[wr.ADDEND], requests[wr.IS_PLAIN_WRITE] = verb.add, not verb.atomic
        else:
            requests[wr.SIZE_BYTES], requests[wr.IS_GET] = verb.size_bytes, isinstance(verb, verbs.Get)
            requests[wr.LIMIT_LINK] = world.network.limit_link(self.rank, verb.limit)
            if verb.cargo:
                message_ids = world.ledger.record_write(instance.token_tag, verb.cargo, num_requests, verb.late_us)
                requests[wr.MESSAGE_ID] = message_ids
            if isinstance(verb, verbs.Get) and verb.source:
                is_stale = [verb.source.filled_in.get(peer) != instance.token_tag for peer in verb.peers.tolist()]
                requests[wr.MESSAGE_ID, is_stale] = wr.NO_TOKENS
        if world.schedule and verb.posters > 1:
            requests = requests[:, world.schedule.slot_order(num_requests, verb.posters)]
        verb.qps.post(requests)
        if verb.qps.checks_credit:
            yield from self._wait_for_completions(verb, instance, verb.qps, verb.qps.depth, None)

    def _wait_for_completions(
        self, verb: Verb, instance: CallInstance, qps: QueuePairs, max_outstanding: int, deadline: Deadline | None
    ) -> Events:
        """Waits until none of this rank's send queues holds more than `max_outstanding` incomplete requests."""
        needed = qps.reserved[self.rank] - max_outstanding
        words = np.flatnonzero(needed > 0)
        if max_outstanding:  # Stores into mapped memory have no queue depth, so only a flush waits for them.
            words = words[qps.via_nic(self.rank, words // qps.per_peer)]
        if len(words):
            wait = CompletionWait(qps, words, needed[words])
            yield from self._block(verb, instance, wait, qps.completed.wait(self.rank, words, wait.at_least), deadline)

    def _copy(self, verb: verbs.Copy, instance: CallInstance) -> simpy.Event:
        """Starts the copy, and returns the event of its end."""
        env, network, topology = self.world.env, self.world.network, self.world.topology
        if verb.source is not None:
            verb.source.reads.append((self.rank, env.now, instance.token_tag))
        if verb.target is not None:
            verb.target.filled_in[self.rank] = instance.token_tag
        hbm, limit = topology.hbm[self.rank], network.limit_link(self.rank, verb.limit)
        hbm_bytes = (verb.read_bytes + verb.written_bytes) / 2
        if topology.ranks_per_gpu == 1 or not hbm_bytes:
            times_us = network.send_uncontended(hbm, hbm_bytes), network.send_uncontended(limit, verb.read_bytes)
            return env.timeout(max(times_us))
        # Ranks that share a GPU contend for its memory bandwidth.
        done, read_ratio = env.event(), verb.read_bytes / hbm_bytes
        links, weights = np.array([[hbm], [limit if read_ratio else NO_LINK]]), np.array([[1.0], [read_ratio or 1.0]])
        network.send(
            FlowPaths(links, weights), np.array([hbm_bytes]), lambda _, sent_us: call_at(env, sent_us[0], done.succeed)
        )
        return done

    def _launch(self, verb: verbs.Launch, instance: CallInstance) -> Events:
        env, sms, timing = self.world.env, self.world.sms[self.rank], self.timings[instance.position]
        yield env.timeout(self.world.launch_us)
        yield from self._block(verb, instance, SmWait(verb.name, verb.num_sms), sms.get(verb.num_sms), None)
        self.world.timeline.append(
            span := TimelineSpan(self.rank, instance.name, verb.name, env.now, None, waiting=False)
        )
        timing.first_kernel_start_us = timing.first_kernel_start_us or env.now
        if len(verb.roles) == 1:
            yield from self._run_program(verb.roles[0], instance)
        else:
            yield env.all_of([env.process(self._run_program(role, instance)) for role in verb.roles])
        sms.put(verb.num_sms)
        span.end_us = env.now
        if verb.main:
            timing.kernel_us += env.now - span.start_us
