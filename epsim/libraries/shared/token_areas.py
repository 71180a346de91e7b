"""The areas of a library's buffer, with the slot that each copy of a token has in them.

Only a run that checks races needs slots. A timed run uses areas without any, and so saves computing them. Where
the copies between two ranks all travel together, it also gives them one token id, so its cost does not grow with them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Ints, sequence_numbers
from epsim.job.workload.token_copies import TokenCopies
from epsim.job.workload.token_routing import TokenRouting
from epsim.protocol import Buffer, Call, Copy, Payload, Program, Region, World


@dataclass(frozen=True)
class TokenArea:
    """A buffer that tokens are sent from or land in."""

    buffer: Buffer
    slot_by_copy: Ints | None = None

    def slots_of(self, ids: Ints) -> Region:
        """Returns the memory that holds these copies."""
        return self.buffer if self.slot_by_copy is None else self.buffer[self.slot_by_copy[ids]]

    def received_by(self, rank: int, copies: TokenCopies, *, combine: bool) -> Region:
        """Returns the memory that holds what the rank receives in dispatch, or in combine."""
        if self.slot_by_copy is None:
            return self.buffer
        return self.slots_of((copies.sent_by if combine else copies.held_by)[rank])

    def payload(self, ids: Ints, carriers: Ints | None = None) -> Payload:
        return Payload(self.slots_of(ids), ids, carriers)

    def fill(self, ids: Ints) -> Program:
        """Writes these copies, in no time. The time of staging is part of the rate at which they are sent."""
        yield Copy(0, 0, target=self.slots_of(ids))


@dataclass(frozen=True)
class AreasByPhase:
    """The areas into which dispatch and combine each divide one buffer."""

    receive: dict[str, TokenArea]
    send: dict[str, TokenArea]
    """Where tokens are staged for a NIC. A timed run has none."""


def tracked_copies(copies: TokenCopies, world: World) -> TokenCopies:
    """Returns the copies for a kernel that sends all that go from one rank to another in the same message."""
    return copies if world.checks_races else copies.by_pair


def dispatch_call(program: Callable[[int], Program], copies: TokenCopies) -> Call:
    return Call("dispatch", program, copies.target, tokens_per_id=copies.tokens_per_id)


def combine_call(program: Callable[[int], Program], copies: TokenCopies) -> Call:
    return Call("combine", program, copies.source, tokens_per_id=copies.tokens_per_id)


def unplaced_areas(name: str) -> AreasByPhase:
    """Returns the areas of a timed run, in which both phases receive into one buffer without slots."""
    return AreasByPhase(dict.fromkeys(("dispatch", "combine"), TokenArea(Buffer(name))), {})


def slots_per_source(copies: TokenCopies, max_tokens: int) -> Ints:
    """Returns each copy's slot on its target, where every source rank fills its own `max_tokens` slots in order."""
    return copies.source * max_tokens + sequence_numbers(copies.source * copies.num_ranks + copies.target)


def packed_tensor(name: str, ranks: Ints) -> TokenArea:
    """Returns a tensor with one row for each copy that a rank receives. `ranks` holds each copy's receiver."""
    rows = sequence_numbers(ranks)
    return TokenArea(Buffer(name, num_slots=int(rows.max(initial=0)) + 1), rows)


def first_selections(routing: TokenRouting, ranks_per_group: int) -> Ints:
    """Returns, for each selection, the lowest top-k position at which its token selects the same group of ranks."""
    groups = routing.expert_ranks // ranks_per_group
    return np.asarray((groups[..., np.newaxis] == groups[..., np.newaxis, :]).argmax(axis=-1).ravel())


def selections_of(copies: TokenCopies, routing: TokenRouting) -> Ints:
    """Returns, for each copy, the id of the first selection that it is sent for."""
    selections = np.arange(routing.topk_idx.size)
    if len(copies.ids) == len(selections):
        return selections
    return np.flatnonzero(first_selections(routing, 1) == selections % routing.topk_idx.shape[-1])
