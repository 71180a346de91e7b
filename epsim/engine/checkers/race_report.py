"""Describes a race on a buffer: both accesses with their source lines, and the ordering that is missing."""

from collections.abc import Iterator

from epsim.engine.checkers.buffer_races import Race, overlap_bytes
from epsim.engine.checkers.vector_clocks import VectorClocks
from epsim.engine.devices.trace import AccessKind, BufferAccess, Origin, Trace, TraceEvent, UnorderedSignal, WordAccess
from epsim.engine.finding_text import RACE_FIXES
from epsim.formats.result import Finding

_VERBS = {AccessKind.READ: "read", AccessKind.WRITE: "write", AccessKind.RESET: "reset"}
_ONLY_OWN_REQUESTS = "A Flush on the peer does not help, since it completes only that rank's own requests."


def report_possible_race(race: Race) -> Finding:
    first, second = race.first, race.second
    lines = [
        f"nothing orders these two accesses to {_describe_place(first, second)}",
        *map(_describe_access, (first, second)),
        "They were taken to use different parts of it. If they can use the same part, this is a race.",
    ]
    fix = "Give the buffer num_slots, and name the slots of each access."
    return Finding(id="possible-race", severity="warning", message="\n".join(lines), fix=fix)


def report_buffer_race(race: Race, trace: Trace, clocks: VectorClocks) -> Finding:
    first, second = race.first, race.second
    finding_id, fix, lines = _classify(race), None, [_describe_access(first), _describe_access(second)]
    if race.is_ordered:
        heading = f"{_describe_place(first, second)} is overwritten before its data is read"
        lines.append(f"The {_VERBS[second.kind]} always comes between the read and the write that it is meant to see.")
    else:
        heading = f"race on {_describe_place(first, second)}: nothing orders the first of these before the second"
        missing = _MissingOrder(race, trace, clocks)
        cause, explanation = missing.explain()
        finding_id, lines = cause or finding_id, [*lines, *explanation]
        if not (cause or first.buffer.finding_ids or finding_id == "layouts-overlap"):
            fix = missing.fix_for_request() or _choose_fix(race)
    finding_id = first.buffer.finding_ids.get(finding_id, finding_id)
    return Finding(id=finding_id, message="\n".join([heading, *lines]), fix=fix or RACE_FIXES[finding_id])


def _choose_fix(race: Race) -> str | None:
    """Returns a fix if the finding's usual one, which is for two ranks that hand data over, does not fit."""
    first, second = race.first, race.second
    if first.event.origin.rank == second.event.origin.rank:
        return "Order the two roles with a SyncRoles, an Event, or one lock that both take."
    if first.kind is AccessKind.RESET:
        return "Pass a barrier, or signal the peers, after the reset and before they write."
    if first.posted and first.kind is AccessKind.READ:
        return "Signal the source's owner after the get is complete, and let it wait for that before it writes again."
    return None


def _classify(race: Race) -> str:
    first, second = race.first, race.second
    if first.buffer is not second.buffer:
        return "layouts-overlap"
    if first.kind is AccessKind.READ:
        return "source-reused" if first.posted else "overwrite-before-read"
    return "overwrite-before-read" if first.kind is second.kind is AccessKind.WRITE else "data-race"


def _describe_place(first: BufferAccess, second: BufferAccess) -> str:
    name, on_rank = repr(first.buffer.name), f"on rank {first.rank}"
    if first.buffer is not second.buffer:
        start, end = overlap_bytes(first, second) or (max(first.buffer.start_bytes, second.buffer.start_bytes),) * 2
        where = f"bytes {start:,.0f} to {end - 1:,.0f}" if end > start else f"byte {start:,.0f}"
        return f"{where} of {first.buffer.allocation.name!r} {on_rank}, where {name} and {second.buffer.name!r} overlap"
    slots = [each.slots for each in (first, second) if each.slots]
    return f"slot {min(frozenset.intersection(*slots))} of {name} {on_rank}" if slots else f"{name} {on_rank}"


def _describe_access(access: BufferAccess) -> str:
    return f"  {_VERBS[access.kind]}: {access.event.origin}"


def _name_step(origin: Origin) -> str:
    return f"`{origin.step}` at {origin.location}"


class _MissingOrder:
    """Looks in the trace for the step that was meant to order a race's first access before its second."""

    def __init__(self, race: Race, trace: Trace, clocks: VectorClocks) -> None:
        self._first, self._second, self._trace, self._clocks = race.first, race.second, trace, clocks
        self._issued = race.first.posted or race.first.event
        """The event at which a role made the first access, or posted it."""
        self._signals = [each for each in trace.word_accesses if each.kind is AccessKind.WRITE]

    def explain(self) -> tuple[str | None, list[str]]:
        """Returns a more exact finding id if there is one, and sentences that say what is missing."""
        noun, origin = _VERBS[self._first.kind], self._first.event.origin
        if signal := self._find_unordered_signal():
            if signal.is_relaxed:
                return "missing-release", [
                    f"{signal.posted.origin} follows the {noun}, but is relaxed, and so can land first."
                ]
            sentence = f"{signal.posted.origin} is a plain write, which adaptive routing can deliver before the data."
            if signal.is_on_unordered_network:
                sentence = f"{signal.posted.origin} can land before the data, since this network delivers in any order."
            return "signal-overtakes-data", [sentence]
        needed, wait = self._find_needed_signal()
        if needed and wait and needed.flags.wrapped[needed.rank, needed.words[0]]:
            return "counter-wrapped", [
                f"{wait.event.origin} should have waited for {needed.event.origin}, but word {needed.words[0]} has"
                f" {needed.flags.bits} bits and wraps, so an older value ended the wait."
            ]
        is_in_flight = self._first.posted and self._is_before_second(self._first.posted)
        if is_in_flight and not (needed and wait and needed.event.thread is self._first.event.thread):
            sentence = f"The `{origin.step}` was posted in time, but nothing waits for it to complete."
            if found := self._find_signal_on_other_qp():
                other, own_qp, other_qp = found
                sentence += f" It is on QP {own_qp}, so {_name_step(other)}, on QP {other_qp}, can land first."
            return None, [sentence]
        early = None if is_in_flight else self._find_early_signal()
        sentences = [*self._describe_signals(noun, early, needed, wait)]
        waiter = self._second.event.origin.role
        return None, sentences or [f"Before its access, {waiter} waits for nothing that follows the {noun}."]

    def fix_for_request(self) -> str | None:
        """Says who must complete the first access and when, if it is a request that was posted in time."""
        if not (self._first.posted and self._is_before_second(self._first.posted)):
            return None
        request, second = self._first.event.origin, self._second.event.origin
        flush = f"rank {request.rank}, which posts {_name_step(request)}, Flush after it and before"
        if found := self._find_signal_on_other_qp():
            signal, own_qp, _ = found
            return f"Post {_name_step(signal)} on QP {own_qp} too. Or let {flush} that signal. {_ONLY_OWN_REQUESTS}"
        if request.rank == second.rank:
            return f"Let {flush} {_name_step(second)}. A Poll for its completion also works."
        return (
            f"Follow the request with a signal on its own QP. Or let {flush} the signal or barrier that rank"
            f" {second.rank} waits for. If the peer is mapped, a Fence also works. {_ONLY_OWN_REQUESTS}"
        )

    def _find_signal_on_other_qp(self) -> tuple[Origin, int, int] | None:
        """Returns a signal to the request's peer that is posted between the accesses, and the QP of each."""
        if not (own := self._first.event.thread.queue_ends):
            return None
        for event in (signal.event for signal in self._signals):
            ends = event.thread.queue_ends
            if not ends or ends[:2] != own[:2] or ends == own:
                continue
            if self._clocks.is_before(self._issued, event) and self._is_before_second(event):
                return event.origin, own[2], ends[2]
        return None

    def _is_before_second(self, event: TraceEvent) -> bool:
        return self._clocks.is_before_any(event, self._second.starts_after)

    def _find_unordered_signal(self) -> UnorderedSignal | None:
        """Returns a signal that would have ordered the accesses, had it and those that relay it kept their order."""
        seen = list(self._second.starts_after)
        for signal in reversed(self._trace.unordered_signals):
            if self._clocks.is_before_any(signal.landed, seen):
                can_cover = signal.is_relaxed or signal.queue is self._first.event.thread
                if can_cover and self._clocks.is_before(self._issued, signal.posted):
                    return signal
                seen.append(signal.posted)
        return None

    def _find_needed_signal(self) -> tuple[WordAccess | None, WordAccess | None]:
        """Returns the first signal after the first access that goes to the second's rank, and a wait for its word."""
        rank = self._second.event.origin.rank
        following = (s for s in self._signals if s.rank == rank and self._clocks.is_before(self._first.event, s.event))
        if not (signal := next(following, None)):
            return None, None
        waits = (
            each
            for each in reversed(self._trace.word_accesses)
            if each.kind is AccessKind.WAIT and (each.flags, each.rank) == (signal.flags, rank)
            if signal.words[0] in each.words and self._is_before_second(each.event)
        )
        return signal, next(waits, None)

    def _find_early_signal(self) -> Origin | None:
        """Returns the last signal of the first access's role and call that the second access comes after."""
        origin = self._issued.origin
        for signal in reversed(self._signals):
            sender = signal.event.origin
            if (sender.role, sender.call) == (origin.role, origin.call) and self._is_before_second(signal.event):
                return sender
        return None

    def _describe_signals(
        self, noun: str, early: Origin | None, needed: WordAccess | None, wait: WordAccess | None
    ) -> Iterator[str]:
        # In a loop, one source line makes both signals, and only the count that is waited for tells them apart.
        is_same_line = bool(needed and early and needed.event.origin.location == early.location)
        if early:
            last = f"The last signal from {early.role} that the second access waits for is {early}"
            yield f"{last}, which comes before {'this' if is_same_line else 'the'} {noun}."
        if needed and wait and is_same_line:
            yield f"The next one follows the {noun}, but {wait.event.origin} can end without it."
        elif needed and wait:
            yield f"{needed.event.origin} follows the {noun}, but {wait.event.origin} can end without that signal."
        elif needed:
            yield f"{needed.event.origin} follows the {noun}, but nothing waits for it before the second access."
