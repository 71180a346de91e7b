"""Describes a race on a buffer: both accesses with their source lines, and the ordering that is missing."""

from collections.abc import Iterator

from epsim.engine.checkers.buffer_races import Race, overlap_bytes
from epsim.engine.checkers.vector_clocks import VectorClocks
from epsim.engine.devices.trace import AccessKind, BufferAccess, Trace, TraceEvent, UnorderedSignal, WordAccess
from epsim.engine.finding_text import RACE_FIXES
from epsim.formats.result import Finding

_VERBS = {AccessKind.READ: "read", AccessKind.WRITE: "write", AccessKind.RESET: "reset"}


def report_buffer_race(race: Race, trace: Trace, clocks: VectorClocks) -> Finding:
    first, second = race.first, race.second
    finding_id, lines = _classify(race), [_describe_access(first), _describe_access(second)]
    if race.is_ordered:
        heading = f"{_describe_place(first, second)} is overwritten before its data is read"
        lines.append(f"The {_VERBS[second.kind]} always comes between the read and the write that it is meant to see.")
    else:
        heading = f"race on {_describe_place(first, second)}: nothing orders the first of these before the second"
        cause, explanation = _MissingOrder(race, trace, clocks).explain()
        finding_id, lines = cause or finding_id, [*lines, *explanation]
    finding_id = first.buffer.finding_ids.get(finding_id, finding_id)
    return Finding(id=finding_id, message="\n".join([heading, *lines]), fix=RACE_FIXES[finding_id])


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
            return "signal-overtakes-data", [sentence]
        needed, wait = self._find_needed_signal()
        if needed and wait and needed.flags.wrapped[needed.rank, needed.words[0]]:
            return "counter-wrapped", [
                f"{wait.event.origin} should have waited for {needed.event.origin}, but word {needed.words[0]} has"
                f" {needed.flags.bits} bits and wraps, so an older value ended the wait."
            ]
        if self._first.posted and self._is_before_second(self._first.posted):
            sentence = (
                f"The `{origin.step}` was posted in time, but may still be in flight. Only a signal on its own QP"
            )
            return None, [f"{sentence}, a Flush or a Poll waits for it."]
        sentences = [*self._describe_early_signal(noun), *self._describe_needed_signal(noun, needed, wait)]
        waiter = self._second.event.origin.role
        return None, sentences or [f"Before its access, {waiter} waits for nothing that follows the {noun}."]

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
        """Returns the first signal to the second access's rank that follows the first access, and a wait for its word."""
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

    def _describe_early_signal(self, noun: str) -> Iterator[str]:
        origin = self._issued.origin
        for signal in reversed(self._signals):
            sender = signal.event.origin
            if (sender.role, sender.call) == (origin.role, origin.call) and self._is_before_second(signal.event):
                waiter = self._second.event.origin.role
                yield f"The last signal that {waiter} waits for from there is {sender}, which comes before the {noun}."
                return

    def _describe_needed_signal(self, noun: str, signal: WordAccess | None, wait: WordAccess | None) -> Iterator[str]:
        if signal and wait:
            yield f"{signal.event.origin} follows the {noun}, but {wait.event.origin} can end without that signal."
        elif signal:
            yield f"{signal.event.origin} follows the {noun}, but nothing waits for it before the second access."
