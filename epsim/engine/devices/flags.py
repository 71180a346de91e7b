"""Flags: named words in symmetric memory, which peers add to and their own rank waits on."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import simpy

from epsim._util.arrays import Bools, Floats, Ints
from epsim.engine.devices.counters import Counters
from epsim.engine.devices.trace import Origin, Thread, TraceEvent
from epsim.engine.simpy_events import EPSILON_US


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
        # Per word, these hold the value that the rank has waited for, and the addend of the last signal, less 1.
        self._waited_for, self._last_addend = np.zeros((2, *self.values.shape), np.int64)
        self._last_post = np.zeros(self.values.shape, np.int32)
        """The post id of each word's last signal, plus 1."""
        self._local_changes = defaultdict[int, list[LocalChange]](list)
        self._histories = defaultdict[int, defaultdict[int, _SignalHistory]](lambda: defaultdict(_SignalHistory))
        self._in_flight: list[tuple[float, Ints, Ints, Floats]] = []
        """The last landing time, addresses, addends and times of each `add_signals` that has not fully landed."""

    def add_signals(self, addresses: Ints, addends: Ints, post_ids: Ints, times_us: Floats) -> None:
        """Applies signals that land at `times_us`, which may be in the future."""
        self._forget_landed()
        self._in_flight.append((float(times_us.max()), addresses, addends, times_us))
        self._last_post.ravel()[addresses], self._last_addend.ravel()[addresses] = post_ids + 1, addends - 1
        self.add(addresses, addends, times_us)

    def land_signal(self, rank: int, word: int, addend: int, post_id: int, event: TraceEvent) -> None:
        """Applies one signal now, under a schedule."""
        self._last_post[rank, word], self._last_addend[rank, word] = post_id + 1, addend - 1
        self._changed_us[rank, word] = self._env.now
        history = self._histories[rank][word]
        history.addends.append(addend)
        history.events.append(event)
        self.add_now(rank * self.num_words + word, addend)

    def landed_values(self, rank: int) -> Ints:
        """Returns the rank's words without the additions that are still in flight."""
        if self._have_landed(rank, slice(None)):
            return self.values[rank].copy()
        return self._wrap(self.values[rank] - self._sum_in_flight(rank))

    def holds_one_each(self, rank: int) -> bool:
        """Returns whether each of the rank's words holds the addend of exactly one signal."""
        values = self.values[rank]
        return bool((values == self._last_addend[rank] + 1).all()) and self._have_landed(rank, slice(None))

    def mark_seen(self, rank: int, words: Ints | slice, values: Ints | int) -> None:
        """Records that the rank has seen its words reach these values, so that a reset erases nothing up to them."""
        self._waited_for[rank, words] = np.maximum(self._waited_for[rank, words], values)

    def subtract(self, rank: int, words: Ints | slice, amounts: Ints | int | None, origin: Origin) -> None:
        """Subtracts `amounts` from the rank's words, or with None each word's last signal."""
        amounts = self._last_addend[rank, words] + 1 if amounts is None else amounts
        self.values[rank, words] = left = self._wrap(self.values[rank, words] - amounts)
        self._waited_for[rank, words] = 0
        self._last_addend[rank, words] *= left.astype(bool)
        self._record_local_change(rank, LocalChange(words, origin, self._env.now, is_reset=False))

    def reset(self, rank: int, words: Ints | slice, origin: Origin) -> None:
        """Zeroes the rank's words. An addition that is still in flight lands after the reset, and so survives it."""
        row, surviving = (rank, words), self._sum_in_flight(rank)[words]
        if np.count_nonzero(landed := self._wrap(self.values[row] - surviving)):
            # A wait for any value above zero has seen a word that holds a single signal, such as a count.
            waited_for, is_single = self._waited_for[row], landed == self._last_addend[row] + 1
            self.erased[row] |= (landed != 0) & ~((waited_for > 0) & (is_single | (landed <= waited_for)))
            self._last_addend[row] *= surviving != 0
        self.values[row], self._waited_for[row] = self._wrap(surviving), 0
        if isinstance(words, slice):
            self._histories.pop(rank, None)
            self._local_changes[rank].clear()
        else:
            for word in words.tolist():
                self._histories[rank].pop(word, None)
        self._record_local_change(rank, LocalChange(words, origin, self._env.now, is_reset=True))

    def signals_behind(
        self, rank: int, words: Sequence[int], surpluses: Sequence[int] | None, thread: Thread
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
                events += history.events[start:end]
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

    def _record_local_change(self, rank: int, change: LocalChange) -> None:
        self._local_changes[rank].append(change)
        self._check_waiters(rank)

    def _apply(self, addresses: Ints | int, amounts: Ints | int) -> None:
        super()._apply(addresses, amounts)
        if self.bits:
            sums = self.values.ravel()[addresses]
            self.values.ravel()[addresses] = wrapped = self._wrap(sums)
            self.wrapped.ravel()[addresses] |= wrapped != sums

    def _wrap(self, values: Ints) -> Ints:
        return values & ((1 << self.bits) - 1) if self.bits else values

    def _sum_in_flight(self, rank: int) -> Ints:
        sums = np.zeros(self.num_words, np.int64)
        self._forget_landed()
        for _, addresses, addends, times_us in self._in_flight:
            is_later = (addresses // self.num_words == rank) & (times_us > self._env.now + EPSILON_US)
            np.add.at(sums, addresses[is_later] % self.num_words, addends[is_later])
        return sums

    def _forget_landed(self) -> None:
        self._in_flight = [entry for entry in self._in_flight if entry[0] > self._env.now]
