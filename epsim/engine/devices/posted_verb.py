"""The requests of one verb under a schedule, and the accesses to memory that they make."""

from collections.abc import Iterator, Sequence
from itertools import chain

from epsim._util.arrays import Ints
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.queue_pairs import Posting
from epsim.engine.devices.token_buffers import Slots, split_region
from epsim.engine.devices.trace import AccessKind, BufferAccess, TraceEvent


class PostedVerb:
    """A request is a column of `requests`."""

    def __init__(self, requests: Ints, posting: Posting) -> None:
        self.requests, self.posting = requests, posting
        self.rows: list[list[int]] = requests.tolist()
        """The requests as lists, which are faster to index."""
        self.is_signal, self.is_get = self.rows[wr.FLAGS][0] != wr.NO_FLAGS, self.rows[wr.IS_GET][0] > 0
        self._source_slots, self._target_slots = (
            region.by_message(requests.shape[1], posting.carriers) if isinstance(region, Slots) else None
            for region in (posting.source, posting.target)
        )

    def accesses(
        self, kind: AccessKind, rank: int, columns: list[int], end: TraceEvent, starts_after: Sequence[TraceEvent]
    ) -> Iterator[BufferAccess]:
        """Yields what some of the requests read from their source on `rank`, or write to their target there."""
        posting, is_write = self.posting, kind is AccessKind.WRITE
        region, by_message = (posting.target, self._target_slots) if is_write else (posting.source, self._source_slots)
        if region is None:
            return
        parts: list[frozenset[int] | None] = [None]
        if by_message:
            slots = [*chain.from_iterable(map(by_message.__getitem__, columns))]
            parts = [distinct := frozenset(slots)]
            if is_write and len(distinct) < len(slots):  # The messages may overwrite each other.
                parts = [frozenset(by_message[column]) for column in columns]
        # A put reads all of its source. Where else a transfer goes is unknown without slots.
        buffer, is_unplaced = split_region(region)[0], not by_message and (is_write or self.is_get)
        for part in parts:
            yield BufferAccess(
                kind, buffer, rank, part, end, starts_after, posting.token_tag, is_unplaced, posting.event
            )
