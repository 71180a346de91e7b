"""The record of every token written and every buffer read, and the check that each token arrived once."""

from dataclasses import dataclass, field

import numpy as np

from epsim.arrays import Floats, Ints
from epsim.engine.clock import EPSILON_US
from epsim.result import Finding

NO_TOKENS = -1


@dataclass(eq=False)
class Buffer:
    """Symmetric memory that tokens are written into. A read takes whatever has landed since the last one."""

    name: str
    reads: list[tuple[int, float, int]] = field(default_factory=list)
    """Rank, time and call."""


@dataclass(slots=True)
class _Writes:
    """The messages of one call into one buffer."""

    serials: list[Ints] = field(default_factory=list)
    tokens: list[Ints] = field(default_factory=list)
    counts: list[Ints] = field(default_factory=list)


class Ledger:
    """Devices carry only a message's serial number. The tokens in it stay here."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks, self._num_messages = num_ranks, 0
        self._writes: dict[tuple[int, Buffer], _Writes] = {}
        self._landings: list[tuple[Ints, Ints, Floats]] = []

    def write(self, call: int, buffer: Buffer, tokens: Ints, counts: Ints | None) -> Ints:
        """Serial numbers for messages that carry `counts` of the `tokens` each, or one."""
        counts = np.ones(len(tokens), np.int64) if counts is None else counts
        serials = np.arange(self._num_messages, self._num_messages + len(counts))
        self._num_messages += len(counts)
        writes = self._writes.setdefault((call, buffer), _Writes())
        writes.serials.append(serials)
        writes.tokens.append(tokens)
        writes.counts.append(counts)
        return serials

    def land(self, serials: Ints, ranks: Ints, times_us: Floats) -> None:
        self._landings.append((serials, ranks, times_us))

    def audit(self, calls: list[tuple[str, Ints]]) -> list[Finding]:
        """`calls` gives each call's name, and the rank that must read each token id (-1 for an unused id)."""
        landed_on, landed_us = np.zeros(self._num_messages, np.int64), np.full(self._num_messages, np.inf)
        for serials, ranks, times_us in self._landings:
            landed_on[serials], landed_us[serials] = ranks, times_us
        findings = []
        for call, (name, destinations) in enumerate(calls):
            copies, strays = np.zeros(len(destinations), np.int64), 0
            for (writer, buffer), writes in self._writes.items():
                if writer != call:
                    continue
                serials, tokens, counts = map(np.concatenate, (writes.serials, writes.tokens, writes.counts))
                reading_call = self._reading_calls(buffer, landed_on[serials], landed_us[serials])
                reader = np.repeat(np.where(reading_call == call, landed_on[serials], -2), counts)
                right = reader == destinations[tokens]
                copies += np.bincount(tokens[right], minlength=len(copies))
                strays += int(counts[reading_call >= 0].sum() - np.count_nonzero(right))
            if finding := _wrong_tokens(name, destinations, copies, strays):
                findings.append(finding)
        return findings

    def _reading_calls(self, buffer: Buffer, ranks: Ints, landed_us: Floats) -> Ints:
        """The call whose read took each message, or -1."""
        calls = np.full(len(ranks), -1)
        turns: list[tuple[Floats, Ints]] = []
        num_reads = [0] * self._num_ranks
        for rank, time_us, call in buffer.reads:
            if num_reads[rank] == len(turns):
                turns.append((np.full(self._num_ranks, -np.inf), np.full(self._num_ranks, -1)))
            times_us, readers = turns[num_reads[rank]]
            times_us[rank], readers[rank] = time_us, call
            num_reads[rank] += 1
        for times_us, readers in reversed(turns):
            calls = np.where(landed_us <= times_us[ranks] + EPSILON_US, readers[ranks], calls)
        return calls


def _wrong_tokens(call: str, destinations: Ints, copies: Ints, strays: int) -> Finding | None:
    wrong = np.flatnonzero(copies != (destinations >= 0))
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
