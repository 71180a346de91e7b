"""The work requests of a timed run that have been posted, and that no NIC has taken yet."""

from collections.abc import Callable

import numpy as np

from epsim._util.arrays import (
    Bools,
    Ints,
    concatenate_ranges,
    find_equal_runs,
    narrowed,
    sequence_numbers,
    stable_argsort,
)
from epsim.engine.devices import work_requests as wr

SendLimit = Callable[[Ints], Ints]
"""Returns, for each of some queues, the index of the first request that could not be sent yet even if it were idle."""


class _Parked:
    """Requests that wait for a slot in a full queue. They are sorted by queue, so that they leave without a search."""

    def __init__(self, requests: Ints) -> None:
        self._requests = requests.take(stable_argsort(requests[wr.QUEUE].astype(np.int64)), axis=1)
        self._next, self.num_left = find_equal_runs(self._requests[wr.QUEUE])
        self._queues, self._next_index = (
            self._requests[row, self._next].astype(np.int64) for row in (wr.QUEUE, wr.INDEX)
        )

    def peek(self, counts: Ints) -> Ints:
        """Returns the next `counts` requests of each queue."""
        return self._requests.take(concatenate_ranges(self._next, counts), axis=1)

    def release(self, send_limit: SendLimit) -> Ints:
        """Removes and returns the requests that now have a slot."""
        counts = np.clip(send_limit(self._queues) - self._next_index, 0, self.num_left)
        requests = self.peek(counts)
        self._next, self._next_index, self.num_left = (
            self._next + counts,
            self._next_index + counts,
            self.num_left - counts,
        )
        return requests


class UnsentRequests:
    """The unsent requests of some ranks.

    Each service looks at all that `read` returns, and a long queue needs many services. So that the time does not grow
    with the square of its length, the requests that have no slot yet are parked.
    """

    def __init__(self, num_posted: Ints, depth: int, send_limit: SendLimit) -> None:
        """`num_posted` is the array that counts the requests of each queue."""
        self._num_posted, self._depth, self._send_limit = num_posted, depth, send_limit
        self._numbered = wr.to_table([])
        self._newly_posted: list[wr.Posted] = []
        """These are appended to the table only when it is read, because appending copies all of it."""
        self.parked: list[_Parked] = []

    def append(self, requests: wr.Posted) -> None:
        self._newly_posted.append(requests)

    def read(self) -> Ints:
        """Returns the table of the requests that are not parked, each with its index on its queue."""
        if self.parked:
            released = (each.release(self._send_limit) for each in self.parked)
            self._numbered = np.hstack([self._numbered, *released], dtype=np.int64)
            self.parked = [each for each in self.parked if each.num_left.any()]
        if self._newly_posted:
            requests, self._newly_posted = wr.to_table(self._newly_posted, after=self._numbered), []
            newest_first = requests[:, self._numbered.shape[1] :][:, ::-1]
            queues = newest_first[wr.QUEUE].copy()
            num_later = sequence_numbers(queues)
            newest_first[wr.INDEX] = self._num_posted.take(queues) - 1 - num_later
            self._numbered = requests
            if len(queues) > self._depth and num_later.max() >= self._depth:
                self._park(requests[wr.INDEX] >= self._send_limit(requests[wr.QUEUE]))
        return self._numbered

    def read_all(self) -> Ints:
        """Returns the table with the parked requests too."""
        return np.hstack([self.read(), *(each.peek(each.num_left) for each in self.parked)])

    def keep(self, requests: Ints) -> None:
        """Replaces the table that `read` returned by the part of it that is still unsent."""
        self._numbered = narrowed(requests) if self.parked else requests

    def _park(self, lacks_slot: Bools) -> None:
        if lacks_slot.any():
            self.parked.append(_Parked(narrowed(self._numbered.compress(lacks_slot, axis=1))))
            self._numbered = self._numbered.compress(~lacks_slot, axis=1)
