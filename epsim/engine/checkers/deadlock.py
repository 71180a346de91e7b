"""Explains a run in which nothing can move, from the wait-for graph: the cause first, then its victims.

Each blocked wait either has a cause of its own, such as a request that was never rung, or leads to other
ranks that are blocked too. Ranks from which no cause can be reached wait in a circle.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import networkx as nx
import numpy as np

from epsim._util.arrays import Bools, Ints
from epsim.engine.devices import queue_pairs
from epsim.engine.devices.barriers import BarrierState
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.pipeline_runner import OpenStream
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.rank_process import Blocked, CompletionWait, FlagWait, Rank, SmWait
from epsim.engine.world import World
from epsim.formats.result import Finding

_LINES_SHOWN = 3
FIXES = {
    "peer-died": "Restart the group, or use a library that can mask a silent rank.",
    "link-cut": "Mend the link, or keep the ranks off it.",
    "doorbell-not-rung": "Ring the doorbell with the last request on each QP. Waiting and flushing never ring.",
    "qp-miswired": "Index the QP table in the order in which it was filled.",
    "send-queue-overrun": "Deepen the send queue, or wait for a free slot before posting.",
    "signal-erased": "Reset a flag only after its wait, and before any peer can write it again.",
    "peer-never-signalled": "Make every rank take part in every call, even with no tokens.",
    "collective-mismatch": "Make the same collective calls in the same order on every rank.",
    "peer-atomic-lost": "Join the GPUs by NVLink, or use a protocol with no atomics on peers' memory.",
    "credit-starved": "Make the ring larger than a chunk, and let every consumer return its credit.",
    "sms-exhausted": "Give the kernels that run together no more SMs than the GPU has.",
    "circular-wait": "Break the circle: signal before waiting, or keep one order on every rank.",
}


@dataclass
class _Cause:
    lines: dict[str, None] = field(default_factory=dict)
    """In order, and without repeats."""
    waits: dict[int, tuple[Blocked, int]] = field(default_factory=dict)
    """For each rank that it holds up directly: the wait, and the word or peer that is lacking."""


class WaitForGraph:
    def __init__(self, world: World, ranks: Sequence[Rank]) -> None:
        self._world, self._ranks = world, ranks
        self._is_blocked = np.array([bool(rank.blocked) for rank in ranks])
        self._is_dead = np.array([rank.died_in is not None for rank in ranks])
        self._position = np.array([len(rank.timings) - 1 for rank in ranks])
        self.waits_on = np.zeros((len(ranks), len(ranks)), bool)
        self._lacking: dict[int, tuple[Blocked, int]] = {}
        self._causes: dict[str, _Cause] = {}
        self._lost_signals: dict[Flags, list[tuple[str, QueuePairs, Ints]]] = {}
        for blocked in (blocked for rank in ranks for blocked in rank.blocked):
            self._follow(blocked)
        self._find_circle()

    def findings(self) -> list[Finding]:
        return [self._finding(name, self._causes[name]) for name in FIXES if name in self._causes]

    def stuck_on_cause(self) -> list[int]:
        return sorted({rank for cause in self._causes.values() for rank in cause.waits})

    def _blame(self, name: str, lines: Iterable[str], blocked: Blocked, lacking: int) -> None:
        cause = self._causes.setdefault(name, _Cause())
        cause.lines |= dict.fromkeys(lines)
        cause.waits.setdefault(blocked.rank, (blocked, lacking))

    def _follow(self, blocked: Blocked) -> None:
        match blocked.on:
            case FlagWait() as wait:
                self._follow_flags(blocked, wait)
            case CompletionWait(qps, words, at_least):
                stuck = words[qps.completed.short_of(blocked.rank, words, at_least)]
                # A rank's queues to itself tell the reader least.
                stuck = stuck[np.argsort(stuck // qps.per_peer == blocked.rank, kind="stable")]
                chosen = qps.queues(blocked.rank, stuck // qps.per_peer, stuck % qps.per_peer)
                name = "link-cut" if _severed(qps, chosen) else "doorbell-not-rung"
                self._blame(name, _DESCRIBE[name](qps, chosen), blocked, int(stuck[0]) // qps.per_peer)
            case BarrierState() as barrier:
                self._follow_barrier(blocked, barrier)
            case OpenStream(barrier=barrier) if not barrier.passed.triggered:
                self._follow_barrier(blocked, barrier)
            case OpenStream() as stream:
                self._blame(*stream.why_stuck(), blocked, blocked.rank)
            case SmWait(kernel, num_sms):
                free = self._world.sms[blocked.rank].level
                line = f"rank {blocked.rank}: {kernel} needs {num_sms} SMs at once, and {free} are free"
                self._blame("sms-exhausted", [line], blocked, blocked.rank)

    def _follow_flags(self, blocked: Blocked, wait: FlagWait) -> None:
        flags, rank = wait.flags, blocked.rank
        words = wait.lacking(rank)
        self._lacking.setdefault(rank, (blocked, int(words[0])))
        for name, qps, queue_of_word in self._signals_lost_to(flags):
            if (lost := queue_of_word[rank, words] >= 0).any():
                lines = _DESCRIBE[name](qps, np.unique(queue_of_word[rank, words[lost]]))
                self._blame(name, lines, blocked, int(words[lost][0]))
                words = words[~lost]
        if (erased := flags.erased[rank, words]).any():
            line = f"rank {rank} reset {flags.name} after {erased.sum()} of its signals had arrived, unread"
            self._blame("signal-erased", [line], blocked, int(words[erased][0]))
            words = words[~erased]
        self._follow_peers(blocked, flags.writers(rank)[words], words, f"adding to {flags.name!r}")

    def _signals_lost_to(self, flags: Flags) -> list[tuple[str, QueuePairs, Ints]]:
        """For each way of losing a request, the queue that lost each word's signal, or -1."""
        if flags not in self._lost_signals:
            self._lost_signals[flags] = []
            for qps in self._world.all_queue_pairs:
                behind_cut = qps.unsent[:, np.isin(qps.unsent[queue_pairs.QUEUE], list(qps.cut_lines))]
                ways = np.hstack([qps.severed, behind_cut]), qps.unsent, qps.misdelivered, qps.overwritten
                for name, requests in zip(_DESCRIBE, ways, strict=True):
                    signals = requests[:, requests[queue_pairs.FLAGS] == flags.number]
                    if signals.size:
                        lost = np.full(flags.values.shape, -1)
                        lost[qps.ends(signals[queue_pairs.QUEUE])[1], signals[queue_pairs.WORD]] = signals[
                            queue_pairs.QUEUE
                        ]
                        self._lost_signals[flags].append((name, qps, lost))
        return self._lost_signals[flags]

    def _follow_barrier(self, blocked: Blocked, barrier: BarrierState) -> None:
        own = barrier.arrivals[blocked.rank]
        first, name = min(barrier.arrivals.items())
        if odd := [rank for rank, other in sorted(barrier.arrivals.items()) if other != name]:
            line = f"rank {first} is in {name} where rank {odd[0]} is in {barrier.arrivals[odd[0]]}"
            self._blame("collective-mismatch", [line], blocked, odd[0])
        elif barrier.failure:
            self._blame(barrier.failure[0], barrier.failure[1:], blocked, barrier.ranks[-1])
        elif len(absent := np.setdiff1d(barrier.ranks, list(barrier.arrivals))):
            self._lacking.setdefault(blocked.rank, (blocked, int(absent[0])))
            self._follow_peers(blocked, absent, absent, f"entering {own}")

    def _follow_peers(self, blocked: Blocked, peers: Ints, lacking: Ints, duty: str) -> None:
        # A peer that has gone on to a later call has left this one's duty undone, even if it is blocked there.
        dead = self._is_dead[peers]
        gone = ~dead & (~self._is_blocked[peers] | (self._position[peers] > blocked.instance.position))
        self.waits_on[blocked.rank, peers[~(dead | gone)]] = True
        if dead.any():
            lines = (f"rank {peer} died in {self._ranks[peer].died_in}" for peer in np.unique(peers[dead]))
            self._blame("peer-died", lines, blocked, int(lacking[dead][0]))
        if gone.any():
            lines = (f"rank {peer} left {blocked.instance.name} without {duty}" for peer in np.unique(peers[gone]))
            self._blame("peer-never-signalled", lines, blocked, int(lacking[gone][0]))

    def _held_up_by(self, ranks: Iterable[int]) -> Bools:
        """Those ranks, and all that wait on them through any chain."""
        held = np.zeros(len(self._ranks), bool)
        newest = list(ranks)
        while len(newest):
            held[newest] = True
            newest = np.flatnonzero(self.waits_on[:, newest].any(axis=1) & ~held).tolist()
        return held

    def _find_circle(self) -> None:
        explained = self._held_up_by(self.stuck_on_cause())
        if len(rest := np.flatnonzero(self._is_blocked & ~explained)):
            others = self.waits_on & ~np.eye(len(self._ranks), dtype=bool)
            edges = [(rank, int(others[rank].argmax()) if others[rank].any() else rank) for rank in rest.tolist()]
            circle = [rank for rank, _ in nx.find_cycle(nx.DiGraph(edges))]
            line = " waits on ".join(f"rank {rank}" for rank in [*circle, circle[0]])
            for rank in circle:
                self._blame("circular-wait", [line], *self._lacking[rank])

    def _finding(self, name: str, cause: _Cause) -> Finding:
        lines = first_lines(list(cause.lines))
        blocked, lacking = next(iter(cause.waits.values()))
        behind = sorted(set(np.flatnonzero(self._held_up_by(cause.waits)).tolist()) - cause.waits.keys())
        lines.append(victims_line(blocked.instance.name, sorted(cause.waits)))
        if behind:
            lines.append(f"Waiting on them in turn: {name_ranks(behind)}.")
        signature = blocked.deadline.line(blocked.rank, lacking) if blocked.deadline else ""
        inferred = name == "peer-atomic-lost"
        return Finding(id=name, message="\n".join(lines), signature=signature, fix=FIXES[name], inferred=inferred)


def overruns(world: World) -> list[Finding]:
    """Requests that were overwritten in a run that finished all the same."""
    for qps in world.all_queue_pairs:
        if qps.overwritten.size:
            lines = _overrun(qps, np.unique(qps.overwritten[queue_pairs.QUEUE])[:_LINES_SHOWN])
            return [Finding(id="send-queue-overrun", message="\n".join(lines), fix=FIXES["send-queue-overrun"])]
    return []


def left_unrung(world: World, *, excused: Sequence[int], fatal: bool) -> list[Finding]:
    """Requests that no ring announced, in a run that finished because nothing waited for them."""
    for qps in world.all_queue_pairs:
        chosen = np.setdiff1d(qps.unsent[queue_pairs.QUEUE], list(qps.cut_lines))
        if len(chosen := chosen[~np.isin(qps.ends(chosen)[0], excused)]):
            lines = [*first_lines(_stranded(qps, chosen)), "The run ended without them being sent."]
            name, severity = "doorbell-not-rung", "fatal" if fatal else "warning"
            return [Finding(id=name, severity=severity, message="\n".join(lines), fix=FIXES[name])]
    return []


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"{len(ranks)} ranks ({', '.join(map(str, ranks[:4]))}{', ...' if len(ranks) > 4 else ''})"


def first_lines(lines: list[str]) -> list[str]:
    more = len(lines) - _LINES_SHOWN
    return [*lines[:_LINES_SHOWN], f"and {more} more like these"] if more > 0 else lines


def victims_line(call: str, ranks: Sequence[int]) -> str:
    return f"Stuck on this in {call}: {name_ranks(ranks)}."


def stranded_line(queue: Sequence[int], posted: int, rung: int, noun: str) -> str:
    """`queue` is its rank, peer and QP number."""
    counts = f"{posted} {noun}{'s' * (posted != 1)} posted, doorbell rung up to {rung}, {posted - rung} stranded"
    return f"{_name(*queue)}: {counts}"


def _name(rank: int, peer: int, qp: int) -> str:
    return f"rank {rank}, QP {qp} to rank {peer}"


def _names(qps: QueuePairs, chosen: Ints) -> list[str]:
    return list(map(_name, *qps.ends(chosen)))


def _stranded(qps: QueuePairs, chosen: Ints) -> list[str]:
    posted, rung = qps.reserved.ravel()[chosen].tolist(), qps.rung[chosen].tolist()
    noun = "get" if qps.unsent[queue_pairs.IS_GET].all() else "request"
    ends = zip(*qps.ends(chosen), strict=True)
    return [stranded_line(queue, count, upto, noun) for queue, count, upto in zip(ends, posted, rung, strict=True)]


def _miswired(qps: QueuePairs, chosen: Ints) -> list[str]:
    names, real_peers = _names(qps, chosen), qps.connected_to(chosen)
    return [f"{name} is connected to rank {peer} instead" for name, peer in zip(names, real_peers, strict=True)]


def _overrun(qps: QueuePairs, chosen: Ints) -> list[str]:
    lost = [np.count_nonzero(qps.overwritten[queue_pairs.QUEUE] == queue) for queue in chosen]
    return [
        f"{name}: {count} requests were overwritten unsent in a queue of depth {qps.depth}"
        for name, count in zip(_names(qps, chosen), lost, strict=True)
    ]


def _severed(qps: QueuePairs, chosen: Ints) -> list[str]:
    return [qps.cut_lines[queue] for queue in chosen.tolist() if queue in qps.cut_lines]


_DESCRIBE = {
    "link-cut": _severed,
    "doorbell-not-rung": _stranded,
    "qp-miswired": _miswired,
    "send-queue-overrun": _overrun,
}
