"""Flags: named words in symmetric memory, which peers add to and their own rank waits on."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import simpy

from epsim._util.arrays import Bools, Floats, Ints
from epsim.engine.devices.counters import Counters
from epsim.engine.devices.trace import Origin, Thread, Trace, TraceEvent
from epsim.engine.simpy_events import EPSILON_US

MIN_SIGNALS_TO_MERGE = 16

_Values = TypeVar("_Values", Ints, Ints | int)


class LocalChange(NamedTuple):
    """A step with which a rank reset its own words, or subtracted from them."""

    words: Ints | slice
    origin: Origin
    time_us: float
    is_reset: bool


@dataclass(slots=True)
class _SignalHistory:
    """The signals that have landed in one word since its last reset, under a schedule."""

    addends: list[int] = field(default_factory=list)
    events: list[TraceEvent] = field(default_factory=list)
    num_seen: dict[Thread, int] = field(default_factory=dict)
    merging: Thread | None = None
    """Its last event comes after the first `num_merged` signals, and after nothing else."""
    num_merged: int = 0

    def merge(self, end: int, trace: Trace) -> TraceEvent:
        """Returns one event in place of the first `end` signals. A role of each call would otherwise list them all."""
        self.merging = self.merging or trace.new_thread("earlier signals")
        start, self.num_merged = self.num_merged, end
        return trace.add_event(self.merging, self.events[end - 1].origin, self.events[start:end])


class Flags(Counters):
    """Named counters in symmetric memory, which peers add to with `Signal`. `World.flags` allocates them.

    `number` identifies these flags in a work request. `writers` is a function of the reading rank that returns the rank
    that should write each of its words. With `bits`, the words are unsigned and wrap.
    """

    def __init__(
        self,
        env: simpy.Environment,
        num_ranks: int,
        number: int,
        name: str,
        writers: Callable[[int], Ints],
        bits: int | None,
    ) -> None:
        self.number, self.name, self.writers, self.bits = number, name, writers, bits
        super().__init__(env, num_ranks, len(self.writers(0)))
        self.erased, self.wrapped = np.zeros((2, *self.values.shape), bool)
        """Ranks x words masks of the words that a reset cleared before they were waited for, and that wrapped."""
        self.race_finding_id = "reset-race"
        self._waited_for: list[Ints | int] = [0] * num_ranks
        """By rank, the value that it has seen each word reach. One number stands for all words, to save memory."""
        self._last_addend = np.zeros(self.values.shape, np.int64)
        """The addend of each word's last signal, less 1. It takes no memory until it is written."""
        self._adds_only_ones = True
        self._last_post = np.zeros(self.values.shape, np.int32)
        """The post id of each word's last signal, plus 1."""
        self._local_changes = defaultdict[int, list[LocalChange]](list)
        self._histories = defaultdict[int, defaultdict[int, _SignalHistory]](lambda: defaultdict(_SignalHistory))
        self._in_flight = deque[tuple[float, Ints, Ints, Floats]]()
        """For each `add_signals`: a time by which it has landed, and its addresses, addends and times."""

    def add_signals(self, addresses: Ints, addends: Ints, post_ids: Ints, times_us: Floats) -> None:
        """Applies signals that land at `times_us`, which may be in the future."""
        self._forget_landed()
        self._last_post.ravel()[addresses] = post_ids + 1
        self._adds_only_ones = self._adds_only_ones and not np.count_nonzero(addends != 1)
        if not self._adds_only_ones:
            self._last_addend.ravel()[addresses] = addends - 1
        self.add(addresses, addends, times_us)
        self._in_flight.append((self._last_landing_us, addresses, addends, times_us))

    def land_signal(self, rank: int, word: int, addend: int, post_id: int, event: TraceEvent) -> None:
        """Applies one signal now, under a schedule."""
        self._last_post[rank, word], self._changed_us[rank, word] = post_id + 1, event.step_number
        if addend != 1 or not self._adds_only_ones:
            self._last_addend[rank, word], self._adds_only_ones = addend - 1, False
        history = self._histories[rank][word]
        history.addends.append(addend)
        history.events.append(event)
        self.add_now(rank, word, addend)
        if self.bits:
            self._wrap_words(np.array([rank * self.num_words + word]))

    def landed_values(self, rank: int) -> Ints:
        """Returns the rank's words without the additions that are still in flight."""
        return self._wrap(self.values[rank] - self._sum_in_flight(rank, slice(None)))

    def holds_one_each(self, rank: int) -> bool:
        """Returns whether each of the rank's words holds the addend of exactly one signal."""
        is_wrong = self.values[rank] != self._last_addends(rank, slice(None))
        return not (np.count_nonzero(is_wrong) or self._in_flight_until_us(rank, slice(None)))

    def mark_seen(self, rank: int, words: Ints | slice, values: Ints | int) -> None:
        """Records that the rank has seen its words reach these values, so that a reset erases nothing up to them."""
        seen = self._seen(rank, words)
        are_numbers = isinstance(seen, int) and isinstance(values, int)
        self._set_seen(rank, words, max(seen, values) if are_numbers else np.maximum(seen, values))

    def subtract(self, rank: int, words: Ints | slice, amounts: Ints | int | None, origin: Origin) -> None:
        """Subtracts `amounts` from the rank's words, or with None each word's last signal."""
        values = self.values[rank]
        amounts = self._last_addends(rank, words) if amounts is None else amounts
        values[words] = left = self._wrap(values[words] - amounts)
        if not self._adds_only_ones:
            self._last_addend[rank, words] *= left != 0
        self._record_local_change(rank, LocalChange(words, origin, self._env.now, is_reset=False))

    def reset(self, rank: int, words: Ints | slice, origin: Origin) -> None:
        """Zeroes the rank's words. An addition that is still in flight lands after the reset, and so survives it."""
        values, surviving, seen = self.values[rank], self._sum_in_flight(rank, words), self._seen(rank, words)
        if np.count_nonzero(landed := self._wrap(values[words] - surviving)):
            if np.count_nonzero(landed != seen):
                # A wait for any value above zero has seen a word that holds a single signal, such as a count.
                is_single = landed == self._last_addends(rank, words)
                self.erased[rank, words] |= (landed != 0) & ~((seen > 0) & (is_single | (landed <= seen)))
            if not self._adds_only_ones:
                self._last_addend[rank, words] *= surviving != 0
        values[words] = self._wrap(surviving)
        if isinstance(words, slice):
            self._histories.pop(rank, None)
            self._local_changes[rank].clear()
        else:
            for word in words.tolist():
                self._histories[rank].pop(word, None)
        self._record_local_change(rank, LocalChange(words, origin, self._env.now, is_reset=True))

    def signals_behind(
        self, rank: int, words: Sequence[int], surpluses: Sequence[int] | None, thread: Thread, trace: Trace
    ) -> list[TraceEvent]:
        """Returns the landings that a thread comes after when it sees the rank's words, apart from those it had seen.

        `surpluses` is how far each word is above the value that the thread waited for. The wait could have ended
        without the last signals that add up to no more than that, so it does not come after them.
        """
        events, histories = [], self._histories[rank]
        for index, word in enumerate(words):
            history = histories[word]
            end, surplus = len(history.addends), surpluses[index] if surpluses else -1
            while end and 0 <= history.addends[end - 1] <= surplus:
                end, surplus = end - 1, surplus - history.addends[end - 1]
            if end > (start := history.num_seen.get(thread, 0)):
                is_new_reader = history.num_seen and not start and end >= max(history.num_merged, MIN_SIGNALS_TO_MERGE)
                events += [history.merge(end, trace)] if is_new_reader else history.events[start:end]
                history.num_seen[thread] = end
        return events

    def was_signalled(self, rank: int, words: Ints | int) -> Bools:
        return self._last_post[rank, words] > 0

    def last_signal(self, rank: int, word: int) -> tuple[int, float]:
        """Returns the post id and the landing time of the last signal to a word that was signalled."""
        return int(self._last_post[rank, word]) - 1, float(self._changed_us[rank, word])

    def last_local_change(self, rank: int, word: int) -> LocalChange | None:
        changes = reversed(self._local_changes[rank])
        return next((each for each in changes if isinstance(each.words, slice) or word in each.words), None)

    def sum_keys(self, rank: int, words: Sequence[int]) -> list[Hashable]:
        """Returns the footprint keys that stand for the order in which signals land in the words."""
        return [(self, rank, word) for word in words]

    def drop_keys(self, rank: int, words: Sequence[int]) -> list[Hashable]:
        """Returns the footprint keys that a step writes if it may lower the words, and so block a wait again."""
        return [(self, rank, word, "drop") for word in words]

    def _last_addends(self, rank: int, words: Ints | slice) -> Ints | int:
        return 1 if self._adds_only_ones else self._last_addend[rank, words] + 1

    def _seen(self, rank: int, words: Ints | slice) -> Ints | int:
        seen = self._waited_for[rank]
        return seen if isinstance(seen, int) else seen[words]

    def _set_seen(self, rank: int, words: Ints | slice, values: Ints | int) -> None:
        seen = self._waited_for[rank]
        if isinstance(words, slice):
            self._waited_for[rank] = values
        elif not isinstance(seen, int):
            seen[words] = values
        elif not (isinstance(values, int) and values == seen):
            self._waited_for[rank] = row = np.full(self.num_words, seen)
            row[words] = values

    def _record_local_change(self, rank: int, change: LocalChange) -> None:
        self._set_seen(rank, change.words, 0)
        self._local_changes[rank].append(change)
        self._check_waiters(rank)

    def _wrap_words(self, addresses: Ints) -> None:
        if self.bits:
            sums = self.values.ravel()[addresses]
            self.values.ravel()[addresses] = wrapped = self._wrap(sums)
            self.wrapped.ravel()[addresses] |= wrapped != sums

    def _wrap(self, values: _Values) -> _Values:
        return values & ((1 << self.bits) - 1) if self.bits else values

    def _sum_in_flight(self, rank: int, words: Ints | slice) -> Ints | int:
        self._forget_landed()
        if not self._in_flight_until_us(rank, words):
            return 0
        sums = np.zeros(self.num_words, np.int64)
        for _, addresses, addends, times_us in self._in_flight:
            is_later = (addresses // self.num_words == rank) & (times_us > self._env.now + EPSILON_US)
            np.add.at(sums, addresses[is_later] % self.num_words, addends[is_later])
        return sums[words]

    def _forget_landed(self) -> None:
        while self._in_flight and self._in_flight[0][0] <= self._env.now:
            self._in_flight.popleft()
