"""Records which tokens each message carries, where and when each message landed, and when each buffer was read."""

import math
from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Floats, Ints
from epsim.engine.devices.token_buffers import Buffer, Payload, Region, split_region

NO_CALL = -1
"""Takes the place of a call's token tag where no call read the tokens."""
_NO_RANK, _NEVER = array("h", [0]), array("d", [math.inf])


class PayloadWrite(NamedTuple):
    """The messages of one verb, which have consecutive ids."""

    first_message: int
    num_messages: int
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
        self._writes = defaultdict[int, dict[Buffer, list[PayloadWrite]]](dict)
        # These have an element per message. Unlike numpy's arrays, they grow in place and set one element quickly.
        self._landed_on, self._landed_us = array("h"), array("d")
        self._extra_delays_us: list[tuple[Ints, float]] = []
        self.reads = defaultdict[Buffer, list[BufferRead]](list)
        """The reads of each buffer, in the order of their times."""
        self.filled_in: dict[tuple[Buffer, int], int] = {}
        """By buffer and rank, the token tag of the call that last filled it for peers to `Get` from."""

    def record_write(
        self, token_tag: int, payload: Payload, senders: Ints | int, num_messages: int, late_us: float = 0.0
    ) -> Ints:
        """Records the messages of one verb and returns their ids. They land `late_us` later than the device reports."""
        write = PayloadWrite(len(self._landed_us), num_messages, payload, senders)
        self._writes[token_tag].setdefault(payload.buffer, []).append(write)
        self._landed_on += _NO_RANK * num_messages
        self._landed_us += _NEVER * num_messages
        message_ids = np.arange(write.first_message, len(self._landed_us))
        if late_us:
            self._extra_delays_us.append((message_ids, late_us))
        return message_ids

    def record_landing(self, message_ids: Ints | list[int], ranks: Ints | int, times_us: Floats | float) -> None:
        if isinstance(message_ids, list) and isinstance(ranks, int) and isinstance(times_us, float):
            for message in message_ids:
                self._landed_on[message], self._landed_us[message] = ranks, times_us
        else:
            np.frombuffer(self._landed_on, np.int16)[message_ids] = ranks
            np.frombuffer(self._landed_us)[message_ids] = times_us

    def record_read(self, region: Region, rank: int, time_us: float, token_tag: int) -> None:
        buffer, slots = split_region(region)
        self.reads[buffer].append(BufferRead(rank, time_us, token_tag, slots))

    def writes_by_buffer(self, token_tag: int) -> dict[Buffer, list[PayloadWrite]]:
        """Returns what the call with this tag wrote into each buffer."""
        return self._writes[token_tag]

    def holds_tokens(self, buffer: Buffer) -> bool:
        return any(buffer in writes for writes in self._writes.values())

    def landings(self) -> tuple[NDArray[np.int16], Floats]:
        """Returns the rank and the time at which each message landed. The time is infinite if it never did.

        The arrays may be views of the ledger, which can record no write while they exist.
        """
        landed_us = np.frombuffer(self._landed_us)
        if self._extra_delays_us:
            landed_us = landed_us.copy()
        for message_ids, late_us in self._extra_delays_us:
            landed_us[message_ids] += late_us
        return np.frombuffer(self._landed_on, np.int16), landed_us
