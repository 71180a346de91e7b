"""Work requests that NICs have taken, grouped into flows, and when each of them lands and completes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from epsim._util.arrays import Floats, Ints, concatenate_ranges, true_indices
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.flags import Flags
from epsim.fabric.flow_paths import FlowPaths

KEPT_ROWS = [wr.QUEUE, wr.MESSAGE_ID, wr.FLAGS, wr.WORD, wr.ADDEND, wr.POST_ID]
"""The rows of a request that are still needed once it has been issued."""

Signals = tuple[int, Ints, Ints, Ints, Floats]
"""The number of some flags, and the addresses, addends, post ids and landing times of signals to them."""


@dataclass(frozen=True, slots=True)
class RequestsInFlight:
    """Requests that were issued together. The fields from `starts` on have one element per flow.

    Large arrays of integers are `narrowed`.
    """

    rows: dict[int, Ints]
    """The requests' `KEPT_ROWS`, sorted by flow. A flow has `lengths` requests, beginning at `starts`."""
    starts: Ints
    lengths: Ints
    landing_ranks: Ints
    landing_delay_us: Floats
    round_trip_us: Floats
    signal_delay_us: Floats | None
    """The time for which the sender holds each flow's signals, if it waits for the data to complete."""

    def select(self, flows: Ints) -> "SelectedRequests":
        lengths, landing_ranks = _take(self.lengths, flows), _take(self.landing_ranks, flows)
        columns = concatenate_ranges(_take(self.starts, flows), lengths)
        return SelectedRequests(self, columns, np.arange(len(flows)).repeat(lengths), landing_ranks)


@dataclass(frozen=True, slots=True)
class SelectedRequests:
    """The requests of some flows in flight. Times are passed in with one element per flow."""

    in_flight: RequestsInFlight
    columns: Ints
    flow_by_request: Ints
    landing_ranks: Ints

    @property
    def queues(self) -> Ints:
        return self._take(wr.QUEUE, self.columns)

    def data(self, landing_us: Floats) -> tuple[Ints, Ints, Floats]:
        """Returns the id, the landing rank and the landing time of each message that carries tokens."""
        message_ids = self._take(wr.MESSAGE_ID, self.columns)
        with_tokens = true_indices(message_ids != wr.NO_TOKENS)
        flows = self.flow_by_request.take(with_tokens)
        return message_ids.take(with_tokens), self.landing_ranks.take(flows), landing_us.take(flows)

    def signals(self, all_flags: Sequence[Flags], landing_us: Floats) -> Iterator[Signals]:
        flag_numbers = self._take(wr.FLAGS, self.columns)
        for number in true_indices(np.bincount(flag_numbers + 1)[1:]).tolist():
            signals = true_indices(flag_numbers == number)
            columns, flows = self.columns.take(signals), self.flow_by_request.take(signals)
            words, addends, post_ids = (self._take(row, columns) for row in (wr.WORD, wr.ADDEND, wr.POST_ID))
            addresses = (self.landing_ranks * all_flags[number].num_words).take(flows) + words
            yield number, addresses, addends, post_ids, landing_us.take(flows)

    def first_signal_post_id(self) -> int | None:
        signals = self.columns[self._take(wr.FLAGS, self.columns) != wr.NO_FLAGS]
        return self.in_flight.rows[wr.POST_ID].item(signals[0]) if len(signals) else None

    def forget_signals(self) -> None:
        self.in_flight.rows[wr.FLAGS][self.columns] = wr.NO_FLAGS

    def _take(self, row: int, columns: Ints) -> Ints:
        return _take(self.in_flight.rows[row], columns)


def _take(narrow_values: Ints, indices: Ints) -> Ints:
    return narrow_values.take(indices).astype(np.int64, copy=False)


@dataclass(frozen=True, slots=True)
class NewFlows:
    """Flows that were just issued. `with_data` holds the indices of those that the network must carry."""

    in_flight: RequestsInFlight
    empty: Ints
    with_data: Ints
    paths: FlowPaths
    """The path of each flow with data."""
    size_bytes: Floats

    @staticmethod
    def concatenate(parts: "list[NewFlows]") -> "NewFlows":
        """Returns the parts' flows with data as one part."""
        if len(parts) == 1:
            return parts[0]
        each = [part.in_flight for part in parts]
        lengths = np.concatenate([one.lengths for one in each])
        signal_delays_us = [one.signal_delay_us for one in each if one.signal_delay_us is not None]
        in_flight = RequestsInFlight(
            {row: np.concatenate([one.rows[row] for one in each]) for row in KEPT_ROWS},
            lengths.cumsum() - lengths,
            lengths,
            np.concatenate([one.landing_ranks for one in each]),
            np.concatenate([one.landing_delay_us for one in each]),
            np.concatenate([one.round_trip_us for one in each]),
            np.concatenate(signal_delays_us) if signal_delays_us else None,
        )
        first_flows = accumulate((len(one.lengths) for one in each[:-1]), initial=0)
        with_data = np.concatenate(
            [part.with_data + np.int64(first) for part, first in zip(parts, first_flows, strict=True)]
        )
        paths = FlowPaths.concatenate([part.paths for part in parts])
        return NewFlows(in_flight, with_data[:0], with_data, paths, np.concatenate([part.size_bytes for part in parts]))


def land_signals(all_flags: Sequence[Flags], parts: list[Signals]) -> None:
    """Lands the signals with one call per set of flags, since each call checks the waiting ranks."""
    for number in sorted({part[0] for part in parts}):
        same_flags = [part[1:] for part in parts if part[0] == number]
        joined = same_flags[0] if len(same_flags) == 1 else map(np.concatenate, zip(*same_flags, strict=True))
        all_flags[number].add_signals(*joined)


def split_by_part(flows: Ints, part_ends: Ints) -> Iterator[tuple[int, slice]]:
    """Yields each part that has some of the rising `flows`, with the slice of those that it has."""
    bounds = pairwise([0, *flows.searchsorted(part_ends).tolist()])
    return ((part, slice(start, end)) for part, (start, end) in enumerate(bounds) if start < end)
