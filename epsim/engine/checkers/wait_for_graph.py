"""Explains a deadlock from the wait-for graph: first its cause, and then the ranks that wait because of it.

Each blocked wait either has a cause of its own, such as a request whose doorbell was never rung, or leads to other
ranks that are blocked too. Ranks from which no cause can be reached are in a cycle, or wait on one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import networkx as nx
import numpy as np

from epsim._util.arrays import Bools, Ints
from epsim.engine.checkers.blocked_roles import describe_blocked_role
from epsim.engine.checkers.send_queues import describe_queues, find_lost_requests
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.barriers import BarrierState, DeviceFailure
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.local_sync import Event
from epsim.engine.devices.pipeline_runner import PipelineState
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.trace import Origin
from epsim.engine.finding_text import FIXES, MAX_LINES, format_qp, format_ranks, format_stuck_ranks, truncate_lines
from epsim.engine.known_failures import KnownFailure
from epsim.engine.poll_loops import PollLoop
from epsim.engine.simulated_rank import SimulatedRank
from epsim.engine.waits import (
    AnyWait,
    BlockedWait,
    CompletionWait,
    EndlessProgram,
    FlagWait,
    LockWait,
    PollWait,
    Probe,
    RoleWait,
    SmWait,
    StreamWait,
    WaitTarget,
)
from epsim.engine.world import World
from epsim.formats.result import Finding


@dataclass
class _HangCause:
    """Everything that was found under one finding id."""

    lines: dict[str, None] = field(default_factory=dict)
    """The message lines, in order and without repeats."""
    waits: dict[int, tuple[BlockedWait, int]] = field(default_factory=dict)
    """For each rank that the cause blocks directly, its wait and the word or peer that it is missing."""
    roles: dict[BlockedWait, None] = field(default_factory=dict)
    """The waits that the cause blocks directly, apart from those that its lines already describe."""
    known_failure: KnownFailure | None = None


class WaitForGraph:
    """Traces every blocked wait of a stuck run to a cause, or to the ranks that it waits on."""

    def __init__(self, world: World, states: Sequence[SimulatedRank]) -> None:
        self._world, self._states = world, states
        self._is_blocked = np.array([bool(state.blocked) for state in states])
        self._is_dead = np.array([state.died_in is not None for state in states])
        self._call_position = np.array([len(state.timings) - 1 for state in states])
        self.waits_on = np.zeros((len(states), len(states)), bool)
        """The graph's edges: `waits_on[rank, peer]` is set if `rank` waits on `peer`, which is blocked too."""
        self._first_wait: dict[int, tuple[BlockedWait, int]] = {}
        """For each rank, its first wait on peers and the word or peer that it is missing, for reporting a cycle."""
        self._causes: dict[str, _HangCause] = {}
        self._lost_signals: dict[Flags, list[tuple[str, QueuePairs, Ints]]] = {}
        for state in states:
            for wait in state.blocked:
                self._trace(wait, wait.on)
        self._find_cycle()

    def findings(self) -> list[Finding]:
        """Returns one finding per cause, in the order of `FIXES`."""
        return [self._build_finding(finding_id) for finding_id in FIXES if finding_id in self._causes]

    def stuck_on_cause(self) -> list[int]:
        """Returns the ranks that a cause blocks directly."""
        return sorted({rank for cause in self._causes.values() for rank in cause.waits})

    def _add_cause(self, finding_id: str, lines: Iterable[str], wait: BlockedWait, missing: int) -> None:
        """Records that a cause blocks `wait`. `missing` is the word or peer that the wait's timeout line names."""
        cause = self._causes.setdefault(finding_id, _HangCause())
        cause.lines |= dict.fromkeys(lines)
        cause.waits.setdefault(wait.rank, (wait, missing))
        if not isinstance(wait.on, BarrierState | PipelineState | SmWait | CompletionWait):
            cause.roles[wait] = None

    def _add_device_failure(self, failure: DeviceFailure, wait: BlockedWait, missing: int) -> None:
        self._add_cause(failure.finding_id, failure.lines, wait, missing)
        if failure.known_failure:
            self._causes[failure.finding_id].known_failure = failure.known_failure

    def _trace(self, wait: BlockedWait, on: WaitTarget | Probe) -> None:
        origin = wait.origin
        match on:
            case FlagWait() as flag_wait if not flag_wait.is_met():
                self._trace_flags(wait, flag_wait)
            case CompletionWait() as completion_wait:
                self._trace_completions(wait, completion_wait)
            case BarrierState() as barrier:
                self._trace_barrier(wait, barrier)
            case PipelineState(barrier=barrier) if not barrier.passed.triggered:
                self._trace_barrier(wait, barrier)
            case PipelineState() as pipeline:
                self._add_device_failure(pipeline.explain_failure(), wait, wait.rank)
            case SmWait(kernel, num_sms):
                num_free = self._states[wait.rank].sms.num_free
                line = f"rank {wait.rank}: {kernel} needs {num_sms} SMs at once, and {num_free} are free"
                self._add_cause("sms-exhausted", [line], wait, wait.rank)
            case PollWait(qps, queue) if (wanted := on.as_completion_wait.at_least[0]) > qps.reserved.flat[queue]:
                name, num_posted = format_qp(*map(int, qps.ends(np.array(queue)))), qps.reserved.flat[queue]
                line = f"{name}: {origin.role} polls for completion {wanted}, but {num_posted} requests were posted"
                self._add_cause("nothing-posted", [line], wait, wait.rank)
            case PollWait():
                self._trace_completions(wait, on.as_completion_wait)
            case LockWait(lock=lock) if lock.holder:
                line = f"{origin.role} needs the lock {lock.name!r}, which {self._describe_holder(lock.holder)}"
                self._add_cause("lock-starved", [line], wait, wait.rank)
            case AnyWait(conditions=conditions):
                for condition in conditions:
                    self._trace(wait, condition)
            case PollLoop():
                line = f"in {origin.call}, {origin.role} keeps polling at {origin.location}, and nothing changes"
                self._add_cause("livelock", [line], wait, wait.rank)
                for probe, _ in on.results.values():
                    self._trace(wait, probe)
            case EndlessProgram():
                self._add_cause("livelock", [f"in {origin.call}, {origin.role} loops without end"], wait, wait.rank)
            case RoleWait(kernel, barrier) if self._is_stuck_locally(wait) or set(kernel.ended) - {*barrier.arrivals}:
                line = f"{origin.role} waits at {origin.location} for a role that never gets there"
                self._add_cause("role-never-arrived", [line], wait, wait.rank)
            case Event(name) if self._is_stuck_locally(wait):
                line = f"{origin.role} waits for the event {name!r}, which nothing records"
                self._add_cause("event-never-recorded", [line], wait, wait.rank)

    def _describe_holder(self, taken: Origin) -> str:
        waits = [each.origin for each in self._states[taken.rank].blocked if each.origin.role == taken.role]
        doing = f"holds while it waits at `{waits[-1].step}` ({waits[-1].location})" if waits else "never freed"
        return f"{taken.role} took at {taken.location} and {doing}"

    def _is_stuck_locally(self, wait: BlockedWait) -> bool:
        """Returns whether the rank's roles wait only for each other, so that no other wait explains this one."""
        return all(isinstance(each.on, RoleWait | Event | StreamWait) for each in self._states[wait.rank].blocked)

    def _trace_completions(self, wait: BlockedWait, completion_wait: CompletionWait) -> None:
        qps, words = completion_wait.qps, completion_wait.words
        stuck = words[qps.completed.short_of(wait.rank, words, completion_wait.at_least)]
        # A rank's QPs to itself are the least informative, so they are listed last.
        stuck = stuck[np.argsort(stuck // qps.per_peer == wait.rank, kind="stable")]
        queues = qps.queues(wait.rank, stuck // qps.per_peer, stuck % qps.per_peer)
        finding_id = "link-cut" if any(queue in qps.cut_lines for queue in queues.tolist()) else "doorbell-not-rung"
        self._add_cause(finding_id, describe_queues(finding_id, qps, queues), wait, int(stuck[0]) // qps.per_peer)

    def _trace_flags(self, wait: BlockedWait, flag_wait: FlagWait) -> None:
        """Explains each missing word by a lost signal, by what changed it, or by the rank that should write it."""
        flags, rank = flag_wait.flags, wait.rank
        words = flag_wait.missing_words()
        self._first_wait.setdefault(rank, (wait, int(words[0])))
        for finding_id, qps, queue_by_word in self._find_lost_signals(flags):
            if (lost := queue_by_word[rank, words] >= 0).any():
                lines = describe_queues(finding_id, qps, np.unique(queue_by_word[rank, words[lost]]))
                self._add_cause(finding_id, lines, wait, int(words[lost][0]))
                words = words[~lost]
        if (erased := flags.erased[rank, words]).any():
            line = f"rank {rank} reset {flags.name} after {erased.sum()} of its signals had arrived, unread"
            self._add_cause("signal-erased", [line], wait, int(words[erased][0]))
            words = words[~erased]
        if (wrapped := flags.wrapped[rank, words]).any():
            line = f"word {words[wrapped][0]} of {flags.name!r} on rank {rank} has {flags.bits} bits, and has wrapped"
            self._add_cause("counter-wrapped", [line], wait, int(words[wrapped][0]))
            words = words[~wrapped]
        change = flags.last_local_change(rank, int(words[0])) if len(words) else None
        is_other_role = change and change.origin.role != wait.origin.role and change.origin.call == wait.origin.call
        if change and is_other_role and not change.is_reset:
            line = f"{change.origin.role} consumed the signal in {flags.name!r} that {wait.origin.role} waits for"
            self._add_cause("signal-consumed", [line], wait, int(words[0]))
        writers, posts = flags.writers(rank)[words], self._world.devices.posts
        has_added = np.zeros(len(words), bool)
        for index in np.flatnonzero(flags.was_signalled(rank, words)).tolist():
            post = posts[flags.last_signal(rank, words[index])[0]]
            has_added[index] = (post.rank, post.call) == (writers[index], wait.origin.call)
        self._trace_peers(wait, writers[~has_added], words[~has_added], f"adding to {flags.name!r}")
        self._trace_peers(wait, writers[has_added], words[has_added], f"bringing {flags.name!r} to the wanted value")

    def _find_lost_signals(self, flags: Flags) -> list[tuple[str, QueuePairs, Ints]]:
        """Returns an entry for each way in which some QPs lost signals to `flags`.

        An entry is the finding id, the QPs, and a ranks x words array of the queue that lost each signal, or -1.
        """
        if flags not in self._lost_signals:
            self._lost_signals[flags] = []
            for qps in self._world.all_queue_pairs:
                for finding_id, requests in find_lost_requests(qps).items():
                    signals = requests[:, requests[wr.FLAGS] == flags.number]
                    if signals.size:
                        _, peers, _ = qps.ends(signals[wr.QUEUE])
                        queue_by_word = np.full(flags.values.shape, -1)
                        queue_by_word[peers, signals[wr.WORD]] = signals[wr.QUEUE]
                        self._lost_signals[flags].append((finding_id, qps, queue_by_word))
        return self._lost_signals[flags]

    def _trace_barrier(self, wait: BlockedWait, barrier: BarrierState) -> None:
        first_rank, first_name = min(barrier.arrivals.items())
        if mismatched := [rank for rank, name in sorted(barrier.arrivals.items()) if name != first_name]:
            other_rank = mismatched[0]
            line = f"rank {first_rank} is in {first_name} where rank {other_rank} is in {barrier.arrivals[other_rank]}"
            self._add_cause("collective-mismatch", [line], wait, other_rank)
        elif barrier.failure:
            self._add_device_failure(barrier.failure, wait, barrier.ranks[-1])
        elif len(absent := np.setdiff1d(barrier.ranks, list(barrier.arrivals))):
            self._first_wait.setdefault(wait.rank, (wait, int(absent[0])))
            self._trace_peers(wait, absent, absent, f"entering {barrier.arrivals[wait.rank]}")

    def _trace_peers(self, wait: BlockedWait, peers: Ints, missing: Ints, expected_action: str) -> None:
        """Blames the `peers` that died or left the call, and adds an edge to each of the others.

        `missing` holds, for each peer, the word or rank that the wait's timeout line would name.
        """
        dead = self._is_dead[peers]
        # A peer that is in a later call has skipped its part in this one, even if it is blocked there.
        left = ~dead & (~self._is_blocked[peers] | (self._call_position[peers] > wait.instance.position))
        self.waits_on[wait.rank, peers[~(dead | left)]] = True
        if dead.any():
            lines = (f"rank {peer} died in {self._states[peer].died_in}" for peer in np.unique(peers[dead]))
            self._add_cause("peer-died", lines, wait, int(missing[dead][0]))
        if left.any():
            call = wait.instance.name
            lines = (f"rank {peer} left {call} without {expected_action}" for peer in np.unique(peers[left]))
            self._add_cause("peer-never-signalled", lines, wait, int(missing[left][0]))

    def _transitive_waiters(self, ranks: Iterable[int]) -> Bools:
        """Returns a mask of `ranks`, and of all ranks that wait on them through any chain of waits."""
        reached = np.zeros(len(self._states), bool)
        frontier = list(ranks)
        while len(frontier):
            reached[frontier] = True
            frontier = np.flatnonzero(self.waits_on[:, frontier].any(axis=1) & ~reached).tolist()
        return reached

    def _find_cycle(self) -> None:
        """Adds a `circular-wait` cause if some blocked ranks do not lead to any other cause."""
        explained = self._transitive_waiters(self.stuck_on_cause())
        if len(unexplained := np.flatnonzero(self._is_blocked & ~explained)):
            on_peer = self.waits_on & ~np.eye(len(self._states), dtype=bool)
            edges = [
                (rank, int(on_peer[rank].argmax()) if on_peer[rank].any() else rank) for rank in unexplained.tolist()
            ]
            cycle = [rank for rank, _ in nx.find_cycle(nx.DiGraph(edges))]
            line = " waits on ".join(f"rank {rank}" for rank in [*cycle, cycle[0]])
            for rank in cycle:
                self._add_cause("circular-wait", [line], *self._first_wait[rank])

    def _build_finding(self, finding_id: str) -> Finding:
        cause = self._causes[finding_id]
        wait, missing = next(iter(cause.waits.values()))
        lines = truncate_lines(list(cause.lines))
        examples = list(cause.roles)[: 1 if len(cause.roles) > MAX_LINES else MAX_LINES]
        lines += [describe_blocked_role(each, self._world) for each in examples]
        lines.append(format_stuck_ranks(wait.instance.name, sorted(cause.waits)))
        waiters = set(np.flatnonzero(self._transitive_waiters(cause.waits)).tolist())
        if indirect := sorted(waiters - cause.waits.keys()):
            lines.append(f"Waiting on them in turn: {format_ranks(indirect)}.")
        if known := cause.known_failure:
            lines.append(known.notice)
        return Finding(
            id=finding_id,
            message="\n".join(lines),
            signature=wait.deadline.line(wait.rank, missing) if wait.deadline else "",
            fix=FIXES[finding_id],
            source=known.source if known else "",
            inferred=known.inferred if known else False,
        )
