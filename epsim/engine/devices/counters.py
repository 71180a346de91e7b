"""Words of memory that requests add to and that programs wait on. Flags and completion counters are made of them."""

from dataclasses import dataclass

import numpy as np
import simpy

from epsim._util.arrays import Bools, Floats, Ints, true_indices
from epsim.engine.simpy_events import EPSILON_US, call_at

_ANY_VALUE = np.iinfo(np.int64).min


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
    earlier addition would have ended lasts too long. Schedules use `add_now` instead, which is exact.
    """

    def __init__(self, env: simpy.Environment, num_ranks: int, num_words: int) -> None:
        self._env, self.num_words = env, num_words
        self.values = np.zeros((num_ranks, num_words), np.int64)
        self._changed_us = np.zeros((num_ranks, num_words))
        self._last_landing_us = 0.0
        """The time by which every addition so far has landed."""
        self._waiters: dict[int, list[_Waiter]] = {}

    def add(self, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        """Applies additions that land at `times_us`, which may be in the future."""
        np.add.at(self.values.ravel(), addresses, amounts)
        self._wrap_words(addresses)
        np.maximum.at(self._changed_us.ravel(), addresses, times_us)
        self._last_landing_us = float(times_us.max(initial=self._last_landing_us))
        if self._waiters:
            for rank in true_indices(np.bincount(addresses // self.num_words)).tolist():
                if rank in self._waiters:
                    self._check_waiters(rank)

    def add_now(self, rank: int, word: int, amount: int) -> None:
        self.values[rank, word] = self.values.item(rank, word) + amount
        if rank in self._waiters:
            self._check_waiters(rank)

    def wait(self, rank: int, words: Ints | slice, at_least: Ints | int) -> simpy.Event:
        """Returns an event that fires once all the rank's `words` have reached `at_least`."""
        waiter = _Waiter(rank, words, at_least, self._env.event())
        self._check_waiter(waiter)
        return waiter.event

    def next_change(self, rank: int) -> simpy.Event:
        """Returns an event that fires once any of the rank's words may have changed."""
        if self._in_flight_until_us(rank, slice(None)):
            return self.wait(rank, slice(None), _ANY_VALUE)
        waiter = _Waiter(rank, slice(None), _ANY_VALUE, self._env.event(), watched_target=_ANY_VALUE)
        self._waiters.setdefault(rank, []).append(waiter)
        return waiter.event

    def have_reached(self, rank: int, words: Ints | slice, at_least: Ints | int) -> bool:
        """Returns whether a `wait` would end at once."""
        return self._find_short_word(rank, words, at_least) is None and not self._in_flight_until_us(rank, words)

    def abandon(self, rank: int, event: simpy.Event) -> None:
        """Cancels the wait that returned `event`."""
        self._waiters[rank] = [waiter for waiter in self._waiters[rank] if waiter.event is not event]

    def short_of(self, rank: int, words: Ints | slice, at_least: Ints | int) -> Bools:
        """Returns, for each of the rank's `words`, whether it is below `at_least`."""
        return self.values[rank, words] < at_least

    def _find_short_word(self, rank: int, words: Ints | slice, at_least: Ints | int) -> int | None:
        """Returns the position among `words` of one that is below `at_least`, if there is one."""
        values = self.values[rank][words]
        if isinstance(at_least, np.ndarray):
            values, at_least = values - at_least, 0
        # On a short array, `argmin` is several times faster than a comparison and `any`.
        return int(lowest) if len(values) and values.item(lowest := values.argmin()) < at_least else None

    def _in_flight_until_us(self, rank: int, words: Ints | slice) -> float | None:
        """Returns when the last addition to the rank's words lands, or None if all have landed."""
        now_us = self._env.now + EPSILON_US
        if self._last_landing_us <= now_us or not len(times_us := self._changed_us[rank][words]):
            return None
        return last_us if (last_us := times_us.item(times_us.argmax())) > now_us else None

    def _wrap_words(self, addresses: Ints) -> None:
        """Brings words that were added to back within their width."""

    def _check_waiters(self, rank: int) -> None:
        for waiter in self._waiters.pop(rank, ()):
            if self.values.item(rank, waiter.watched_word) < waiter.watched_target:
                self._waiters.setdefault(rank, []).append(waiter)
            else:
                self._check_waiter(waiter)

    def _check_waiter(self, waiter: _Waiter) -> None:
        rank, words, at_least = waiter.rank, waiter.words, waiter.at_least
        if (short := self._find_short_word(rank, words, at_least)) is not None:
            waiter.watched_word = short if isinstance(words, slice) else words.item(short)
            waiter.watched_target = at_least.item(short) if isinstance(at_least, np.ndarray) else at_least
            self._waiters.setdefault(rank, []).append(waiter)
        elif ready_us := self._in_flight_until_us(rank, words):
            # A reset may come before the last addition lands, so the words are checked again then.
            call_at(self._env, ready_us, lambda: self._check_waiter(waiter))
        else:
            waiter.event.succeed()
