"""Posts work requests, rings doorbells, and waits for all of a rank's requests."""

from collections.abc import Hashable

import numpy as np

from epsim._util.arrays import true_indices
from epsim.engine import verbs
from epsim.engine.checkers.bounds import check_transfer_bounds
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.queue_pairs import Posting, QueuePairs
from epsim.engine.devices.token_buffers import Buffer
from epsim.engine.role import Events, Role
from epsim.engine.scheduling.scheduler import Footprint
from epsim.engine.waits import CompletionWait


def post(role: Role, verb: verbs.Put | verbs.Get | verbs.Signal) -> Events:
    qps = verb.qps
    if not len(verb.peers):
        return
    yield from role.take_turn(lambda: _post_footprint(role.rank, verb))
    requests: wr.Posted = {}
    requests[wr.QUEUE], requests[wr.RINGS_DOORBELL] = qps.queues(role.rank, verb.peers, verb.qp), verb.ring
    if qps.proxy:
        requests[wr.RINGS_DOORBELL] = True
    requests[wr.POST_ID], requests[wr.MESSAGES] = role.world.devices.new_post_id(role.origin), verb.messages
    event = role.add_event()
    posting = Posting(event, role.instance.token_tag, posters=verb.posters) if event else None
    if isinstance(verb, verbs.Signal):
        requests[wr.FLAGS], requests[wr.WORD] = verb.flags.number, verb.words
        requests[wr.ADDEND], requests[wr.IS_PLAIN_WRITE] = verb.add, not verb.atomic
        if not (qps.adds_remotely or posting is None):
            requests[wr.IS_PLAIN_WRITE] |= qps.via_nic(role.rank, verb.peers)
        if posting and not verb.release:
            posting.is_relaxed, posting.fences = True, [*role.rank_state.fences.values()]
    else:
        _describe_transfer(role, verb, requests)
        if posting:
            posting.source, posting.target, posting.carriers = verb.source, verb.written, verb.carriers
            posting.is_late = verb.late_us > 0
    qps.post(requests, posting)
    del requests  # The wait below would keep its arrays long after the queues have read them.
    if qps.checks_credit:
        # Stores into mapped memory have no queue depth.
        depth, num_posted = qps.max_outstanding, qps.reserved[role.rank]
        if num_posted.item(num_posted.argmax()) > depth:
            yield from _wait_for_completions(role, qps, max_outstanding=depth, via_nic=True)


def ring_doorbell(role: Role, verb: verbs.RingDoorbell) -> Events:
    qps = verb.qps
    yield from role.take_turn(lambda: Footprint(writes=[(qps, role.rank)]))
    qps.ring(role.rank, role.add_event())


def flush(role: Role, verb: verbs.Flush) -> Events:
    yield from role.take_turn(lambda: Footprint([(verb.qps, role.rank)]))
    yield from _wait_for_completions(role, verb.qps, deadline=verb.deadline)


def fence(role: Role, verb: verbs.Fence) -> Events:
    qps = verb.qps
    yield from role.take_turn(lambda: Footprint([(qps, role.rank)]))
    yield from _wait_for_completions(role, qps, via_nic=False)
    yield from role.take_turn(lambda: Footprint(writes=[(role.rank, "fences")]))
    if event := role.add_event():
        role.rank_state.fences[event.thread] = event


def _post_footprint(rank: int, verb: verbs.Post) -> Footprint:
    qps = verb.qps
    writes: list[Hashable] = [(qps, rank)]
    if not qps.checks_credit and qps.reserved[rank].max() + len(verb.peers) > qps.depth:
        writes.append((qps, rank, "overrun"))
    return Footprint([(rank, "fences")] if isinstance(verb, verbs.Signal) and not verb.release else [], writes)


def _describe_transfer(role: Role, verb: verbs.Transfer, requests: wr.Posted) -> None:
    world, token_tag, is_get = role.world, role.instance.token_tag, isinstance(verb, verbs.Get)
    world.report(check_transfer_bounds(verb, role.origin))
    requests[wr.SIZE_BYTES], requests[wr.IS_GET] = verb.size_bytes, is_get
    requests[wr.LIMIT_LINK] = world.network.limit_link(role.rank, verb.limit)
    if verb.cargo:
        senders = verb.peers if is_get else role.rank
        requests[wr.MESSAGE_ID] = world.ledger.record_write(
            token_tag, verb.cargo, senders, len(verb.peers), verb.late_us
        )
    if verb.cargo and is_get and isinstance(source := verb.source, Buffer) and not source.num_slots:
        is_stale = [world.ledger.filled_in.get((source, peer)) != token_tag for peer in verb.peers.tolist()]
        requests[wr.MESSAGE_ID] = np.where(is_stale, wr.NO_TOKENS, requests[wr.MESSAGE_ID])


def _wait_for_completions(
    role: Role,
    qps: QueuePairs,
    *,
    max_outstanding: int = 0,
    via_nic: bool | None = None,
    deadline: verbs.Deadline | None = None,
) -> Events:
    """Waits until none of the rank's send queues holds more than `max_outstanding` incomplete requests.

    `via_nic` limits that to the queues of NICs, or to those of mapped memory.
    """
    needed = qps.reserved[role.rank] - max_outstanding
    words = true_indices(needed > 0)
    if len(words) and via_nic is not None:
        words = words[qps.via_nic(role.rank, words // qps.per_peer) == via_nic]
    if len(words):
        wait = CompletionWait(qps, role.rank, words, needed[words])
        yield from role.wait_for(qps.completed.wait(*wait[1:]), wait, deadline)
        role.add_event(qps.completions(*wait[1:]))
