"""The record of every token written and every buffer read, and the check that each token arrived once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Floats, Ints, blocks
from epsim._util.errors import InputError
from epsim.engine import argument_checks
from epsim.engine.simpy_events import EPSILON_US
from epsim.formats.result import Finding

NO_TOKENS = NO_CALL = -1
_UNREAD, _OTHER_CALL = -2, -3


@dataclass(eq=False)
class Buffer:
    """Symmetric memory that tokens are written into. A read takes whatever has landed since the last one."""

    name: str
    reads: list[tuple[int, float, int]] = field(default_factory=list, init=False)
    """Rank, time and call. One by no call overwrites the tokens."""
    filled_in: dict[int, int] = field(default_factory=dict, init=False)
    """The call in which each rank last filled it for its peers to get."""


@dataclass(slots=True)
class Cargo:
    """The tokens that some messages carry, and where they go."""

    buffer: Buffer
    tokens: Ints
    """Their ids."""
    carriers: Ints | None = None
    """The message that carries each token, where it is not one a message."""

    def __post_init__(self) -> None:
        argument_checks.instance("Cargo's buffer", self.buffer, Buffer)
        self.tokens = argument_checks.integers("Cargo's tokens", self.tokens)

    def check_fits(self, num_messages: int) -> None:
        if self.carriers is not None:
            self.carriers = argument_checks.integers("Cargo's carriers", self.carriers, below=num_messages)
        length, noun = (num_messages, "messages") if self.carriers is None else (len(self.carriers), "carriers")
        if len(self.tokens) != length:
            raise InputError(f"Cargo has {len(self.tokens)} tokens for {length} {noun}; give each token one carrier")


class Ledger:
    """Devices carry only a message's serial number. The tokens in it stay here."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks, self._num_messages = num_ranks, 0
        self._writes: dict[tuple[int, Buffer], list[tuple[int, Cargo]]] = {}
        self._landings: list[tuple[Ints, Ints, Floats]] = []
        self._late: list[tuple[Ints, float]] = []

    def write(self, call: int, cargo: Cargo, num_messages: int, late_us: float = 0.0) -> Ints:
        """The messages' serial numbers."""
        first, self._num_messages = self._num_messages, self._num_messages + num_messages
        self._writes.setdefault((call, cargo.buffer), []).append((first, cargo))
        serials = np.arange(first, self._num_messages)
        if late_us:
            self._late.append((serials, late_us))
        return serials

    def land(self, serials: Ints, ranks: Ints, times_us: Floats) -> None:
        self._landings.append((serials, ranks, times_us))

    def audit(self, calls: list[tuple[str, Ints]], *, excused: Sequence[int] = ()) -> tuple[list[Finding], int]:
        """`calls` gives each call's name, and the rank that must read each token id.

        Tokens that `excused` ranks never sent or never read are not findings, and are counted instead.
        """
        landed_on, landed_us = np.zeros(self._num_messages, np.int64), np.full(self._num_messages, np.inf)
        for serials, ranks, times_us in self._landings:
            landed_on[serials], landed_us[serials] = ranks, times_us
        for serials, late_us in self._late:
            landed_us[serials] += late_us
        findings, num_lost = [], 0
        for call, (name, destinations) in enumerate(calls):
            written = {buffer: writes for (writer, buffer), writes in self._writes.items() if writer == call}
            copies, strays = np.zeros(len(destinations), np.int32), 0
            for buffer, writes in written.items():
                reading_calls = self._reading_calls(buffer, landed_on, landed_us)
                readers = np.where(reading_calls == call, landed_on, np.where(reading_calls < 0, _UNREAD, _OTHER_CALL))
                for tokens, reader in _tokens_and_readers(writes, readers):
                    if tokens.max() >= len(destinations):
                        raise InputError(
                            f"{name} sends token {tokens.max()}, and its Call has {len(destinations)} destinations"
                        )
                    if not (right := reader == destinations[tokens]).all():
                        tokens, strays = tokens[right], strays + int(np.count_nonzero(~right & (reader != _UNREAD)))
                    np.add.at(copies, tokens, np.int32(1))
            if excused:
                lost = np.ones(len(destinations), bool)
                for _, cargo in (write for writes in written.values() for write in writes):
                    lost[cargo.tokens] = np.isin(destinations[cargo.tokens], excused)
                num_lost += int(np.count_nonzero(lost & (copies == 0)))
                copies[lost] = 1
            if finding := _wrong_tokens(name, destinations, copies, strays):
                findings.append(finding)
        return findings, num_lost

    def _reading_calls(self, buffer: Buffer, ranks: Ints, landed_us: Floats) -> Ints:
        """The call whose read took each message, or -1."""
        calls = np.full(len(ranks), -1)
        instances: list[tuple[Floats, Ints]] = []
        num_reads = [0] * self._num_ranks
        for rank, time_us, call in buffer.reads:
            if num_reads[rank] == len(instances):
                instances.append((np.full(self._num_ranks, -np.inf), np.full(self._num_ranks, -1)))
            times_us, readers = instances[num_reads[rank]]
            times_us[rank], readers[rank] = time_us, call
            num_reads[rank] += 1
        for times_us, readers in reversed(instances):
            calls = np.where(landed_us <= times_us[ranks] + EPSILON_US, readers[ranks], calls)
        return calls


def _tokens_and_readers(writes: list[tuple[int, Cargo]], of_each_message: Ints) -> Iterator[tuple[Ints, Ints]]:
    for first, cargo in writes:
        readers = of_each_message[first:]
        for block in blocks(len(cargo.tokens)):
            tokens = cargo.tokens[block]
            yield tokens, readers[block][: len(tokens)] if cargo.carriers is None else readers[cargo.carriers[block]]


def _wrong_tokens(call: str, destinations: Ints, copies: NDArray[np.int32], strays: int) -> Finding | None:
    wrong = np.flatnonzero(copies != 1)
    if not len(wrong) and not strays:
        return None
    lines = []
    if len(wrong):
        rank = destinations[wrong].min()
        own = copies[destinations == rank]
        others = len(np.unique(destinations[wrong])) - 1
        lines.append(
            f"in {call}, rank {rank} read {np.count_nonzero(own)} of its {len(own)} tokens"
            + (f", {np.count_nonzero(own > 1)} of them more than once" if own.max() > 1 else "")
            + (f"; {others} more ranks also read wrong data" if others else "")
        )
    if strays:
        lines.append(f"{strays} tokens of {call} were read by the wrong rank or in another call")
    return Finding(
        id="wrong-tokens",
        message="\n".join(lines),
        fix="Send each token once, and read a buffer only after a signal that follows its data on the same QP.",
    )
