"""The wording of findings about hangs and wrong data. The simulator, the GPU backend and `diagnose` use it."""

from collections.abc import Sequence

MAX_LINES = 3
"""The number of similar lines that a finding shows."""

FIXES = {
    "peer-died": "Restart the group, or use a library that can mask a silent rank.",
    "link-cut": "Repair the link, or place the ranks so that they do not need it.",
    "doorbell-not-rung": "Ring the doorbell with the last request on each QP. Waiting and flushing never ring it.",
    "qp-miswired": "Index the QP table in the order in which it was filled.",
    "send-queue-overrun": "Deepen the send queue, or wait for a free slot before posting.",
    "signal-erased": "Reset a flag only after waiting for it, and before any peer can write it again.",
    "counter-wrapped": "Widen the word, subtract what was waited for, or compare the difference of the two values.",
    "signal-consumed": "Send one signal for each wait that consumes one, or give each role a word of its own.",
    "nothing-posted": "Poll only for requests that were posted on that QP, and only once for each.",
    "peer-never-signalled": "Make every rank take part in every call, even with no tokens.",
    "collective-mismatch": "Make the same collective calls in the same order on every rank.",
    "peer-atomic-lost": "Connect the GPUs by NVLink, or use a protocol with no atomics on peer memory.",
    "credit-starved": "Make the ring hold at least one chunk, give a chunk at least one token per warp that shares it,"
    " and let every consumer return its credit.",
    "sms-exhausted": "Give the kernels that run together no more SMs than the GPU has.",
    "lock-starved": "Free a lock before waiting and on every path out of the role, and take locks in one order.",
    "role-never-arrived": "Make every role of the kernel reach each SyncRoles, or give it the right num_roles.",
    "event-never-recorded": "Record the event on every path, in a program that does not wait for its waiter.",
    "livelock": "Make sure that something changes what the loop polls, or give the loop an end.",
    "circular-wait": "Break the cycle: signal before waiting, or use the same order on every rank.",
}
"""The default fix for each cause of a hang, by finding id. A run with several causes reports them in this order."""

RACE_FIXES = {
    "out-of-bounds": "Make the buffer or its slots larger, or correct the index.",
    "lock-not-held": "Free a lock only in the role that took it, and only if its Try succeeded.",
    "signal-overwritten": "Give each writer a word of its own, or make the signals atomic.",
    "data-race": "Post a signal after the write, on the same QP, and wait for that signal before the read.",
    "overwrite-before-read": "Return a credit only after the read, and wait for it before writing the slot again.",
    "source-reused": "Flush, or poll for the request's completion, before its source is written again.",
    "missing-release": "Make the signal a release, or put a Fence before it.",
    "signal-overtakes-data": "Make the signal an atomic, let its sender Flush before it, or use static routing.",
    "layouts-overlap": "Give the buffers separate ranges, or pass a barrier between the last use of one and the first"
    " use of the other.",
    "counter-wrapped": FIXES["counter-wrapped"],
    "reset-race": "Reset a word only after waiting for all its signals, and let peers signal again only after that.",
    "peer-atomic-lost": "Give each writer a word of its own, or connect the GPUs by NVLink.",
    "wrong-counts": "Wait for the words first, and keep peers from writing them again until they have been read.",
    "wrong-tokens": "Send each token once, and read a buffer only after a signal that follows its data on the same QP.",
    "ring-overrun": "Drain every QP before the barrier that precedes a reset, so that no credit is still in flight.",
    "ring-not-clean": "Reset the rings before every use, and pass a barrier before any peer writes to them.",
    "tail-before-tokens": "Publish a ring's tail with an atomic, in a memory window with strict ordering.",
}
"""The default fix for each cause of wrong data, by finding id."""
UNORDERED_NETWORK_FIX = "Count the writes at the receiver, or hold each signal until its data is complete."


def format_ranks(ranks: Sequence[int]) -> str:
    """Returns a phrase such as "rank 3" or "8 ranks (0, 1, 2, 3, ...)"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"{len(ranks)} ranks ({', '.join(map(str, ranks[:4]))}{', ...' if len(ranks) > 4 else ''})"


def truncate_lines(lines: list[str], max_lines: int = MAX_LINES) -> list[str]:
    """Returns the first lines, followed by the number of those left out."""
    num_omitted = len(lines) - max_lines
    return [*lines[:max_lines], f"and {num_omitted} more like these"] if num_omitted > 0 else lines


def format_stuck_ranks(call: str, ranks: Sequence[int]) -> str:
    """Returns the line that lists the ranks that a cause blocks directly."""
    return f"Stuck on this in {call}: {format_ranks(ranks)}."


def format_qp(rank: int, peer: int, qp: int) -> str:
    return f"rank {rank}, QP {qp} to rank {peer}"


def format_stranded_requests(queue: Sequence[int], posted: int, rung: int, noun: str) -> str:
    """Returns the line for a QP on which the doorbell announced only `rung` of the `posted` requests.

    `queue` is the rank, the peer and the QP index. `noun` is what to call one request, such as "get".
    """
    requests = noun if posted == 1 else f"{noun}s"
    return f"{format_qp(*queue)}: {posted} {requests} posted, doorbell rung up to {rung}, {posted - rung} stranded"
