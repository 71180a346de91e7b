"""The work requests of a timed run that have been posted, and that no NIC has taken yet."""

from epsim._util.arrays import Ints, sequence_numbers
from epsim.engine.devices import work_requests as wr


class UnsentRequests:
    """The unsent requests of some ranks, oldest first."""

    def __init__(self) -> None:
        self._numbered = wr.to_table([])
        self._newly_posted: list[wr.Posted] = []
        """These are appended to the table only when it is read, because appending copies all of it."""

    def append(self, requests: wr.Posted) -> None:
        self._newly_posted.append(requests)

    def read(self, num_posted: Ints) -> Ints:
        """Returns the table of all requests, each with its index on its queue. `num_posted` is per queue."""
        if self._newly_posted:
            requests, self._newly_posted = wr.to_table(self._newly_posted, after=self._numbered), []
            newest_first = requests[:, self._numbered.shape[1] :][:, ::-1]
            queues = newest_first[wr.QUEUE].copy()
            newest_first[wr.INDEX] = num_posted.take(queues) - 1 - sequence_numbers(queues - queues.min())
            self._numbered = requests
        return self._numbered

    def keep(self, requests: Ints) -> None:
        """Replaces the table that `read` returned by the part of it that is still unsent."""
        self._numbered = requests
