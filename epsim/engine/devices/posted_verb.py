"""The requests of one verb under a schedule, and the accesses to memory that they make."""

from collections.abc import Sequence

from epsim._util.arrays import Ints
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.queue_pairs import Posting
from epsim.engine.devices.token_buffers import Region, Slots, split_region
from epsim.engine.devices.trace import AccessKind, BufferAccess, TraceEvent


class PostedVerb:
    """A request is a column of `requests`."""

    def __init__(self, requests: Ints, posting: Posting) -> None:
        self.requests, self.posting = requests, posting
        self.rows: list[list[int]] = requests.tolist()
        """The requests as lists, which are faster to index."""
        self.is_signal, self.is_get = self.rows[wr.FLAGS][0] != wr.NO_FLAGS, self.rows[wr.IS_GET][0] > 0
        self.source = None if posting.source is None else _AccessedRegion(AccessKind.READ, posting.source, self)
        self.target = None if posting.target is None else _AccessedRegion(AccessKind.WRITE, posting.target, self)


class _AccessedRegion:
    """What a verb's requests read from their source, or write to their target."""

    def __init__(self, kind: AccessKind, region: Region, verb: PostedVerb) -> None:
        self._kind, self._buffer, self._posting = kind, split_region(region)[0], verb.posting
        self._slots = None
        """By request."""
        if isinstance(region, Slots):
            self._slots = region.by_message(verb.requests.shape[1], verb.posting.carriers)
        # A put reads all of its source. Where else a transfer goes is unknown without slots.
        self._is_unplaced = not self._slots and (kind is AccessKind.WRITE or verb.is_get)

    def record(
        self, accesses: list[BufferAccess], rank: int, columns: list[int], end: TraceEvent, after: Sequence[TraceEvent]
    ) -> None:
        """Appends the accesses of some of the requests on `rank`, which start after those events."""
        tag, posted = self._posting.token_tag, self._posting.event
        for slots in self._parts(columns):
            accesses.append(
                BufferAccess(self._kind, self._buffer, rank, slots, end, after, tag, self._is_unplaced, posted)
            )

    def _parts(self, columns: list[int]) -> Sequence[frozenset[int] | None]:
        if not self._slots:
            return (None,)
        if len(columns) == 1:
            return (frozenset(self._slots[columns[0]]),)
        distinct = frozenset(slots := [slot for column in columns for slot in self._slots[column]])
        if self._kind is AccessKind.WRITE and len(distinct) < len(slots):  # The messages may overwrite each other.
            return [frozenset(self._slots[column]) for column in columns]
        return (distinct,)
