"""Flags and completion counters: words of memory that requests add to, and that programs wait on."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import cast

import numpy as np
import simpy

from epsim._util.arrays import Bools, Floats, Ints
from epsim.engine.simpy_events import EPSILON_US, call_at


@dataclass(slots=True, eq=False)
class _Waiter:
    """A wait for some of a rank's words to reach their targets."""

    rank: int
    words: Ints | slice
    at_least: Ints | int
    event: simpy.Event
    watched_word: int = 0
    """A word that was below its target at the last full check. The others need no check until it reaches it."""
    watched_target: int = 0


class Counters:
    """One row of `num_words` integer words per rank. The address of a word is `rank * num_words + word`.

    `add` applies an addition as soon as its time is known, which may be before that time. Each word keeps the time
    of its last change, and a waiter sleeps until then. So a thousand additions cost one event, but a wait that an
    earlier addition would have ended lasts too long. Schedules use `PendingAdds` instead, which is exact.
    """

    def __init__(self, env: simpy.Environment, num_ranks: int, num_words: int) -> None:
        self._env, self.num_words = env, num_words
        self.values = np.zeros((num_ranks, num_words), np.int64)
        self._changed_us = np.zeros((num_ranks, num_words))
        self._waiters: dict[int, list[_Waiter]] = {}

    def add(self, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        """Applies additions that land at `times_us`, which may be in the future."""
        np.add.at(self.values.ravel(), addresses, amounts)
        np.maximum.at(self._changed_us.ravel(), addresses, times_us)
        if self._waiters:
            for rank in np.flatnonzero(np.bincount(addresses // self.num_words)).tolist():
                self._check_waiters(rank)

    def add_now(self, address: int, amount: int) -> None:
        rank, word = divmod(address, self.num_words)
        self.values[rank, word] += amount
        self._check_waiters(rank)

    def wait(self, rank: int, words: Ints | slice, at_least: Ints | int) -> simpy.Event:
        """Returns an event that fires once all the rank's `words` have reached `at_least`."""
        waiter = _Waiter(rank, words, at_least, self._env.event())
        self._check_waiter(waiter)
        return waiter.event

    def abandon(self, rank: int, event: simpy.Event) -> None:
        """Cancels the wait that returned `event`."""
        self._waiters[rank] = [waiter for waiter in self._waiters[rank] if waiter.event is not event]

    def short_of(self, rank: int, words: Ints | slice, at_least: Ints | int) -> Bools:
        """Returns, for each of the rank's `words`, whether it is below `at_least`."""
        return self.values[rank, words] < at_least

    def _check_waiters(self, rank: int) -> None:
        for waiter in self._waiters.pop(rank, ()):
            if self.values.item(rank, waiter.watched_word) < waiter.watched_target:
                self._waiters.setdefault(rank, []).append(waiter)
            else:
                self._check_waiter(waiter)

    def _check_waiter(self, waiter: _Waiter) -> None:
        is_below, at_least = self.short_of(waiter.rank, waiter.words, waiter.at_least), waiter.at_least
        if is_below.size and is_below[first := int(is_below.argmax())]:
            waiter.watched_word = first if isinstance(waiter.words, slice) else int(waiter.words[first])
            waiter.watched_target = at_least[first] if isinstance(at_least, np.ndarray) else at_least
            self._waiters.setdefault(waiter.rank, []).append(waiter)
        elif (ready_us := self._changed_us[waiter.rank, waiter.words].max(initial=0)) > self._env.now + EPSILON_US:
            # A reset may come before the last addition lands, so the words are checked again then.
            call_at(self._env, float(ready_us), lambda: self._check_waiter(waiter))
        else:
            waiter.event.succeed()


class PendingAdds:
    """Applies each addition at the time when it lands, so that a wait ends on the first one that satisfies it."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env, self._sequence_numbers = env, count()
        # SimPy orders events by delay, and rounding a delay could swap two simultaneous additions from one QP.
        self._heap: list[tuple[float, int, Counters, int, int]] = []

    def add(self, counters: Counters, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        amount_list = amounts.tolist() if isinstance(amounts, np.ndarray) else [amounts] * len(addresses)
        time_list_us: list[float] = times_us.tolist()
        for time_us, address, amount in zip(time_list_us, addresses.tolist(), amount_list, strict=True):
            heappush(self._heap, (time_us, next(self._sequence_numbers), counters, address, amount))
        for time_us in dict.fromkeys(time_list_us):
            self._env.timeout(max(time_us - self._env.now, 0.0), time_us).callbacks.append(self._apply_due)

    def _apply_due(self, event: simpy.Event) -> None:
        until_us = cast(float, event.value) + EPSILON_US
        while self._heap and self._heap[0][0] <= until_us:
            _, _, counters, address, amount = heappop(self._heap)
            counters.add_now(address, amount)


class Flags(Counters):
    """Named counters in symmetric memory, which peers add to with `Signal`. `World.flags` allocates them.

    `number` identifies these flags in a work request. `writers` is a function of the reading rank that returns the rank
    that should write each of its words.
    """

    def __init__(
        self, env: simpy.Environment, num_ranks: int, number: int, name: str, writers: Callable[[int], Ints]
    ) -> None:
        self.number, self.name, self.writers = number, name, writers
        super().__init__(env, num_ranks, len(self.writers(0)))
        self.erased = np.zeros(self.values.shape, bool)
        """A ranks x words mask of the words that a reset cleared before the rank had waited for them."""
        self._waited_since_reset = np.zeros(num_ranks, bool)
        self._in_flight: list[tuple[float, Ints, Ints | int, Floats]] = []
        """The last landing time and the arguments of each `add` that has not fully landed."""

    def add(self, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        self._forget_landed()
        self._in_flight.append((float(times_us.max()), addresses, amounts, times_us))
        super().add(addresses, amounts, times_us)

    def holds_one_each(self, rank: int) -> bool:
        """Returns whether exactly one signal has landed in each of the rank's words."""
        return bool(((self.values[rank] == 1) & (self._changed_us[rank] <= self._env.now + EPSILON_US)).all())

    def take(self, rank: int, words: Ints | slice, amounts: Ints | int) -> None:
        """Subtracts `amounts` from the words, and records that the rank has seen its flags since their last reset."""
        self.values[rank, words] -= amounts
        self._waited_since_reset[rank] = True

    def reset(self, rank: int) -> None:
        """Zeroes the rank's words. An addition that is still in flight lands after the reset, and so survives it."""
        surviving = np.zeros(self.num_words, np.int64)
        self._forget_landed()
        for _, addresses, amounts, times_us in self._in_flight:
            is_later = (addresses // self.num_words == rank) & (times_us > self._env.now + EPSILON_US)
            words = addresses[is_later] % self.num_words
            np.add.at(surviving, words, np.broadcast_to(amounts, is_later.shape)[is_later])
        self.erased[rank] |= (self.values[rank] != surviving) & ~self._waited_since_reset[rank]
        self.values[rank], self._waited_since_reset[rank] = surviving, False

    def _forget_landed(self) -> None:
        self._in_flight = [entry for entry in self._in_flight if entry[0] > self._env.now]
