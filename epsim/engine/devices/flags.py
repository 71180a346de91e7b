"""Words of memory that other ranks add to, and that actors wait on."""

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
    rank: int
    words: Ints | slice
    at_least: Ints | int
    event: simpy.Event
    lacks: tuple[int, int] = (0, 0)
    """One word that was short when all were last checked, and its target. Until it is reached, the rest can wait."""


class Counters:
    """A row of words on each rank.

    An addition is applied as soon as its time is known, which may be before that time. Each word keeps the
    time of its last change, and a waiter sleeps until then. So a thousand arrivals cost one event, but a wait that
    an earlier addition would have ended is kept too long. `Landings` is the exact way.
    """

    def __init__(self, env: simpy.Environment, num_ranks: int, num_words: int) -> None:
        self._env, self.num_words = env, num_words
        self.values = np.zeros((num_ranks, num_words), np.int64)
        self._changed_us = np.zeros((num_ranks, num_words))
        self._waiters: dict[int, list[_Waiter]] = {}

    def add(self, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        """An address is `rank * num_words + word`."""
        np.add.at(self.values.ravel(), addresses, amounts)
        np.maximum.at(self._changed_us.ravel(), addresses, times_us)
        if self._waiters:
            for rank in np.flatnonzero(np.bincount(addresses // self.num_words)).tolist():
                self._wake(rank)

    def add_now(self, address: int, amount: int) -> None:
        rank, word = divmod(address, self.num_words)
        self.values[rank, word] += amount
        self._wake(rank)

    def wait(self, rank: int, words: Ints | slice, at_least: Ints | int) -> simpy.Event:
        waiter = _Waiter(rank, words, at_least, self._env.event())
        self._check(waiter)
        return waiter.event

    def abandon(self, rank: int, event: simpy.Event) -> None:
        self._waiters[rank] = [waiter for waiter in self._waiters[rank] if waiter.event is not event]

    def short_of(self, rank: int, words: Ints | slice, at_least: Ints | int) -> Bools:
        return self.values[rank, words] < at_least

    def _wake(self, rank: int) -> None:
        for waiter in self._waiters.pop(rank, ()):
            if self.values.item(rank, waiter.lacks[0]) < waiter.lacks[1]:
                self._waiters.setdefault(rank, []).append(waiter)
            else:
                self._check(waiter)

    def _check(self, waiter: _Waiter) -> None:
        short = self.short_of(waiter.rank, waiter.words, waiter.at_least)
        if short.size and short[first := int(short.argmax())]:
            word = first if isinstance(waiter.words, slice) else int(waiter.words[first])
            waiter.lacks = word, waiter.at_least[first] if isinstance(waiter.at_least, np.ndarray) else waiter.at_least
            self._waiters.setdefault(waiter.rank, []).append(waiter)
        elif (ready_us := self._changed_us[waiter.rank, waiter.words].max(initial=0)) > self._env.now + EPSILON_US:
            # Checked again then, since a reset may come first.
            call_at(self._env, float(ready_us), lambda: self._check(waiter))
        else:
            waiter.event.succeed()


class Landings:
    """Applies each addition as an event at its own time, so that a wait ends on the first that satisfies it."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env, self._serials = env, count()
        # SimPy takes delays, and rounding those could swap two additions of one instant on one queue.
        self._due: list[tuple[float, int, Counters, int, int]] = []

    def expect(self, counters: Counters, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        each = amounts.tolist() if isinstance(amounts, np.ndarray) else [amounts] * len(addresses)
        times: list[float] = times_us.tolist()
        for time_us, address, amount in zip(times, addresses.tolist(), each, strict=True):
            heappush(self._due, (time_us, next(self._serials), counters, address, amount))
        for time_us in dict.fromkeys(times):
            self._env.timeout(max(time_us - self._env.now, 0.0), time_us).callbacks.append(self._land)

    def _land(self, event: simpy.Event) -> None:
        until_us = cast(float, event.value) + EPSILON_US
        while self._due and self._due[0][0] <= until_us:
            _, _, counters, address, amount = heappop(self._due)
            counters.add_now(address, amount)


class Flags(Counters):
    """Counters in symmetric memory, with a name for reports."""

    def __init__(
        self, env: simpy.Environment, num_ranks: int, number: int, name: str, writers: Callable[[int], Ints]
    ) -> None:
        """`writers` gives, for a reader, the rank that is meant to write each of its words."""
        self.number, self.name, self.writers = number, name, writers
        super().__init__(env, num_ranks, len(self.writers(0)))
        self.erased = np.zeros(self.values.shape, bool)
        """Words that a reset cleared before anyone had waited for them."""
        self._awaited = np.zeros(num_ranks, bool)
        self._on_the_way: list[tuple[float, Ints, Ints | int, Floats]] = []

    def add(self, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        self._forget_landed()
        self._on_the_way.append((float(times_us.max()), addresses, amounts, times_us))
        super().add(addresses, amounts, times_us)

    def holds_one_each(self, rank: int) -> bool:
        return bool(((self.values[rank] == 1) & (self._changed_us[rank] <= self._env.now + EPSILON_US)).all())

    def take(self, rank: int, words: Ints | slice, amounts: Ints | int) -> None:
        """Notes that a wait has seen the words."""
        self.values[rank, words] -= amounts
        self._awaited[rank] = True

    def reset(self, rank: int) -> None:
        """Zeroes a rank's words. An addition that is still on its way lands afterwards."""
        later = np.zeros(self.num_words, np.int64)
        self._forget_landed()
        for _, addresses, amounts, times_us in self._on_the_way:
            own = (addresses // self.num_words == rank) & (times_us > self._env.now + EPSILON_US)
            np.add.at(later, addresses[own] % self.num_words, np.broadcast_to(amounts, own.shape)[own])
        self.erased[rank] |= (self.values[rank] != later) & ~self._awaited[rank]
        self.values[rank], self._awaited[rank] = later, False

    def _forget_landed(self) -> None:
        self._on_the_way = [write for write in self._on_the_way if write[0] > self._env.now]
