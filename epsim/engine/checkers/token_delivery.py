"""Checks that every token was read exactly once, by the right rank and in the call that sent it.

The check compares timestamps: a read takes the tokens that landed before it. So it finds a missing synchronisation only
in a run in which the read really comes too early.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Floats, Ints, cache_sized_slices
from epsim._util.errors import InputError
from epsim.engine.devices.token_buffers import NO_CALL, Buffer
from epsim.engine.devices.token_ledger import PayloadWrite, TokenLedger
from epsim.engine.simpy_events import EPSILON_US
from epsim.formats.result import Finding

# These take the place of a reader's rank, so they are negative and match no destination.
_UNREAD, _READ_IN_OTHER_CALL = -2, -3


def check_token_delivery(
    ledger: TokenLedger, calls: list[tuple[str, Ints]], num_ranks: int, *, masked_ranks: Sequence[int] = ()
) -> tuple[list[Finding], int]:
    """Returns a finding for each call with wrong tokens, and the number of tokens that were lost to masked ranks.

    `calls` holds, in the order of the run, each call's name and the rank that must read each token id. Tokens that
    masked ranks never sent or never read are only counted.
    """
    landed_on, landed_us = ledger.landings()
    findings, num_lost = [], 0
    for tag, (name, destinations) in enumerate(calls):
        writes_by_buffer = ledger.writes_by_buffer(tag)
        times_read, num_misread = np.zeros(len(destinations), np.int32), 0
        for buffer, writes in writes_by_buffer.items():
            read_tags = _match_reads(buffer, landed_on, landed_us, num_ranks)
            message_readers = np.where(
                read_tags == tag, landed_on, np.where(read_tags == NO_CALL, _UNREAD, _READ_IN_OTHER_CALL)
            )
            for tokens, readers in _tokens_and_readers(writes, message_readers):
                if tokens.max() >= len(destinations):
                    raise InputError(
                        f"{name} sends token {tokens.max()}, but its Call has {len(destinations)} destinations"
                    )
                if not (correct := readers == destinations[tokens]).all():
                    tokens = tokens[correct]
                    num_misread += int(np.count_nonzero(~correct & (readers != _UNREAD)))
                np.add.at(times_read, tokens, np.int32(1))
        if masked_ranks:
            # A token is exempt if it was never sent, or was sent to a masked rank.
            exempt = np.ones(len(destinations), bool)
            for _, payload in (write for writes in writes_by_buffer.values() for write in writes):
                exempt[payload.tokens] = np.isin(destinations[payload.tokens], masked_ranks)
            num_lost += int(np.count_nonzero(exempt & (times_read == 0)))
            times_read[exempt] = 1
        if finding := _report_wrong_tokens(name, destinations, times_read, num_misread):
            findings.append(finding)
    return findings, num_lost


def _match_reads(buffer: Buffer, landed_on: Ints, landed_us: Floats, num_ranks: int) -> Ints:
    """Returns, for each message, the token tag of the first read of `buffer` after it landed, or `NO_CALL`."""
    # Element n holds the time and the tag of every rank's nth read.
    nth_reads: list[tuple[Floats, Ints]] = []
    num_reads = [0] * num_ranks
    for rank, time_us, tag in buffer.reads:
        if num_reads[rank] == len(nth_reads):
            nth_reads.append((np.full(num_ranks, -np.inf), np.full(num_ranks, NO_CALL)))
        times_us, tags = nth_reads[num_reads[rank]]
        times_us[rank], tags[rank] = time_us, tag
        num_reads[rank] += 1
    read_tags = np.full(len(landed_on), NO_CALL)
    for times_us, tags in reversed(nth_reads):
        read_tags = np.where(landed_us <= times_us[landed_on] + EPSILON_US, tags[landed_on], read_tags)
    return read_tags


def _tokens_and_readers(writes: list[PayloadWrite], message_readers: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yields the written token ids in blocks, each with the reader of the message that carried it."""
    for first_message, payload in writes:
        readers, carriers = message_readers[first_message:], payload.carriers
        for block in cache_sized_slices(len(payload.tokens)):
            tokens = payload.tokens[block]
            yield tokens, readers[block][: len(tokens)] if carriers is None else readers[carriers[block]]


def _report_wrong_tokens(
    call: str, destinations: Ints, times_read: NDArray[np.int32], num_misread: int
) -> Finding | None:
    wrong = np.flatnonzero(times_read != 1)
    if not len(wrong) and not num_misread:
        return None
    lines = []
    if len(wrong):
        rank = destinations[wrong].min()
        read_by_rank = times_read[destinations == rank]
        num_other_ranks = len(np.unique(destinations[wrong])) - 1
        lines.append(
            f"in {call}, rank {rank} read {np.count_nonzero(read_by_rank)} of its {len(read_by_rank)} tokens"
            + (f", {np.count_nonzero(read_by_rank > 1)} of them more than once" if read_by_rank.max() > 1 else "")
            + (f"; {num_other_ranks} more ranks also read wrong data" if num_other_ranks else "")
        )
    if num_misread:
        lines.append(f"{num_misread} tokens of {call} were read by the wrong rank or in another call")
    return Finding(
        id="wrong-tokens",
        message="\n".join(lines),
        fix="Send each token once, and read a buffer only after a signal that follows its data on the same QP.",
    )
