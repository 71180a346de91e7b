"""Records which tokens each message carries, where and when each message landed, and when each buffer was read."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.devices.token_buffers import Buffer, Payload, Region, split_region

NO_CALL = -1
"""Takes the place of a call's token tag where no call read the tokens."""


class PayloadWrite(NamedTuple):
    """The messages of one verb, which have consecutive ids."""

    first_message: int
    payload: Payload
    senders: Ints | int
    """The rank whose memory each message comes from."""


class BufferRead(NamedTuple):
    """A read takes all tokens that have landed in its slots since their last read."""

    rank: int
    time_us: float
    token_tag: int
    """A read with `NO_CALL` is a reset, which overwrites the tokens."""
    slots: Ints | None


class TokenLedger:
    """The record that the token check reads after a run. Devices pass on only message ids, and the tokens stay here."""

    def __init__(self) -> None:
        self._num_messages = 0
        self._writes = defaultdict[int, dict[Buffer, list[PayloadWrite]]](dict)
        self._landings: list[tuple[Ints | list[int], Ints | int, Floats | float]] = []
        self._extra_delays_us: list[tuple[Ints, float]] = []
        self.reads = defaultdict[Buffer, list[BufferRead]](list)
        self.filled_in: dict[tuple[Buffer, int], int] = {}
        """By buffer and rank, the token tag of the call that last filled it for peers to `Get` from."""

    def record_write(
        self, token_tag: int, payload: Payload, senders: Ints | int, num_messages: int, late_us: float = 0.0
    ) -> Ints:
        """Records the messages of one verb and returns their ids. They land `late_us` later than the device reports."""
        first, self._num_messages = self._num_messages, self._num_messages + num_messages
        self._writes[token_tag].setdefault(payload.buffer, []).append(PayloadWrite(first, payload, senders))
        message_ids = np.arange(first, self._num_messages)
        if late_us:
            self._extra_delays_us.append((message_ids, late_us))
        return message_ids

    def record_landing(self, message_ids: Ints | list[int], ranks: Ints | int, times_us: Floats | float) -> None:
        self._landings.append((message_ids, ranks, times_us))

    def record_read(self, region: Region, rank: int, time_us: float, token_tag: int) -> None:
        buffer, slots = split_region(region)
        self.reads[buffer].append(BufferRead(rank, time_us, token_tag, slots))

    def writes_by_buffer(self, token_tag: int) -> dict[Buffer, list[PayloadWrite]]:
        """Returns what the call with this tag wrote into each buffer."""
        return self._writes[token_tag]

    def holds_tokens(self, buffer: Buffer) -> bool:
        return any(buffer in writes for writes in self._writes.values())

    def landings(self) -> tuple[Ints, Floats]:
        """Returns the rank and the time at which each message landed. The time is infinite if it never did."""
        landed_on, landed_us = np.zeros(self._num_messages, np.int64), np.full(self._num_messages, np.inf)
        for message_ids, ranks, times_us in self._landings:
            landed_on[message_ids], landed_us[message_ids] = ranks, times_us
        for message_ids, late_us in self._extra_delays_us:
            landed_us[message_ids] += late_us
        return landed_on, landed_us
