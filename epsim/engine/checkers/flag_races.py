"""Finds a signal that races with a reset of its word, with a `Read` of it, or unless atomic with another signal."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from epsim.engine.checkers.vector_clocks import Horizon, VectorClocks
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.trace import AccessKind, Thread, WordAccess
from epsim.engine.finding_text import RACE_FIXES
from epsim.engine.known_failures import PEER_ATOMIC_LOST
from epsim.formats.result import Finding

MIN_ACCESSES_TO_FORGET = 64
_WRITE = AccessKind.WRITE


@dataclass(slots=True)
class _FlagHistory:
    """The accesses to one rank's copy of some flags."""

    signals: dict[tuple[int, Thread], WordAccess] = field(default_factory=dict)
    """By word and queue, the last signal."""
    non_atomic_words: set[int] = field(default_factory=set)
    resets: dict[int, WordAccess] = field(default_factory=dict)
    """By word, the last reset."""
    reads: dict[Thread, WordAccess] = field(default_factory=dict)
    uncertain: dict[int, tuple[WordAccess, WordAccess]] = field(default_factory=dict)
    """By word, a signal and a reset that may come in either order. It matters only if the word is then used."""
    num_kept: int = 0
    """The number of signals and reads that the last `forget` left."""

    def forget(self, horizon: Horizon, position: int) -> None:
        """Drops the accesses that come before all from `position` on. Each call may bring new threads."""
        self.signals, self.reads = horizon.not_passed(self.signals, position), horizon.not_passed(self.reads, position)
        self.num_kept = len(self.signals) + len(self.reads)


def find_flag_race(accesses: Sequence[WordAccess], clocks: VectorClocks) -> Finding | None:
    """Returns a finding for the first race in the trace."""
    histories = defaultdict[tuple[Flags, int], _FlagHistory](_FlagHistory)
    horizon = Horizon(clocks, [access.event for access in accesses])
    for position, access in enumerate(accesses):
        history = histories[access.flags, access.rank]
        if len(history.signals) + len(history.reads) >= 2 * history.num_kept + MIN_ACCESSES_TO_FORGET:
            history.forget(horizon, position)
        if finding := (_check_signal if access.kind is _WRITE else _check_own_access)(history, access, clocks):
            return finding
    return None


def _check_signal(history: _FlagHistory, signal: WordAccess, clocks: VectorClocks) -> Finding | None:
    (word,), event = signal.words, signal.event
    history.signals[word, event.thread] = signal
    if (reset := history.resets.get(word)) and not clocks.is_before(reset.event, event):
        history.uncertain.setdefault(word, (signal, reset))
    for read in history.reads.values():
        if not clocks.is_before(read.event, event):
            return _report("wrong-counts", signal, read, "The signal can land before or after the word is read.")
    if signal.non_atomic:
        history.non_atomic_words.add(word)
    return _check_non_atomic(history, signal, clocks) if word in history.non_atomic_words else None


def _check_non_atomic(history: _FlagHistory, signal: WordAccess, clocks: VectorClocks) -> Finding | None:
    for other in history.signals.values():
        reasons = {signal.non_atomic, other.non_atomic} - {None}
        is_rival = other.words == signal.words and other.event.origin.rank != signal.event.origin.rank
        if reasons and is_rival and not clocks.is_before(other.event, signal.event):
            if "plain write" in reasons:
                return _report("signal-overwritten", other, signal, "A plain write replaces the other rank's signal.")
            effect = "Over PCIe an add is a read and then a write, so one of them can be lost."
            finding = _report("peer-atomic-lost", other, signal, effect)
            return finding.model_copy(update={"source": PEER_ATOMIC_LOST.source, "inferred": True})
    return None


def _check_own_access(history: _FlagHistory, access: WordAccess, clocks: VectorClocks) -> Finding | None:
    if access.kind is not AccessKind.RESET and history.uncertain:
        for signal, reset in (history.uncertain[word] for word in access.words if word in history.uncertain):
            effect = (
                "The signal is erased if it lands before the reset, and counts if it lands after."
                f" {access.event.origin} depends on which."
            )
            return _report(access.flags.race_finding_id, signal, reset, effect)
    if access.kind is AccessKind.WAIT:
        return None
    unordered = [each for each in history.signals.values() if not clocks.is_before(each.event, access.event)]
    if access.kind is AccessKind.READ:
        history.reads[access.event.thread] = access
        for signal in unordered:
            return _report("wrong-counts", signal, access, "The signal can land before or after the word is read.")
    else:
        history.resets |= dict.fromkeys(access.words, access)
        history.uncertain = {word: pair for word, pair in history.uncertain.items() if word not in access.words}
        history.uncertain |= {each.words[0]: (each, access) for each in unordered if each.words[0] in access.words}
    return None


def _report(finding_id: str, signal: WordAccess, other: WordAccess, effect: str) -> Finding:
    lines = [
        f"race on word {signal.words[0]} of {signal.flags.name!r} on rank {signal.rank}: nothing orders these steps",
        f"  {signal.event.origin}",
        f"  {other.event.origin}",
        effect,
    ]
    return Finding(id=finding_id, message="\n".join(lines), fix=RACE_FIXES[finding_id])
