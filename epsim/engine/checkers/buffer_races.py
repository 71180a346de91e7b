"""Finds two accesses to the same bytes that nothing orders, of which one is a write, and writes that are lost unread.

Without slots, a transfer goes to an unknown part of its buffer. The writes of one call are then taken not to overlap,
and each must come before some read of that call, since a program may read the buffer piece by piece.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from epsim._util.arrays import Floats
from epsim.engine.checkers.vector_clocks import VectorClocks
from epsim.engine.devices.token_buffers import Buffer
from epsim.engine.devices.trace import AccessKind, BufferAccess, Thread

_READ, _WRITE = AccessKind.READ, AccessKind.WRITE
_WHOLE = -1
"""Stands for the slot of a write that names none."""


@dataclass(frozen=True, slots=True)
class Race:
    """Two accesses that conflict. `first` is the one that should have ended before the other starts."""

    first: BufferAccess
    second: BufferAccess
    is_ordered: bool = False
    """Whether `second` always comes first, and overwrites the data that `first` is meant to read."""
    is_certain: bool = True
    """False if they conflict only if they use the same part of a buffer, which is unknown without slots."""


@dataclass(slots=True)
class _History:
    """The accesses to one rank's copy of one buffer that a later access could still conflict with."""

    last_writes: dict[int, BufferAccess] = field(default_factory=dict)
    """By slot."""
    whole_writes: dict[tuple[Thread, AccessKind], BufferAccess] = field(default_factory=dict)
    reads: dict[tuple[Thread, frozenset[int] | None], BufferAccess] = field(default_factory=dict)
    """A thread's last access stands for its earlier ones, since what comes after it comes after them."""
    unread: dict[int, BufferAccess] = field(default_factory=dict)
    """By slot, the last write if nothing has read it."""
    lost: dict[int, tuple[BufferAccess, BufferAccess]] = field(default_factory=dict)
    """By slot, a write that was never read, and the one that replaced it."""

    def candidates(self, slots: frozenset[int] | None, *, with_reads: bool) -> Iterator[BufferAccess]:
        """Yields the accesses that touch any of the slots, in the same order in every run."""
        writes = self.last_writes.values() if slots is None else map(self.last_writes.get, slots)
        yield from filter(None, dict.fromkeys(writes))
        yield from self.whole_writes.values()
        if with_reads:
            for read in self.reads.values():
                if slots is None or read.slots is None or not slots.isdisjoint(read.slots):
                    yield read


def find_buffer_race(accesses: Sequence[BufferAccess], clocks: VectorClocks) -> Race | None:
    """Returns the first race in the trace, or else the first pair that may be one."""
    checker = _Checker(clocks)
    race = next(filter(None, map(checker.check, accesses)), None) or checker.check_unplaced(accesses)
    return race and checker.involve_the_reader(race, accesses)


def overlap_bytes(first: BufferAccess, second: BufferAccess) -> tuple[float, float] | None:
    """Returns a range of their allocation that both accesses touch."""
    (starts, ends), (other_starts, other_ends) = _byte_ranges(first), _byte_ranges(second)
    # Each is sorted and has no overlaps, so only the first other range that ends after a range starts can touch it.
    nearest = np.minimum(np.searchsorted(other_ends, starts, side="right"), len(other_ends) - 1)
    lows, highs = np.maximum(starts, other_starts[nearest]), np.minimum(ends, other_ends[nearest])
    return next(((lows[index], highs[index]) for index in np.flatnonzero(lows < highs)), None)


def _conflict(first: BufferAccess, second: BufferAccess) -> bool:
    if first.buffer is not second.buffer:
        return first.slots != frozenset() and overlap_bytes(first, second) is not None
    return first.slots is None or second.slots is None or not first.slots.isdisjoint(second.slots)


def _byte_ranges(access: BufferAccess) -> tuple[Floats, Floats]:
    buffer = access.buffer
    if access.slots is None or not buffer.slot_bytes:
        return np.array([float(buffer.start_bytes)]), np.array([buffer.end_bytes])
    starts = buffer.start_bytes + np.array(sorted(access.slots), float) * buffer.slot_bytes
    return starts, starts + buffer.slot_bytes


def _slots_of(access: BufferAccess, by_slot: Mapping[int, object]) -> list[int]:
    """Returns the keys of `by_slot` that the access touches."""
    return list(by_slot if access.slots is None or not by_slot else by_slot.keys() & access.slots)


class _Checker:
    def __init__(self, clocks: VectorClocks) -> None:
        self._clocks = clocks
        self._histories = defaultdict[tuple[Buffer, int], dict[Buffer, _History]](dict)
        """By allocation and rank, the history of each buffer in it."""
        self._fresh_slots: dict[BufferAccess, set[int]] = {}
        """For each read, the slots in which it found unread data of its call."""
        self._undecided: list[tuple[BufferAccess, BufferAccess]] = []
        """Unordered pairs of a write and a read of one call, which may be of different parts of a buffer."""

    def check(self, access: BufferAccess) -> Race | None:
        if access.slots is not None and not access.slots:
            return None
        buffer, is_write = access.buffer, access.kind is not _READ
        histories = self._histories[buffer.allocation, access.rank]
        history = histories.get(buffer) or histories.setdefault(buffer, _History())
        for earlier in history.candidates(access.slots, with_reads=is_write):
            is_safe = self._is_exempt(earlier, access) or self._is_ordered(earlier, access)
            if not is_safe and (race := self._judge(history, earlier, access)):
                return race
        for other, other_history in histories.items():
            if other is not buffer and other.overlaps(buffer) and (race := self._check_alias(other_history, access)):
                return race
        if not is_write:
            return self._record_read(history, access)
        self._record_write(history, access)
        return None

    def check_unplaced(self, accesses: Sequence[BufferAccess]) -> Race | None:
        """Requires a read after each unplaced write, and a write before each unplaced read of a get."""
        by_call = defaultdict[tuple[Buffer, int, int, AccessKind], list[BufferAccess]](list)
        for access in accesses if self._undecided else ():
            by_call[access.buffer, access.rank, access.token_tag, access.kind].append(access)
        for write, read in self._undecided:
            if read.is_unplaced:
                pairs = [(each, read) for each in by_call[read.buffer, read.rank, read.token_tag, _WRITE]]
            else:
                pairs = [(write, each) for each in by_call[read.buffer, read.rank, read.token_tag, _READ]]
            if not any(self._is_ordered(*pair) for pair in pairs):
                return Race(*pairs[-1])
        return next((Race(read, write, is_certain=False) for write, read in self._undecided), None)

    def involve_the_reader(self, race: Race, accesses: Sequence[BufferAccess]) -> Race:
        """Returns, in place of a race of two writes, the race of the read that belongs between them."""
        written, overwrite = race.first, race.second
        if written.kind is not _WRITE or overwrite.kind is not _WRITE:
            return race
        for read in accesses:
            is_same_data = (read.buffer, read.rank, read.token_tag) == (written.buffer, written.rank, written.token_tag)
            if read.kind is _READ and is_same_data and not self._is_ordered(read, written) and _conflict(read, written):
                if not self._is_ordered(written, read):
                    return race if read.buffer is not overwrite.buffer else Race(written, read)
                if _conflict(read, overwrite) and not self._is_ordered(overwrite, read):
                    return Race(read, overwrite)
        return race

    def _is_ordered(self, earlier: BufferAccess, later: BufferAccess) -> bool:
        return self._clocks.is_before_any(earlier.event, later.starts_after)

    @staticmethod
    def _is_exempt(earlier: BufferAccess, later: BufferAccess) -> bool:
        return earlier.kind is later.kind is _WRITE and (earlier.is_unplaced or later.is_unplaced)

    def _judge(self, history: _History, earlier: BufferAccess, later: BufferAccess) -> Race | None:
        """Works out which of two unordered accesses was meant to come first."""
        if _READ not in (earlier.kind, later.kind):
            is_reset_late = later.kind is AccessKind.RESET and later.token_tag <= earlier.token_tag
            return Race(later, earlier) if is_reset_late else Race(earlier, later)
        read, write = (earlier, later) if earlier.kind is _READ else (later, earlier)
        if write.token_tag != read.token_tag:
            return Race(write, read) if write.token_tag < read.token_tag else Race(read, write)
        if write.kind is _WRITE and (read.is_unplaced or (write.is_unplaced and not read.posted)):
            self._undecided.append((write, read))
            return None
        if read.posted and self._clocks.is_before_any(read.posted, write.starts_after):
            return Race(read, write)
        if read is later and (lost := self._find_lost_write(history, read)) and lost[1] is write:
            return Race(read, write) if self._is_ordered(lost[0], read) else Race(lost[0], read)
        fresh = self._fresh_slots.get(read, set())
        has_own_data = fresh if write.slots is None else fresh & {_WHOLE, *write.slots}
        return Race(read, write) if has_own_data else Race(write, read)

    def _check_alias(self, other: _History, access: BufferAccess) -> Race | None:
        is_write = access.kind is not _READ
        for earlier in other.candidates(None, with_reads=is_write):
            if not self._is_ordered(earlier, access) and overlap_bytes(earlier, access):
                return Race(access, earlier) if access.token_tag < earlier.token_tag else Race(earlier, access)
        for write in dict.fromkeys(other.unread.values()):
            if overlap_bytes(write, access):
                slots = [slot for slot, each in other.unread.items() if each is write]
                if is_write:
                    other.lost |= dict.fromkeys(slots, (write, access))
                for slot in slots:
                    del other.unread[slot]
        return None

    def _record_write(self, history: _History, write: BufferAccess) -> None:
        if write.slots is None:
            history.whole_writes[write.event.thread, write.kind] = write
        else:
            history.last_writes |= dict.fromkeys(write.slots, write)
        # A role fills all of a buffer without slots. Where any other unplaced write goes is unknown, so none is lost.
        if write.is_unplaced and (write.posted or write.buffer.num_slots):
            history.unread[_WHOLE] = write
            return
        for slot in _slots_of(write, history.lost):
            del history.lost[slot]
        for slot in _slots_of(write, history.unread):
            history.lost[slot] = history.unread.pop(slot), write
        if write.kind is _WRITE:
            history.unread |= dict.fromkeys([_WHOLE] if write.slots is None else write.slots, write)

    def _record_read(self, history: _History, read: BufferAccess) -> Race | None:
        if lost := self._find_lost_write(history, read):
            written, replacement = lost
            # A role may write its own memory twice. Its data is lost only if a request was posted in between.
            was_posted = read.posted and not self._clocks.is_before(replacement.event, read.posted)
            if replacement.buffer is not read.buffer or was_posted or (written.posted and not written.is_unplaced):
                return Race(read, replacement, is_ordered=True)
        history.reads[read.event.thread, read.slots] = read
        slots, unread = {*_slots_of(read, history.unread), *history.unread.keys() & {_WHOLE}}, history.unread
        self._fresh_slots[read] = {slot for slot in slots if unread.pop(slot).token_tag == read.token_tag}
        return None

    @staticmethod
    def _find_lost_write(history: _History, read: BufferAccess) -> tuple[BufferAccess, BufferAccess] | None:
        """Returns a write of the read's call that was replaced before anything read it, and its replacement."""
        pairs = (history.lost[slot] for slot in sorted(_slots_of(read, history.lost))) if history.lost else ()
        return next((pair for pair in pairs if pair[0].token_tag == read.token_tag), None)
