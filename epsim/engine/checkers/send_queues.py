"""Finds and describes the work requests that never reached their peer."""

from collections.abc import Sequence

import numpy as np

from epsim._util.arrays import Ints
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.finding_text import FIXES, MAX_LINES, format_qp, format_stranded_requests, truncate_lines
from epsim.engine.world import World
from epsim.formats.result import Finding


def check_queue_overruns(world: World) -> list[Finding]:
    """Returns at most one finding, for requests that were overwritten in a run that still finished."""
    for qps in world.all_queue_pairs:
        if qps.overwritten.size:
            lines = _describe_overrun(qps, np.unique(qps.overwritten[wr.QUEUE])[:MAX_LINES])
            return [Finding(id="send-queue-overrun", message="\n".join(lines), fix=FIXES["send-queue-overrun"])]
    return []


def check_unrung_requests(world: World, *, masked_ranks: Sequence[int], fatal: bool) -> list[Finding]:
    """Returns at most one finding, for requests without a doorbell in a run that finished because nothing waited."""
    for qps in (each for each in world.all_queue_pairs if each.unsent.size):
        queues = np.setdiff1d(qps.unsent[wr.QUEUE], list(qps.cut_lines))
        if len(queues := queues[~np.isin(qps.ends(queues)[0], masked_ranks)]):
            lines = [*truncate_lines(_describe_unrung(qps, queues)), "The run ended without them being sent."]
            finding_id, severity = "doorbell-not-rung", "fatal" if fatal else "warning"
            return [Finding(id=finding_id, severity=severity, message="\n".join(lines), fix=FIXES[finding_id])]
    return []


def find_lost_requests(qps: QueuePairs) -> dict[str, Ints]:
    """Returns the lost work requests by finding id. A request may be under several ids, and the first is its cause."""
    behind_cut_link = qps.unsent[:, np.isin(qps.unsent[wr.QUEUE], list(qps.cut_lines))]
    return {
        "link-cut": np.hstack([qps.severed, behind_cut_link]),
        "doorbell-not-rung": qps.unsent,
        "qp-miswired": qps.misdelivered,
        "send-queue-overrun": qps.overwritten,
    }


def describe_queues(finding_id: str, qps: QueuePairs, queues: Ints) -> list[str]:
    """Returns one message line for each of the `queues` that lost requests in the way that `finding_id` names."""
    describe = {
        "link-cut": _describe_cut,
        "doorbell-not-rung": _describe_unrung,
        "qp-miswired": _describe_miswired,
        "send-queue-overrun": _describe_overrun,
    }
    return describe[finding_id](qps, queues)


def _format_queues(qps: QueuePairs, queues: Ints) -> list[str]:
    return list(map(format_qp, *qps.ends(queues)))


def _describe_cut(qps: QueuePairs, queues: Ints) -> list[str]:
    return [qps.cut_lines[queue] for queue in queues.tolist() if queue in qps.cut_lines]


def _describe_unrung(qps: QueuePairs, queues: Ints) -> list[str]:
    num_posted, num_rung = qps.reserved.ravel()[queues].tolist(), qps.rung[queues].tolist()
    noun = "get" if qps.unsent[wr.IS_GET].all() else "request"
    ends = zip(*qps.ends(queues), strict=True)
    return [format_stranded_requests(*counts, noun) for counts in zip(ends, num_posted, num_rung, strict=True)]


def _describe_miswired(qps: QueuePairs, queues: Ints) -> list[str]:
    names, real_peers = _format_queues(qps, queues), qps.connected_to(queues)
    return [f"{name} is connected to rank {peer} instead" for name, peer in zip(names, real_peers, strict=True)]


def _describe_overrun(qps: QueuePairs, queues: Ints) -> list[str]:
    num_lost = [np.count_nonzero(qps.overwritten[wr.QUEUE] == queue) for queue in queues]
    return [
        f"{name}: {count} requests were overwritten unsent in a queue of depth {qps.depth}"
        for name, count in zip(_format_queues(qps, queues), num_lost, strict=True)
    ]
