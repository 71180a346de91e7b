"""Finds two accesses to the same bytes that nothing orders, of which one is a write, and writes that are lost unread.

Without slots, a transfer goes to an unknown part of its buffer. The writes of one call are then taken not to overlap,
and each must come before some read of that call, since a program may read the buffer piece by piece.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from epsim._util.arrays import Floats
from epsim.engine.checkers.vector_clocks import Horizon, VectorClocks
from epsim.engine.devices.token_buffers import Buffer
from epsim.engine.devices.trace import AccessKind, BufferAccess, Thread

_READ, _WRITE = AccessKind.READ, AccessKind.WRITE
_WHOLE = -1
"""Stands for the slot of a write that names none."""
MIN_ACCESSES_TO_FORGET = 64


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

    aliases: list["_History"] = field(default_factory=list)
    """The histories of the buffers that overlap this one."""
    last_writes: dict[int, BufferAccess] = field(default_factory=dict)
    """By slot."""
    whole_writes: dict[tuple[Thread, AccessKind], BufferAccess] = field(default_factory=dict)
    whole_resets: dict[tuple[Thread, AccessKind], BufferAccess] = field(default_factory=dict)
    """Those of `whole_writes` that an unplaced write can race with."""
    reads: dict[tuple[Thread, frozenset[int] | None], BufferAccess] = field(default_factory=dict)
    """A thread's last access stands for its earlier ones, since what comes after it comes after them."""
    unread: dict[int, BufferAccess] = field(default_factory=dict)
    """By slot, the last write if nothing has read it."""
    lost: dict[int, tuple[BufferAccess, BufferAccess]] = field(default_factory=dict)
    """By slot, a write that was never read, and the one that replaced it."""
    num_kept: int = 0
    """The number of reads and whole writes that the last `forget` left."""

    def candidates(
        self, slots: frozenset[int] | None, *, with_reads: bool, with_whole_writes: bool = True
    ) -> list[BufferAccess]:
        """Returns the accesses that touch any of the slots, in the same order in every run."""
        found: list[BufferAccess] = []
        if last_writes := self.last_writes:
            writes = last_writes.values() if slots is None else filter(None, map(last_writes.get, slots))
            found += writes if slots and len(slots) == 1 else dict.fromkeys(writes)
        if self.whole_writes:
            found += (self.whole_writes if with_whole_writes else self.whole_resets).values()
        if with_reads and self.reads:
            found += [read for read in self.reads.values() if _share_slots(slots, read.slots)]
        return found

    def forget(self, horizon: Horizon, position: int) -> None:
        """Drops the accesses that come before all from `position` on. Each call may bring new threads."""
        self.reads, self.whole_writes = (
            horizon.not_passed(self.reads, position),
            horizon.not_passed(self.whole_writes, position),
        )
        self.whole_resets = horizon.not_passed(self.whole_resets, position)
        self.num_kept = len(self.reads) + len(self.whole_writes)


def find_buffer_race(accesses: Sequence[BufferAccess], clocks: VectorClocks) -> Race | None:
    """Returns the first race in the trace, or else the first pair that may be one."""
    checker = _Checker(clocks, Horizon(clocks, [access.starts_after[0] for access in accesses]))
    race = next(filter(None, map(checker.check, count(), accesses)), None) or checker.check_unplaced(accesses)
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
    return _share_slots(first.slots, second.slots)


def _share_slots(first: frozenset[int] | None, second: frozenset[int] | None) -> bool:
    return first is None or second is None or not first.isdisjoint(second)


def _byte_ranges(access: BufferAccess) -> tuple[Floats, Floats]:
    buffer = access.buffer
    if access.slots is None or not buffer.slot_bytes:
        return np.array([float(buffer.start_bytes)]), np.array([buffer.end_bytes])
    starts = buffer.start_bytes + np.array(sorted(access.slots), float) * buffer.slot_bytes
    return starts, starts + buffer.slot_bytes


def _slots_of(access: BufferAccess, by_slot: Mapping[int, object]) -> Iterable[int]:
    """Returns the keys of `by_slot` that the access touches."""
    return list(by_slot) if access.slots is None else by_slot.keys() & access.slots


class _Checker:
    def __init__(self, clocks: VectorClocks, horizon: Horizon) -> None:
        self._clocks, self._horizon = clocks, horizon
        self._histories: dict[tuple[Buffer, int], _History] = {}
        """By buffer and rank."""
        self._buffers = defaultdict[tuple[Buffer, int], list[Buffer]](list)
        """By allocation and rank, the buffers in it that have a history."""
        self._fresh_slots: dict[BufferAccess, set[int]] = {}
        """For each read, the slots in which it found unread data of its call."""
        self._undecided: list[tuple[BufferAccess, BufferAccess]] = []
        """Unordered pairs of a write and a read of one call, which may be of different parts of a buffer."""

    def check(self, position: int, access: BufferAccess) -> Race | None:
        if access.slots is not None and not access.slots:
            return None
        history = self._histories.get((access.buffer, access.rank)) or self._start_history(access.buffer, access.rank)
        is_write, is_unplaced_write = access.kind is not _READ, access.is_unplaced and access.kind is _WRITE
        for earlier in history.candidates(access.slots, with_reads=is_write, with_whole_writes=not is_unplaced_write):
            is_ordered = self._clocks.is_before_any(earlier.event, access.starts_after)
            if not (is_ordered or self._is_exempt(earlier, access)) and (race := self._judge(history, earlier, access)):
                return race
        for alias in history.aliases:
            if race := self._check_alias(alias, access):
                return race
        if len(history.reads) + len(history.whole_writes) >= 2 * history.num_kept + MIN_ACCESSES_TO_FORGET:
            history.forget(self._horizon, position)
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

    def _start_history(self, buffer: Buffer, rank: int) -> _History:
        history = self._histories[buffer, rank] = _History()
        neighbours = self._buffers[buffer.allocation, rank]
        for alias in (self._histories[other, rank] for other in neighbours if other.overlaps(buffer)):
            history.aliases.append(alias)
            alias.aliases.append(history)
        neighbours.append(buffer)
        return history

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
            if write.kind is not _WRITE:
                history.whole_resets[write.event.thread, write.kind] = write
        else:
            history.last_writes |= (by_slot := dict.fromkeys(write.slots, write))
        # A role fills all of a buffer without slots. Where any other unplaced write goes is unknown, so none is lost.
        if write.is_unplaced and (write.posted or write.buffer.num_slots):
            history.unread[_WHOLE] = write
            return
        for slot in _slots_of(write, history.lost) if history.lost else ():
            del history.lost[slot]
        for slot in _slots_of(write, history.unread):
            history.lost[slot] = history.unread.pop(slot), write
        if write.kind is _WRITE:
            history.unread |= {_WHOLE: write} if write.slots is None else by_slot

    def _record_read(self, history: _History, read: BufferAccess) -> Race | None:
        if history.lost and (lost := self._find_lost_write(history, read)):
            written, replacement = lost
            # A role may write its own memory twice. Its data is lost only if a request was posted in between.
            was_posted = read.posted and not self._clocks.is_before(replacement.event, read.posted)
            if replacement.buffer is not read.buffer or was_posted or (written.posted and not written.is_unplaced):
                return Race(read, replacement, is_ordered=True)
        history.reads[read.event.thread, read.slots] = read
        if unread := history.unread:
            fresh = self._fresh_slots[read] = set()
            for slot in list(unread) if read.slots is None else (_WHOLE, *read.slots):
                if (write := unread.pop(slot, None)) and write.token_tag == read.token_tag:
                    fresh.add(slot)
        return None

    @staticmethod
    def _find_lost_write(history: _History, read: BufferAccess) -> tuple[BufferAccess, BufferAccess] | None:
        """Returns a write of the read's call that was replaced before anything read it, and its replacement."""
        pairs = (history.lost[slot] for slot in sorted(_slots_of(read, history.lost)))
        return next((pair for pair in pairs if pair[0].token_tag == read.token_tag), None)
