"""The work that the SMs do in `intranode.cu`'s dispatch and combine.

A channel has one sending and one receiving SM, each with 24 warps. The warps are divided equally among the peers, and
a warp copies one token at a time. Only combine's receiver differs: 23 of its warps take whole tokens in turn, and sum
them over all peers. A warp mostly waits for its own loads, so a ring can be slow while its SM and HBM are not busy.
"""

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim._util.units_and_rounding import ceil_div
from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.deepep_v1.buffer_sizes import message_bytes
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE, chunk_config, num_channels
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.shared.kernel_timing import copy_us
from epsim.protocol import Legs, Limit, Work

WARPS_PER_SM = 24
SUMMING_WARPS = WARPS_PER_SM - 1
_WARP_LOAD_BYTES = 32 * 16
_CACHE_LINE_BYTES = 128
_LARGEST_SWEPT_CHUNK = {"dispatch": 32, "combine": 16}

_PREFIX = "deepep-v1.intranode."
SM_RATE = per_phase(
    _PREFIX + "{}.sm_gbytes_s",
    "Rate at which one SM copies or sums tokens",
    "GB/s",
    (50, 50),
    (20, 150),
    by_family=True,
    follows="sm_copy",
)
SCAN_US = per_phase(
    _PREFIX + "{}.scan_us",
    "Time that a warp spends checking one token for one peer",
    "us",
    (0.25, 0.2),
    (0.01, 1),
    by_family=True,
)
COPY_US = per_phase(
    _PREFIX + "{}.copy_us", "Fixed time that an SM spends per copy of a token", "us", (0.02, 0.02), (0.002, 0.3)
)
CHUNK_US = Constant(
    _PREFIX + "chunk_us",
    "Time to read a ring's head and publish its tail, per chunk",
    "us",
    2,
    (0.5, 8),
    follows="signal",
)
REMOTE_CHUNK_US = Constant(
    _PREFIX + "remote_chunk_us", "Extra time per chunk if the ring is on another GPU", "us", 2, (0.1, 7)
)
TOKEN_US = Constant(
    _PREFIX + "token_us",
    "Fixed time that a warp spends sending one token",
    "us",
    0.8,
    (0.1, 3),
    by_family=True,
    follows="load",
)
SEND_RATE = per_phase(
    _PREFIX + "{}.send_warp_gbytes_s", "Rate at which one warp sends a token", "GB/s", (15, 5), (1, 50), follows="load"
)
RECEIVE_RATE = Constant(
    _PREFIX + "dispatch.receive_warp_gbytes_s",
    "Rate at which one warp copies a token from a ring",
    "GB/s",
    4,
    (1, 50),
    follows="load",
)
HALF_LINE_RATE, UNALIGNED_RATE = (
    Constant(
        _PREFIX + f"dispatch.{name}_gbytes_s",
        f"Rate at which one SM copies by TMA from a ring that starts {where}",
        "GB/s",
        initial,
        (10, 150),
        by_family=True,
        family_initials={"blackwell": 50},
        follows="sm_copy",
    )
    for name, where, initial in (
        ("half_line", "in the middle of a cache line", 23),
        ("unaligned", "at another offset into a cache line", 30),
    )
)
READS_PER_FETCH = Constant(
    _PREFIX + "dispatch.reads_per_fetch", "Reads of a token that one fetch from HBM serves", "reads", 2, (1, 4)
)
HBM_SHARE = Constant(
    _PREFIX + "hbm_share", "Share of a plain copy's rate in HBM that the rings' traffic reaches", "share", 0.9, (0.5, 1)
)
LOAD_US = Constant(
    _PREFIX + "combine.load_us",
    "Time that a warp takes to load and sum 512 bytes of a token",
    "us",
    0.6,
    (0.1, 2),
    by_family=True,
    follows="load",
)
PEER_LOAD_US = Constant(
    _PREFIX + "combine.peer_load_us",
    "Time that each rank adds to a warp's sum of 512 bytes",
    "us",
    0.05,
    (0.005, 0.3),
    follows="load",
)


def sender_work(job: V1Job, phase: str, legs: Legs) -> Work:
    """Returns the work of filling the rings. A peer's warps all wait for each other at the end of a chunk."""
    shape, token_bytes, chunk = job.workload, message_bytes(job, phase), max(chunk_config(job, phase).nvl_send, 1)
    ring_tokens, num_warps = _tokens_per_ring(job, legs), _warps_per_peer(shape.ep)
    full_chunks, rest = np.divmod(ring_tokens, chunk)
    tokens_per_warp = full_chunks * ceil_div(chunk, num_warps) + np.ceil(rest / num_warps)
    token_us = job.constant(TOKEN_US) + copy_us(token_bytes, job.constant(SEND_RATE[phase]))
    # The new tail is a release, so it waits until the peer has acknowledged the chunk's stores.
    is_remote = job.topology.hbm[legs.source] != job.topology.hbm[legs.target]
    chunk_us = job.constant(CHUNK_US) + is_remote * job.constant(REMOTE_CHUNK_US)
    ring_us = np.ceil(ring_tokens / chunk) * chunk_us + tokens_per_warp * token_us
    fetches_per_copy = 1.0
    if phase == "dispatch":
        ring_us += _tokens_per_channel(job) * job.constant(SCAN_US[phase])
        # Each peer's warps read a token for themselves, and find it in a cache only if another's have just read it.
        fetches_per_copy = max(1 / job.constant(READS_PER_FETCH), _tokens_per_copy(job, legs))
    sm_gbytes_s = job.constant(SM_RATE[phase])
    # A limit counts bytes, so the fixed time is charged as the bytes that an SM could have copied in that time.
    return Work(
        Limit("SMs sending", num_channels(job) * sm_gbytes_s),
        token_bytes + job.constant(COPY_US[phase]) * sm_gbytes_s * 1e3,
        # The engine adds the write to the ring.
        hbm_bytes=_hbm_bytes(job, (fetches_per_copy + 1) * token_bytes) - token_bytes,
        ring_us=ring_us,
    )


def dispatch_receiver_work(job: V1Job, legs: Legs) -> Work:
    """Returns the work of copying tokens from the rings to the output."""
    token_bytes, num_ranks = message_bytes(job, "dispatch"), job.workload.ep
    # The rings follow a matrix of counts and four words per ring, with no padding.
    offset_bytes = (4 * num_ranks**2 + 16 * num_channels(job) * num_ranks) % _CACHE_LINE_BYTES
    sm_rate = SM_RATE["dispatch"]
    if offset_bytes and job.features.built_with_sm90:
        sm_rate = HALF_LINE_RATE if offset_bytes == _CACHE_LINE_BYTES // 2 else UNALIGNED_RATE
    tokens_per_warp = np.ceil(_tokens_per_ring(job, legs) / _warps_per_peer(num_ranks))
    return Work(
        Limit("SMs receiving", num_channels(job) * job.constant(sm_rate)),
        token_bytes,
        hbm_bytes=_hbm_bytes(job, 2 * token_bytes),
        ring_us=tokens_per_warp * copy_us(token_bytes, job.constant(RECEIVE_RATE)),
    )


def combine_receiver_work(job: V1Job, legs: Legs) -> Work:
    """Returns the work of summing each token's copies. A warp waits for one load before it starts the next."""
    token_bytes, num_ranks = message_bytes(job, "combine"), job.workload.ep
    load_us = job.constant(LOAD_US) + num_ranks * job.constant(PEER_LOAD_US)
    token_us = ceil_div(2 * job.workload.hidden, _WARP_LOAD_BYTES) * load_us
    token_us += num_ranks * job.constant(SCAN_US["combine"])
    # The last token of each warp is the delay, so it is not counted in `ring_us` too.
    earlier_tokens_per_warp = max(_tokens_per_channel(job) / SUMMING_WARPS - 1, 0)
    return Work(
        Limit("SMs receiving", num_channels(job) * job.constant(SM_RATE["combine"])),
        token_bytes,
        hbm_bytes=_hbm_bytes(job, (1 + _tokens_per_copy(job, legs)) * token_bytes),
        ring_us=earlier_tokens_per_warp * token_us,
        delay_us=token_us,
        held_slots=np.ceil((SUMMING_WARPS - 1) * legs.tokens / job.workload.tokens).astype(np.int64),
        peak_held_slots=_peak_held_slots(job, legs),
    )


def _peak_held_slots(job: V1Job, legs: Legs) -> Ints | int:
    """Returns, for each leg of combine, the most slots that a sender needs in addition to one chunk's.

    A ring's head is the lowest position of any warp, and a warp moves its position only when it has finished a token.
    The warp that waits for a token therefore holds every slot after the token that it summed last, 23 tokens earlier.
    """
    config, shape, most = chunk_config(job, "combine"), job.workload, SUMMING_WARPS - 1
    chunk = max(config.nvl_send, 1)
    if config.nvl_recv >= most + chunk:  # No routing can fill such a ring, so the upper bound will do.
        return most
    is_selected = np.zeros((shape.ep, shape.tokens, shape.ep), bool)
    np.put_along_axis(is_selected, job.routing.expert_ranks, True, axis=2)
    needed_slots, per_channel = np.zeros((shape.ep, shape.ep), np.int64), _tokens_per_channel(job)
    for first in range(0, shape.tokens, per_channel):
        in_channel = is_selected[:, first : first + per_channel]
        filled = in_channel.cumsum(axis=1)
        tail = np.minimum(-(-filled // chunk) * chunk, filled[:, -1:])
        head = np.pad(filled, ((0, 0), (SUMMING_WARPS, 0), (0, 0)))[:, :-SUMMING_WARPS]
        needed_slots = np.maximum(needed_slots, ((tail - head) * in_channel).max(axis=1))
    return np.maximum(needed_slots[legs.target, legs.source] - chunk, 0)


def tuned_chunk_options(mode: str, ep: int, tokens: int, num_sms: int) -> dict[str, object]:
    """Returns an estimate of the best chunk sizes of `test_intranode.py`'s sweep, or nothing for other kernels.

    A good chunk gives every warp the same number of tokens. A larger one has less overhead, and a smaller one lets the
    receiver start sooner. The sum of those two costs is least near the square root of a channel's tokens.
    """
    if mode != "normal" or ep > RANKS_PER_NODE:
        return {}
    num_warps = _warps_per_peer(ep)
    per_warp = round((tokens / max(num_sms // 2, 1) / num_warps) ** 0.5)
    return {
        phase: {"num_max_nvl_chunked_send_tokens": num_warps * max(min(per_warp, largest // num_warps), 1)}
        for phase, largest in _LARGEST_SWEPT_CHUNK.items()
    }


def _hbm_bytes(job: V1Job, size_bytes: float) -> float:
    """Returns the bytes of a plain copy that keep HBM busy for as long as `size_bytes` of the rings' traffic."""
    return size_bytes / min(job.constant(HBM_SHARE), 1)


def _warps_per_peer(num_ranks: int) -> int:
    return WARPS_PER_SM // num_ranks


def _tokens_per_channel(job: V1Job) -> int:
    return ceil_div(job.workload.tokens, num_channels(job))


def _tokens_per_ring(job: V1Job, legs: Legs) -> Floats:
    return np.ceil(legs.tokens / num_channels(job))


def _tokens_per_copy(job: V1Job, legs: Legs) -> float:
    return float(job.workload.ep * job.workload.tokens / legs.tokens.sum())
