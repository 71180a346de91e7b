"""Records which tokens each message carries, and where and when each message landed."""

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.devices.token_buffers import Buffer, Payload

PayloadWrite = tuple[int, Payload]
"""The id of a verb's first message, and the tokens in its messages. The other messages have the following ids."""


class TokenLedger:
    """The record that the token check reads after a run. Devices pass on only message ids, and the tokens stay here."""

    def __init__(self) -> None:
        self._num_messages = 0
        self._writes: dict[tuple[int, Buffer], list[PayloadWrite]] = {}
        self._landings: list[tuple[Ints, Ints, Floats]] = []
        self._extra_delays_us: list[tuple[Ints, float]] = []

    def record_write(self, token_tag: int, payload: Payload, num_messages: int, late_us: float = 0.0) -> Ints:
        """Records the messages of one verb and returns their ids. They land `late_us` later than the device reports."""
        first, self._num_messages = self._num_messages, self._num_messages + num_messages
        self._writes.setdefault((token_tag, payload.buffer), []).append((first, payload))
        message_ids = np.arange(first, self._num_messages)
        if late_us:
            self._extra_delays_us.append((message_ids, late_us))
        return message_ids

    def record_landing(self, message_ids: Ints, ranks: Ints, times_us: Floats) -> None:
        self._landings.append((message_ids, ranks, times_us))

    def writes_by_buffer(self, token_tag: int) -> dict[Buffer, list[PayloadWrite]]:
        """Returns what the call with this tag wrote into each buffer."""
        return {buffer: writes for (tag, buffer), writes in self._writes.items() if tag == token_tag}

    def landings(self) -> tuple[Ints, Floats]:
        """Returns the rank and the time at which each message landed. The time is infinite if it never did."""
        landed_on, landed_us = np.zeros(self._num_messages, np.int64), np.full(self._num_messages, np.inf)
        for message_ids, ranks, times_us in self._landings:
            landed_on[message_ids], landed_us[message_ids] = ranks, times_us
        for message_ids, late_us in self._extra_delays_us:
            landed_us[message_ids] += late_us
        return landed_on, landed_us
