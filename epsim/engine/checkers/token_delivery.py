"""Checks that every token was read exactly once, by the right rank and in the call that sent it.

The check follows this run's order of events: a read takes the tokens that landed before it. Whether another order
could differ is the question of the race checkers.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Bools, Floats, Ints, concatenate_ranges
from epsim._util.errors import InputError
from epsim.engine.calls import Call, CallInstance
from epsim.engine.checkers.first_reads import NO_SLOT, FirstReads
from epsim.engine.devices.token_buffers import Buffer
from epsim.engine.devices.token_ledger import NO_CALL, PayloadWrite, TokenLedger
from epsim.engine.finding_text import RACE_FIXES
from epsim.formats.result import Finding

# These take the place of a reader's rank, so they are negative and match no destination.
_UNREAD, _READ_IN_OTHER_CALL = -2, -3
_TOKENS_PER_BLOCK = 2**15
"""Writes are checked in blocks of about this size, whose temporary arrays stay in the CPU cache."""


class _Copies(NamedTuple):
    """The copies of tokens that some writes put into one buffer."""

    buffer: Buffer
    writes: list[PayloadWrite]
    messages: Ints
    """The ids of the writes' messages. The fields below have one element per copy."""
    carriers: Ints | slice
    """The index in `messages` of the message that carries the copy."""
    tokens: Ints
    readers: Ints


def check_token_delivery(
    ledger: TokenLedger, instances: Sequence[CallInstance], num_ranks: int, *, masked_ranks: Sequence[int] = ()
) -> tuple[list[Finding], int]:
    """Returns a finding for each call with wrong tokens, and the number of tokens that were lost to masked ranks.

    Tokens that masked ranks never sent or never read are only counted.
    """
    matcher, findings, num_lost = _ReadMatcher(ledger, num_ranks), [], 0
    for instance in instances:
        tag, destinations = instance.position, instance.call.destinations
        times_read, num_misread = _count_reads(matcher.copies(tag), instance)
        if num_misread or times_read.max(initial=0) > 1:
            times_read, num_misread = _count_reads(matcher.without_relays(tag), instance)
        if masked_ranks:
            # A token is exempt if it was never sent, or was sent to a masked rank.
            exempt = np.ones(len(destinations), bool)
            for copies in matcher.copies(tag):
                exempt[copies.tokens] = np.isin(destinations[copies.tokens], masked_ranks)
            num_lost += _count_tokens(instance.call, exempt & (times_read == 0))
            times_read[exempt] = 1
        if num_misread or (times_read != 1).any():
            findings.append(_report_wrong_tokens(instance, times_read, num_misread))
    return findings, num_lost


def _count_reads(all_copies: Iterable[_Copies], instance: CallInstance) -> tuple[NDArray[np.int32], int]:
    """Returns how often its destination read each token id, and the number of tokens that were read otherwise."""
    destinations = instance.call.destinations
    times_read, num_misread = np.zeros(len(destinations), np.int32), 0
    for *_, tokens, readers in all_copies:
        if len(tokens) and tokens.max() >= len(destinations):
            raise InputError(
                f"{instance.name} sends token {tokens.max()}, but its Call has {len(destinations)} destinations"
            )
        if not (correct := readers == destinations[tokens]).all():
            num_misread += _count_tokens(instance.call, tokens[~correct & (readers != _UNREAD)])
            tokens = tokens[correct]
        np.add.at(times_read, tokens, np.int32(1))
    return times_read, num_misread


def _count_tokens(call: Call, ids: Ints | Bools) -> int:
    """Returns the number of tokens that some of the call's token ids stand for."""
    return len(call.destinations[ids]) if call.tokens_per_id is None else int(call.tokens_per_id[ids].sum())


class _ReadMatcher:
    """Works out which read took each copy of a token."""

    def __init__(self, ledger: TokenLedger, num_ranks: int) -> None:
        self._ledger, self._num_ranks = ledger, num_ranks
        self._landed_on, self._landed_us = ledger.landings()
        self._reads: dict[Buffer, FirstReads] = {}

    def copies(self, tag: int) -> Iterator[_Copies]:
        """Yields the copies that the call with this tag wrote, in blocks."""
        for buffer, writes in self._ledger.writes_by_buffer(tag).items():
            if buffer not in self._reads:
                self._reads[buffer] = FirstReads(self._ledger.reads[buffer], self._num_ranks)
            # Any two writes with slots may overwrite each other, so they must be in one block.
            has_slots = any(write.payload.slots is not None for write in writes)
            for block in [writes] if has_slots else _divide_into_blocks(writes):
                yield self._match(tag, buffer, block, has_slots=has_slots)

    def without_relays(self, tag: int) -> Iterator[_Copies]:
        """Yields the same copies, but as unread if their reader then sent the token on to another place."""
        all_copies = list(self.copies(tag))
        num_copies = np.bincount(np.concatenate([each.tokens for each in all_copies]))
        sent: dict[tuple[int, int], list[tuple[float, Buffer, int]]] = {}
        for each in all_copies:
            senders = np.concatenate([np.broadcast_to(write.senders, write.num_messages) for write in each.writes])
            messages, senders = each.messages[each.carriers], senders[each.carriers]
            for index in np.flatnonzero(num_copies[each.tokens] > 1).tolist():
                arrival = self._landed_us[messages[index]], each.buffer, self._landed_on[messages[index]]
                sent.setdefault((each.tokens[index], senders[index]), []).append(arrival)
        for each in all_copies:
            messages, readers = each.messages[each.carriers], each.readers
            for index in np.flatnonzero(num_copies[each.tokens] > 1).tolist():
                landed_us, place = self._landed_us[messages[index]], (each.buffer, readers[index])
                onward = sent.get((each.tokens[index], readers[index]), ())
                if any(time_us >= landed_us and (buffer, rank) != place for time_us, buffer, rank in onward):
                    readers[index] = _UNREAD
            yield each

    def _match(self, tag: int, buffer: Buffer, writes: list[PayloadWrite], *, has_slots: bool) -> _Copies:
        """A copy is taken by the first read of its slot, unless another message of the call lands there before."""
        (messages, carriers), reads = _list_messages(writes), self._reads[buffer]
        ranks, landed_us = self._landed_on[messages].astype(np.int64), self._landed_us[messages]
        payloads = [write.payload for write in writes]
        if has_slots:
            slots = np.concatenate([np.full(len(p.tokens), NO_SLOT) if p.slots is None else p.slots for p in payloads])
            ranks, landed_us = ranks[carriers], landed_us[carriers]
            first = reads.of_slots(ranks, slots, landed_us)
            is_intact = _replacement_times(ranks, slots, messages[carriers], landed_us) > reads.times_us[first]
            readers = _readers(np.where(is_intact, reads.token_tags[first], NO_CALL), tag, ranks)
        else:
            readers = _readers(reads.token_tags[reads.of_buffer(ranks, landed_us)], tag, ranks)[carriers]
        return _Copies(buffer, writes, messages, carriers, np.concatenate([p.tokens for p in payloads]), readers)


def _divide_into_blocks(writes: list[PayloadWrite]) -> Iterator[list[PayloadWrite]]:
    start = size = 0
    for end, write in enumerate(writes, start=1):
        size += max(len(write.payload.tokens), write.num_messages)
        if size >= _TOKENS_PER_BLOCK or end == len(writes):
            yield writes[start:end]
            start, size = end, 0


def _list_messages(writes: list[PayloadWrite]) -> tuple[Ints, Ints | slice]:
    """Returns the ids of the writes' messages, and for each copy of a token the index of its message among them."""
    lengths = np.array([write.num_messages for write in writes])
    messages = concatenate_ranges(np.array([write.first_message for write in writes]), lengths)
    if all(write.payload.carriers is None for write in writes):
        return messages, slice(None)
    carriers = [np.arange(w.num_messages) if w.payload.carriers is None else w.payload.carriers for w in writes]
    return messages, np.concatenate(carriers) + (lengths.cumsum() - lengths).repeat([*map(len, carriers)])


def _readers(read_tags: Ints, tag: int, ranks: Ints) -> Ints:
    if (is_in_call := read_tags == tag).all():
        return ranks
    return np.where(is_in_call, ranks, np.where(read_tags == NO_CALL, _UNREAD, _READ_IN_OTHER_CALL))


def _replacement_times(ranks: Ints, slots: Ints, messages: Ints, landed_us: Floats) -> Floats:
    """Returns the time at which another message lands in each copy's slot, or infinity."""
    order, replaced_us = np.lexsort((messages, landed_us, slots, ranks)), np.full(len(ranks), np.inf)
    earlier, later = order[:-1], order[1:]
    same_slot = (ranks[earlier] == ranks[later]) & (slots[earlier] == slots[later]) & (slots[later] >= 0)
    is_replaced = same_slot & (messages[earlier] != messages[later])
    replaced_us[earlier[is_replaced]] = landed_us[later[is_replaced]]
    return replaced_us


def _report_wrong_tokens(instance: CallInstance, times_read: NDArray[np.int32], num_misread: int) -> Finding:
    call, lines = instance.call, []
    if len(wrong_ranks := np.unique(call.destinations[times_read != 1])):
        is_own, num_other_ranks = call.destinations == wrong_ranks[0], len(wrong_ranks) - 1
        num_tokens, num_read, num_repeated = (_count_tokens(call, is_own & (times_read >= n)) for n in range(3))
        lines.append(
            f"in {instance.name}, rank {wrong_ranks[0]} read {num_read} of its {num_tokens} tokens"
            + (f", {num_repeated} of them more than once" if num_repeated else "")
            + (f"; {num_other_ranks} more ranks also read wrong data" if num_other_ranks else "")
        )
    if num_misread:
        lines.append(f"{num_misread} tokens of {instance.name} were read by the wrong rank or in another call")
    return Finding(id="wrong-tokens", message="\n".join(lines), fix=RACE_FIXES["wrong-tokens"])
