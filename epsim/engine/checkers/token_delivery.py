"""Checks that every token was read exactly once, by the right rank and in the call that sent it.

The check follows this run's order of events: a read takes the tokens that landed before it. Whether another order
could differ is the question of the race checkers.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Floats, Ints, cache_sized_slices
from epsim._util.errors import InputError
from epsim.engine.devices.token_buffers import Buffer
from epsim.engine.devices.token_ledger import NO_CALL, BufferRead, PayloadWrite, TokenLedger
from epsim.engine.finding_text import RACE_FIXES
from epsim.engine.simpy_events import EPSILON_US
from epsim.formats.result import Finding

# These take the place of a reader's rank, so they are negative and match no destination.
_UNREAD, _READ_IN_OTHER_CALL = -2, -3


class _Copies(NamedTuple):
    """Copies of tokens that were written into one buffer, with one element per copy."""

    buffer: Buffer
    tokens: Ints
    readers: Ints
    write: PayloadWrite
    block: slice
    """Which of the payload's tokens these are."""

    @property
    def messages(self) -> Ints:
        return _message_ids(self.write)[self.block]


def check_token_delivery(
    ledger: TokenLedger, calls: list[tuple[str, Ints]], num_ranks: int, *, masked_ranks: Sequence[int] = ()
) -> tuple[list[Finding], int]:
    """Returns a finding for each call with wrong tokens, and the number of tokens that were lost to masked ranks.

    `calls` holds, in the order of the run, each call's name and the rank that must read each token id. Tokens that
    masked ranks never sent or never read are only counted.
    """
    matcher, findings, num_lost = _ReadMatcher(ledger, num_ranks), [], 0
    for tag, (name, destinations) in enumerate(calls):
        times_read, num_misread = _count_reads(matcher.copies(tag), name, destinations)
        if num_misread or times_read.max(initial=0) > 1:
            times_read, num_misread = _count_reads(matcher.without_relays(tag), name, destinations)
        if masked_ranks:
            # A token is exempt if it was never sent, or was sent to a masked rank.
            exempt = np.ones(len(destinations), bool)
            for copies in matcher.copies(tag):
                exempt[copies.tokens] = np.isin(destinations[copies.tokens], masked_ranks)
            num_lost += int(np.count_nonzero(exempt & (times_read == 0)))
            times_read[exempt] = 1
        if finding := _report_wrong_tokens(name, destinations, times_read, num_misread):
            findings.append(finding)
    return findings, num_lost


def _count_reads(all_copies: Iterator[_Copies], call: str, destinations: Ints) -> tuple[NDArray[np.int32], int]:
    """Returns how often its destination read each token, and the number of other reads."""
    times_read, num_misread = np.zeros(len(destinations), np.int32), 0
    for _, tokens, readers, *_ in all_copies:
        if tokens.max() >= len(destinations):
            raise InputError(f"{call} sends token {tokens.max()}, but its Call has {len(destinations)} destinations")
        if not (correct := readers == destinations[tokens]).all():
            tokens = tokens[correct]
            num_misread += int(np.count_nonzero(~correct & (readers != _UNREAD)))
        np.add.at(times_read, tokens, np.int32(1))
    return times_read, num_misread


def _message_ids(write: PayloadWrite) -> Ints:
    carriers = write.payload.carriers
    return write.first_message + (np.arange(len(write.payload.tokens)) if carriers is None else carriers)


class _ReadMatcher:
    """Works out which read took each copy of a token."""

    def __init__(self, ledger: TokenLedger, num_ranks: int) -> None:
        self._ledger, self._num_ranks = ledger, num_ranks
        self._landed_on, self._landed_us = ledger.landings()

    def copies(self, tag: int) -> Iterator[_Copies]:
        """Yields the copies that the call with this tag wrote, in blocks."""
        for buffer, writes in self._ledger.writes_by_buffer(tag).items():
            reads = self._ledger.reads[buffer]
            if any(write.payload.slots is not None for write in writes):
                yield from self._copies_in_slots(tag, buffer, writes, reads)
                continue
            by_message = _readers(self._match_whole_reads(reads), tag, self._landed_on)
            for write in writes:
                readers, tokens, carriers = (
                    by_message[write.first_message :],
                    write.payload.tokens,
                    write.payload.carriers,
                )
                for block in cache_sized_slices(len(tokens)):
                    in_block = readers[block][: len(tokens[block])] if carriers is None else readers[carriers[block]]
                    yield _Copies(buffer, tokens[block], in_block, write, block)

    def without_relays(self, tag: int) -> Iterator[_Copies]:
        """Yields the same copies, but as unread if their reader then sent the token on to another place."""
        all_copies = list(self.copies(tag))
        num_copies = np.bincount(np.concatenate([each.tokens for each in all_copies]))
        sent: dict[tuple[int, int], list[tuple[float, Buffer, int]]] = {}
        for each in all_copies:
            messages, senders = each.messages, each.write.senders
            for index in np.flatnonzero(num_copies[each.tokens] > 1).tolist():
                message = messages[index]
                sender = senders if isinstance(senders, int) else senders[message - each.write.first_message]
                arrival = self._landed_us[message], each.buffer, self._landed_on[message]
                sent.setdefault((each.tokens[index], sender), []).append(arrival)
        for each in all_copies:
            messages, readers = each.messages, each.readers.copy()
            for index in np.flatnonzero(num_copies[each.tokens] > 1).tolist():
                landed_us, place = self._landed_us[messages[index]], (each.buffer, readers[index])
                onward = sent.get((each.tokens[index], readers[index]), ())
                if any(time_us >= landed_us and (buffer, rank) != place for time_us, buffer, rank in onward):
                    readers[index] = _UNREAD
            yield each._replace(readers=readers)

    def _match_whole_reads(self, reads: list[BufferRead]) -> Ints:
        """Returns, for each message, the token tag of the first read after it landed, or `NO_CALL`."""
        # Element n holds the time and the tag of every rank's nth read.
        nth_reads: list[tuple[Floats, Ints]] = []
        num_reads, landed_on = [0] * self._num_ranks, self._landed_on
        for rank, time_us, tag, _ in reads:
            if num_reads[rank] == len(nth_reads):
                nth_reads.append((np.full(self._num_ranks, -np.inf), np.full(self._num_ranks, NO_CALL)))
            times_us, tags = nth_reads[num_reads[rank]]
            times_us[rank], tags[rank] = time_us, tag
            num_reads[rank] += 1
        read_tags = np.full(len(landed_on), NO_CALL)
        for times_us, tags in reversed(nth_reads):
            read_tags = np.where(self._landed_us <= times_us[landed_on] + EPSILON_US, tags[landed_on], read_tags)
        return read_tags

    def _copies_in_slots(
        self, tag: int, buffer: Buffer, writes: list[PayloadWrite], reads: list[BufferRead]
    ) -> Iterator[_Copies]:
        """A copy is taken by the first read of its slot, unless another message of the call lands there before."""
        messages = np.concatenate([_message_ids(write) for write in writes])
        slots = np.concatenate([np.full(len(p.tokens), -1) if p.slots is None else p.slots for _, p, _ in writes])
        ranks, landed_us = self._landed_on[messages], self._landed_us[messages]
        replaced_us, tags = _replacement_times(ranks, slots, messages, landed_us), np.full(len(messages), NO_CALL)
        by_rank = np.split(np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=self._num_ranks).cumsum())
        for rank, time_us, read_tag, read_slots in reads:
            if len(waiting := by_rank[rank]):
                is_taken = landed_us[waiting] <= time_us + EPSILON_US
                if read_slots is not None and is_taken.any():
                    covered = {-1, *read_slots.tolist()}
                    is_taken &= np.fromiter(map(covered.__contains__, slots[waiting].tolist()), bool, len(waiting))
                taken, by_rank[rank] = waiting[is_taken], waiting[~is_taken]
                tags[taken[replaced_us[taken] > time_us]] = read_tag
        readers, start = _readers(tags, tag, ranks), 0
        for write in writes:
            if num_tokens := len(write.payload.tokens):
                yield _Copies(buffer, write.payload.tokens, readers[start : start + num_tokens], write, slice(None))
            start += num_tokens


def _readers(read_tags: Ints, tag: int, ranks: Ints) -> Ints:
    return np.where(read_tags == tag, ranks, np.where(read_tags == NO_CALL, _UNREAD, _READ_IN_OTHER_CALL))


def _replacement_times(ranks: Ints, slots: Ints, messages: Ints, landed_us: Floats) -> Floats:
    """Returns the time at which another message lands in each copy's slot, or infinity."""
    order, replaced_us = np.lexsort((messages, landed_us, slots, ranks)), np.full(len(ranks), np.inf)
    earlier, later = order[:-1], order[1:]
    same_slot = (ranks[earlier] == ranks[later]) & (slots[earlier] == slots[later]) & (slots[later] >= 0)
    is_replaced = same_slot & (messages[earlier] != messages[later])
    replaced_us[earlier[is_replaced]] = landed_us[later[is_replaced]]
    return replaced_us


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
    return Finding(id="wrong-tokens", message="\n".join(lines), fix=RACE_FIXES["wrong-tokens"])
