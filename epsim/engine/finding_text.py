"""The wording of findings about stuck ranks. The simulator, the GPU backend and the log diagnosis all use it."""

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
    "peer-never-signalled": "Make every rank take part in every call, even with no tokens.",
    "collective-mismatch": "Make the same collective calls in the same order on every rank.",
    "peer-atomic-lost": "Connect the GPUs by NVLink, or use a protocol with no atomics on peer memory.",
    "credit-starved": "Make the ring hold at least one chunk, give a chunk at least one token per warp that shares it,"
    " and let every consumer return its credit.",
    "sms-exhausted": "Give the kernels that run together no more SMs than the GPU has.",
    "circular-wait": "Break the cycle: signal before waiting, or use the same order on every rank.",
}
"""The default fix for each cause of a hang, by finding id. A run with several causes reports them in this order."""


def format_ranks(ranks: Sequence[int]) -> str:
    """Returns a phrase such as "rank 3" or "8 ranks (0, 1, 2, 3, ...)"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"{len(ranks)} ranks ({', '.join(map(str, ranks[:4]))}{', ...' if len(ranks) > 4 else ''})"


def truncate_lines(lines: list[str]) -> list[str]:
    """Returns the first `MAX_LINES` lines, followed by the number of those left out."""
    num_omitted = len(lines) - MAX_LINES
    return [*lines[:MAX_LINES], f"and {num_omitted} more like these"] if num_omitted > 0 else lines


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
