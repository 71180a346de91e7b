"""Small protocols that each have one bug of real kernels. With `is_fixed`, each is its own corrected twin."""

from functools import partial

from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Compute,
    Consume,
    Copy,
    Fence,
    Flush,
    Launch,
    Lock,
    Payload,
    Poll,
    Protocol,
    Put,
    Signal,
    Try,
    Unlock,
    Wait,
)
from tests.helpers import scenario

SLOT_BYTES = 4096


def two_ranks(*, nvlink=False, **keys):
    cluster = {} if nvlink else {"gpus_per_node": 1, "nics_per_node": 1}
    return scenario(model=None, hidden=2048, experts=4, topk=2, ep=2, tokens=4, **cluster | keys)


def sender_and_receiver(sender, receiver, num_tokens):
    return Protocol([Call("send", lambda rank: receiver() if rank else sender(), [1] * num_tokens)])


def credit_before_read(job, world, *, is_fixed):
    """A ring of two slots carries five tokens in one call."""
    qps, ring = world.queue_pairs(), Buffer("ring", num_slots=2, slot_bytes=SLOT_BYTES)
    tail, head = world.flags("tail", [0]), world.flags("head", [1])

    def sender():
        for token in range(5):
            yield Wait(head, at_least=max(token - 1, 0))
            yield Put(qps, 1, SLOT_BYTES, cargo=Payload(ring[token % 2], [token]))
            yield Signal(qps, 1, tail, 0)

    def receiver():
        for token in range(5):
            yield Wait(tail, at_least=token + 1)
            read = Copy(SLOT_BYTES, SLOT_BYTES, source=ring[token % 2])
            credit = Signal(qps, 0, head, 0)
            yield from (read, credit) if is_fixed else (credit, read)

    return sender_and_receiver(sender, receiver, 5)


def flag_without_release(job, world, *, is_fixed):
    qps, ready, inbox = world.queue_pairs(mapped=job.topology.nvlink_domain), world.flags("ready", [0]), Buffer("inbox")

    def sender():
        yield Put(qps, 1, SLOT_BYTES, cargo=Payload(inbox, [0]))
        if is_fixed:
            yield Fence(qps)
        yield Signal(qps, 1, ready, 0, release=False)

    def receiver():
        yield Wait(ready)
        yield Consume(inbox)

    return sender_and_receiver(sender, receiver, 1)


def source_overwritten(job, world, *, is_fixed):
    qps, ready = world.queue_pairs(), world.flags("ready", [0])
    staging, inbox = Buffer("staging", size_bytes=SLOT_BYTES), Buffer("inbox", num_slots=2)

    def sender():
        for token in range(2):
            yield Copy(SLOT_BYTES, SLOT_BYTES, target=staging)
            yield Put(qps, 1, SLOT_BYTES, source=staging, cargo=Payload(inbox[token], [token]))
            yield Flush(qps) if is_fixed else Compute(5000)
        yield Signal(qps, 1, ready, 0)

    def receiver():
        yield Wait(ready)
        yield Consume(inbox)

    return sender_and_receiver(sender, receiver, 2)


def counter_wraps(job, world, *, is_fixed, wanted_is_narrow=False):
    """The tail counts bytes, 24,000 per call, so that 16 bits wrap in the third call."""
    bits = 32 if is_fixed else 16
    qps, inbox = world.queue_pairs(), Buffer("inbox")
    tail, done = world.flags("tail", [0], bits=bits), world.flags("done", [1])

    def sender():
        yield Put(qps, 1, 24_000, cargo=Payload(inbox, [0]))
        yield Signal(qps, 1, tail, 0, add=24_000)
        yield Wait(done, consume=True)

    def receiver():
        wanted = 24_000 * (world.call_number(1) + 1)
        yield Wait(tail, at_least=wanted % 2**bits if wanted_is_narrow else wanted)
        yield Consume(inbox)
        yield Signal(qps, 0, done, 0)

    return sender_and_receiver(sender, receiver, 1)


def lock_starves_forwarder(job, world, *, is_fixed):
    """The sender waits for an acknowledgement of what the forwarder sends, and both need the lock of their QP."""
    qps, data, ack = world.queue_pairs(), world.flags("data", [0]), world.flags("ack", [1])

    def forwarder():
        yield Lock("the QP")
        yield Signal(qps, 1, data, 0)
        yield Unlock("the QP")

    def sender():
        yield Compute(10)  # In the timed run, the forwarder gets the lock first.
        yield Lock("the QP")
        while not (yield Try(Wait(ack))):
            if is_fixed:
                yield Unlock("the QP")
                yield Lock("the QP")
        yield Unlock("the QP")

    def kernel():
        yield Launch("dispatch", [forwarder(), sender()])

    def receiver():
        yield Wait(data)
        yield Signal(qps, 0, ack, 0)

    return sender_and_receiver(kernel, receiver, 0)


def polls_empty_queue(job, world, *, is_fixed, spins=False):
    """Rank 0 has tokens for only one of its two QPs."""
    qps = world.queue_pairs(per_peer=2)

    def sender():
        yield Put(qps, 1, SLOT_BYTES, qp=0)
        for qp in range(1 if is_fixed else 2):
            if not spins:
                yield Poll(qps, 1, qp=qp)
            while spins and not (yield Try(Poll(qps, 1, qp=qp))):
                yield Compute(1)

    return sender_and_receiver(sender, lambda: iter(()), 0)


def layouts_overlap(job, world, *, is_fixed):
    """Combine's area starts at dispatch's size for FP8, although dispatch sends BF16."""
    qps, heap = world.queue_pairs(), Buffer("heap", size_bytes=8 * SLOT_BYTES)
    offsets = {"dispatch": 0, "combine": 4 * SLOT_BYTES if is_fixed else 2 * SLOT_BYTES}

    def call(name):
        area = Buffer(name, num_slots=4, slot_bytes=SLOT_BYTES, within=heap, offset_bytes=offsets[name])
        ready = world.flags(f"{name} ready", lambda rank: [1 - rank])

        def program(rank):
            if name == "dispatch":
                yield Barrier("entry", range(2))
            yield Put(qps, [1 - rank] * 4, SLOT_BYTES, cargo=Payload(area[:], range(4 * rank, 4 * rank + 4)))
            yield Signal(qps, 1 - rank, ready, 0)
            yield Wait(ready, consume=True)
            yield Consume(area)

        return Call(name, program, [1] * 4 + [0] * 4)

    return Protocol([call("dispatch"), call("combine")])


THREE_CALLS = two_ranks(calls=["send"] * 3)

# Each bug has its protocol, its scenario, its outcome, its cause, and phrases of its report.
BUGS = {
    "credit_before_read": (
        credit_before_read,
        two_ranks(),
        "corrupt",
        "overwrite-before-read",
        ["of 'ring' on rank 1", "`signal head`", "which comes before this read"],
    ),
    "flag_without_release": (
        flag_without_release,
        two_ranks(nvlink=True),
        "corrupt",
        "missing-release",
        ["`signal ready`", "is relaxed"],
    ),
    "source_overwritten": (
        source_overwritten,
        two_ranks(),
        "corrupt",
        "source-reused",
        ["'staging' on rank 0", "nothing waits for it to complete"],
    ),
    "counter_wraps_and_hangs": (
        counter_wraps,
        THREE_CALLS,
        "hang",
        "counter-wrapped",
        ["holds 6464 after it wrapped at 16 bits", "wants 72000"],
    ),
    "counter_wraps_and_reads_early": (
        partial(counter_wraps, wanted_is_narrow=True),
        THREE_CALLS,
        "corrupt",
        "counter-wrapped",
        ["in send 3", "16 bits"],
    ),
    "lock_starves_forwarder": (
        lock_starves_forwarder,
        two_ranks(),
        "hang",
        "lock-starved",
        ["role forwarder needs the lock 'the QP', which rank 0, role sender took", "waits at `try wait ack`"],
    ),
    "polls_empty_queue": (polls_empty_queue, two_ranks(), "hang", "nothing-posted", ["QP 1 to rank 1", "0 requests"]),
    "spins_on_empty_queue": (
        partial(polls_empty_queue, spins=True),
        two_ranks(),
        "hang",
        "nothing-posted",
        ["QP 1 to rank 1", "0 requests"],
    ),
    "layouts_overlap": (
        layouts_overlap,
        two_ranks(),
        "corrupt",
        "layouts-overlap",
        ["of 'heap'", "'dispatch' and 'combine' overlap"],
    ),
}
