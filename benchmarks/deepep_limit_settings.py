"""Draws seeded settings on both sides of DeepEP V1's limits, for `deepep_limits.py`.

The limits are written here as DeepEP 567632d states them, without epsim's rules. Each function that draws settings
takes `beyond`, which says on which side of its limit they lie.
"""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from epsim._util.units_and_rounding import round_up

Settings = dict[str, Any]
Limit = Callable[[Random, Settings, bool], Settings]

NVL_SEND, NVL_RECV = "num_max_nvl_chunked_send_tokens", "num_max_nvl_chunked_recv_tokens"
RDMA_SEND, RDMA_RECV = "num_max_rdma_chunked_send_tokens", "num_max_rdma_chunked_recv_tokens"
PHASES = ("dispatch", "combine")
LOW_LATENCY_HIDDEN_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
MIB, GIB, H100_SMS = 2**20, 2**30, 132


# Settings that are within every limit. A ring holds all of a channel's tokens, so that no setting can deadlock.


def normal_settings(rng: Random, ep: int) -> Settings:
    """Across nodes, 4 QPs suit 4 or 8 SMs, and the buffers are those of `internode_exact_fit`."""
    settings = {
        "mode": "normal",
        "tokens": rng.randint(1, 32),
        "hidden": 256 * rng.randint(2, 16),
        "experts": ep * rng.choice([8, 12, 16]),
        "topk": rng.randint(1, 8),
        "dispatch_dtype": rng.choice(["bf16", "fp8"]),
        "cached_handle": rng.random() < 0.2,
        "async_finish": rng.random() < 0.2,
        "num_qps_per_rank": 4,
    }
    if ep <= 8:
        return settings | {"num_sms": 2 * rng.randint(1, 8), "num_nvl_bytes": 320 * MIB, "num_rdma_bytes": 0}
    largest = EXACT_FIT | {"dispatch_dtype": "bf16"}
    return settings | {
        "num_sms": rng.choice([4, 8]),
        "num_nvl_bytes": internode_nvl_bytes(largest, "combine", 320),
        "num_rdma_bytes": internode_rdma_bytes(largest, "combine", 156) - 128,
    }


def low_latency_settings(rng: Random, ep: int) -> Settings:
    max_tokens = 4 * rng.randint(1, 8)
    return {
        "mode": "low_latency",
        "tokens": rng.randint(1, min(max_tokens, 16)),
        "max_tokens": max_tokens,
        "hidden": rng.choice(LOW_LATENCY_HIDDEN_SIZES),
        "experts": ep * rng.choice([6, 8]),
        "topk": rng.randint(1, 8),
        "dispatch_dtype": rng.choice(["bf16", "fp8"]),
        "return_recv_hook": True,
        "num_qps_per_rank": 8,
        "num_nvl_bytes": 0,
        "num_rdma_bytes": 256 * MIB,
    }


# The limits of normal mode's Config (csrc/config.hpp and deep_ep/buffer.py).


def with_chunks(rng: Random, chunks: Settings) -> Settings:
    """Returns these chunk options for one of the two phases."""
    phase = rng.choice(PHASES)
    return {f"{phase}.{name}": value for name, value in chunks.items()}


def even_sms(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_sms": base["num_sms"] - beyond}


def nvl_chunk_is_positive(rng: Random, base: Settings, beyond: bool) -> Settings:
    return with_chunks(rng, {rng.choice([NVL_SEND, NVL_RECV]): 0} if beyond else {NVL_SEND: 1})


def nvl_chunk_below_ring(rng: Random, base: Settings, beyond: bool) -> Settings:
    # Across nodes, combine has a tighter limit.
    phase, ring = rng.choice(PHASES if base["ep"] <= 8 else PHASES[:1]), rng.randint(64, 256)
    return {f"{phase}.{NVL_RECV}": ring, f"{phase}.{NVL_SEND}": ring - 1 + beyond}


def rdma_chunk_is_positive(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {f"dispatch.{rng.choice([RDMA_SEND, RDMA_RECV])}": 0} if beyond else {f"dispatch.{RDMA_SEND}": 1}


def rdma_chunk_within_half_ring(rng: Random, base: Settings, beyond: bool) -> Settings:
    ring = rng.randint(64, 128)
    return with_chunks(rng, {RDMA_RECV: ring, RDMA_SEND: rng.choice([ring // 2 + 1, ring]) if beyond else ring // 2})


def ranks_have_kernel(rng: Random, base: Settings, beyond: bool) -> Settings:
    """Without chunk options there is no default Config for this many ranks, and with them there is no kernel."""
    return rng.choice([{}, {NVL_SEND: 6, NVL_RECV: 256, RDMA_SEND: 6, RDMA_RECV: 128}])


# The limits of the Buffer's constructor (csrc/deep_ep.cpp).


def nvl_bytes_aligned(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_nvl_bytes": base["num_nvl_bytes"] + (rng.choice([16, 64]) if beyond else 128)}


def nvl_bytes_fit_int32_with_rdma(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_nvl_bytes": 2 * GIB, "num_rdma_bytes": 128 * beyond}


def nvl_bytes_below_32_gib(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_nvl_bytes": 32 * GIB}


def rdma_bytes_aligned_and_fit_int32(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_rdma_bytes": rng.choice([MIB + 64, 2 * GIB])}


def no_rdma_bytes_on_one_node(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_rdma_bytes": rng.choice([128, 2 * GIB - 128])}


# The limits of normal mode's calls (csrc/deep_ep.cpp, intranode.cu and internode.cu).


def token_multiple_of_16_bytes(rng: Random, base: Settings, beyond: bool) -> Settings:
    # The kernels also need two halves of 16-byte words, so the nearest size that runs is a multiple of 32 bytes.
    return {"dispatch_dtype": "bf16", "hidden": 16 * rng.randint(32, 256) + beyond * rng.choice([1, 4, 7])}


def ranks_divide_experts(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"experts": base["experts"] - beyond}


def local_experts_within_128(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"experts": base["ep"] * (128 + beyond)}


def local_experts_within_1024(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"experts": base["ep"] * 1025}


def topk_within_32(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"topk": 32 + beyond, "experts": 64}


def worst_tokens(rng: Random, base: Settings, beyond: bool) -> Settings:
    """This is the most that a rank can receive. Across nodes, the unused rows must fit combine's ring."""
    tokens = rng.randint(1, 4)
    return {"tokens": tokens, "num_worst_tokens": base["ep"] * tokens, "cached_handle": False}


def intranode_token_fits_tma(rng: Random, base: Settings, beyond: bool) -> Settings:
    if beyond:
        return {"dispatch_dtype": "bf16", "hidden": rng.choice([8192, 8168])}
    return rng.choice([{"dispatch_dtype": "bf16", "hidden": 8176}, {"dispatch_dtype": "fp8", "hidden": 8192}])


def payload_bytes(settings: Settings, phase: str) -> int:
    hidden, is_fp8 = settings["hidden"], phase == "dispatch" and settings["dispatch_dtype"] == "fp8"
    return hidden + 4 * (hidden // 128) if is_fp8 else 2 * hidden


def intranode_rings_fit_buffer(rng: Random, base: Settings, beyond: bool) -> Settings:
    """One phase has a ring of 256 slots and the other of 64. The buffer is the nearest aligned size on either side."""
    (phase, other), ep = rng.sample(PHASES, 2), base["ep"]
    num_rings, is_dispatch = base["num_sms"] // 2 * ep, phase == "dispatch"
    slot_bytes = payload_bytes(base, phase) + 4 + base["topk"] * (12 if is_dispatch else 4)
    needed_bytes = num_rings * 256 * slot_bytes + (4 * ep * ep + 16 * num_rings if is_dispatch else 8 * num_rings)
    return {f"{other}.{NVL_RECV}": 64, "num_nvl_bytes": round_up(needed_bytes, 128) - 128 * beyond}


def counts_fit_buffer(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_nvl_bytes": 0}


EXACT_FIT = {"num_sms": 8, "hidden": 7936, "topk": 8}


def internode_slot_bytes(settings: Settings, phase: str) -> int:
    return round_up(payload_bytes(settings, phase) + 8 + settings["topk"] * (8 if phase == "dispatch" else 4), 16)


def internode_nvl_bytes(settings: Settings, phase: str, ring: int) -> int:
    """Returns `get_nvl_clean_meta`'s size for two nodes."""
    return settings["num_sms"] // 2 * 8 * (ring * internode_slot_bytes(settings, phase) + 24)


def internode_rdma_bytes(settings: Settings, phase: str, ring: int) -> int:
    """Returns `get_rdma_clean_meta`'s size for two nodes."""
    return settings["num_sms"] // 2 * 4 * (ring * internode_slot_bytes(settings, phase) + 80)


def internode_exact_fit(rng: Random, base: Settings, beyond: bool) -> Settings:
    """Combine fills the NVLink buffer to its last byte, or needs 128 bytes more than the RDMA buffer has."""
    return EXACT_FIT | {f"combine.{NVL_RECV}": 320, f"combine.{RDMA_RECV}": 144 + 12 * beyond}


def largest_ring(
    used_bytes: Callable[[Settings, str, int], int], settings: Settings, phase: str, buffer_bytes: int, step: int
) -> int:
    empty_bytes = used_bytes(settings, phase, 0)
    return (buffer_bytes - empty_bytes) // (used_bytes(settings, phase, step) - empty_bytes) * step


def internode_nvl_rings_fit_buffer(rng: Random, base: Settings, beyond: bool) -> Settings:
    phase = rng.choice(PHASES)
    ring = largest_ring(internode_nvl_bytes, base, phase, base["num_nvl_bytes"], step=2)
    return {f"{phase}.{NVL_RECV}": ring + 2 * beyond}


def internode_rdma_rings_fit_buffer(rng: Random, base: Settings, beyond: bool) -> Settings:
    """Config rounds the ring up to whole chunks, so one more slot adds a chunk."""
    phase, chunk = rng.choice(PHASES), rng.randint(12, 32)
    ring = largest_ring(internode_rdma_bytes, base, phase, base["num_rdma_bytes"], step=chunk)
    return {f"{phase}.{RDMA_SEND}": chunk, f"{phase}.{RDMA_RECV}": ring + beyond}


def at_least_4_sms(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_sms": 2 if beyond else 4}


def nodes_divide_combine_ring(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {f"combine.{NVL_RECV}": 2 * rng.randint(64, 144) + beyond}


def combine_rdma_chunk_below_slots(rng: Random, base: Settings, beyond: bool) -> Settings:
    slots = rng.randint(48, 64)
    return {f"combine.{NVL_RECV}": 2 * slots, f"combine.{RDMA_SEND}": slots - 1 + beyond}


def combine_nvl_chunk_leaves_slots(rng: Random, base: Settings, beyond: bool) -> Settings:
    """A forwarder has 12 warps. Three assertions in a row refuse a chunk above, at and just below a node's slots."""
    slots = rng.randint(64, 144)
    chunk = slots + rng.choice([1, 0, -11]) if beyond else slots - 12
    return {f"combine.{NVL_RECV}": 2 * slots, f"combine.{NVL_SEND}": chunk}


def combine_rdma_chunk_covers_warps(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {f"combine.{RDMA_SEND}": 12 - beyond}


def qps_match_channels(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"num_sms": 6 if beyond else rng.choice([4, 8])}


def node_experts_within_512(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"experts": 1024 + 16 * beyond}


def internode_token_fits_tma(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"hidden": 7936 + 256 * beyond, "num_sms": 4}


def hidden_multiple_of_256(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"hidden": base["hidden"] + 128 * beyond}


# The limits of low-latency mode (deep_ep/buffer.py, csrc/deep_ep.cpp and internode_ll.cu).


def qp_depth_covers_max_tokens(rng: Random, base: Settings, beyond: bool) -> Settings:
    """The depth is 1024. With 2 ranks, 510 is the largest value that also makes a multiple of 4 slots."""
    within = 511 if base["ep"] % 4 == 0 else 510
    return {"max_tokens": 512 if beyond else within, "hidden": 2048, "experts": 8, "topk": rng.randint(1, 4)}


def tokens_within_max_tokens(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"tokens": base["max_tokens"] + beyond}


def hidden_has_kernel(rng: Random, base: Settings, beyond: bool) -> Settings:
    """Steps of 64, 128 and 512 reach the checks on multiples of 128, on FP8's scales and on the compiled sizes."""
    return {"hidden": rng.choice([4096, 5120, 7168]) + rng.choice([64, 128, 512])} if beyond else {}


def layout_fits_buffer(rng: Random, base: Settings, beyond: bool) -> Settings:
    hidden, experts, step = rng.choice([7168, 8192]), 32 if base["ep"] > 2 else 16, 1 if base["ep"] > 2 else 2
    bytes_per_token = 4 * experts * (2 * hidden + 4 * (hidden // 128))
    max_tokens = (base["num_rdma_bytes"] - 2 * round_up(4 * experts, 128)) // bytes_per_token // step * step
    return {"hidden": hidden, "experts": experts, "max_tokens": max_tokens + step * beyond}


def event_excludes_hook(rng: Random, base: Settings, beyond: bool) -> Settings:
    # Without the hook, all ranks' grids must fit on the GPU together.
    return {"async_finish": True, "return_recv_hook": beyond, "experts": 8, "tokens": rng.randint(1, 4)}


def slots_multiple_of_4(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"max_tokens": base["max_tokens"] + (1 if beyond else 2)}


def ue8m0_has_round_scale(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"use_ue8m0": True, "round_scale": not beyond} | ({} if beyond else {"dispatch_dtype": "fp8"})


def topk_within_11(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"topk": 11 + beyond}


def qps_cover_local_experts(rng: Random, base: Settings, beyond: bool) -> Settings:
    return {"experts": base["ep"] * (base["num_qps_per_rank"] + beyond)}


def many_experts(experts: int) -> Settings:
    return {"experts": experts, "hidden": 2048, "tokens": 2, "max_tokens": 2}


def experts_per_sm_within_32(rng: Random, base: Settings, beyond: bool) -> Settings:
    return many_experts(32 * H100_SMS + base["ep"])


def experts_per_sm_within_14(rng: Random, base: Settings, beyond: bool) -> Settings:
    return many_experts(14 * H100_SMS + base["ep"] * beyond) | {"num_qps_per_rank": 14 * H100_SMS // base["ep"] + 1}


@dataclass(frozen=True)
class Group:
    """Settings that share their rank processes."""

    ep: int
    base_settings: Callable[[Random, int], Settings]
    host_limits: tuple[Limit, ...] = ()
    """Each is drawn `num_within` times within it and once beyond it."""
    num_within: int = 2
    refused_only: tuple[Limit, ...] = ()
    """Each is drawn once beyond it, since just within it another limit refuses the setting, or nothing differs."""
    device_limits: tuple[Limit, ...] = ()
    """Each is drawn `num_within` times within it. One is drawn beyond it, last, since that ends the processes."""
    gpus_per_node: int | None = None


CONFIG = (
    even_sms,
    nvl_chunk_is_positive,
    nvl_chunk_below_ring,
    rdma_chunk_is_positive,
    *[rdma_chunk_within_half_ring] * 2,
)
INTRANODE = (*CONFIG, token_multiple_of_16_bytes, ranks_divide_experts, local_experts_within_128)
LOW_LATENCY = (
    qp_depth_covers_max_tokens,
    tokens_within_max_tokens,
    *[hidden_has_kernel] * 3,
    ranks_divide_experts,
    *[layout_fits_buffer, ue8m0_has_round_scale] * 2,
    event_excludes_hook,
    topk_within_11,
)
GROUPS = {
    "intranode-2": Group(
        2,
        normal_settings,
        (*INTRANODE, nvl_bytes_aligned, nvl_bytes_fit_int32_with_rdma, *[intranode_rings_fit_buffer] * 3),
        refused_only=(
            local_experts_within_1024,
            counts_fit_buffer,
            nvl_bytes_below_32_gib,
            rdma_bytes_aligned_and_fit_int32,
            no_rdma_bytes_on_one_node,
        ),
        device_limits=(intranode_token_fits_tma,),
    ),
    "intranode-3": Group(3, normal_settings, refused_only=(ranks_have_kernel,) * 4),
    "intranode-8": Group(8, normal_settings, (*INTRANODE, intranode_rings_fit_buffer), device_limits=(topk_within_32,)),
    "internode-16": Group(
        16,
        normal_settings,
        (
            *CONFIG,
            ranks_divide_experts,
            internode_exact_fit,
            *[internode_nvl_rings_fit_buffer, internode_rdma_rings_fit_buffer, combine_nvl_chunk_leaves_slots] * 2,
            at_least_4_sms,
            nodes_divide_combine_ring,
            combine_rdma_chunk_below_slots,
            combine_rdma_chunk_covers_warps,
        ),
        device_limits=(
            qps_match_channels,
            node_experts_within_512,
            topk_within_32,
            internode_token_fits_tma,
            hidden_multiple_of_256,
        ),
    ),
    "low-latency-2": Group(
        2,
        low_latency_settings,
        (*LOW_LATENCY, slots_multiple_of_4),
        refused_only=(experts_per_sm_within_32,),
        device_limits=(experts_per_sm_within_14,),
    ),
    "low-latency-2x2": Group(
        4, low_latency_settings, LOW_LATENCY, device_limits=(qps_cover_local_experts,), gpus_per_node=2
    ),
}


class Draw(NamedTuple):
    group: str
    limit: str
    beyond: bool
    settings: Settings


def buffer_arguments(draw: Draw) -> tuple[int, ...]:
    return tuple(draw.settings[name] for name in ("num_nvl_bytes", "num_rdma_bytes", "num_qps_per_rank"))


def draw_group(name: str, seed: int) -> list[Draw]:
    """Returns the group's settings, which do not depend on which other groups are drawn."""
    group, rng = GROUPS[name], Random(f"{name} {seed}")

    def draw(limit: Limit, beyond: bool) -> Draw:
        base = group.base_settings(rng, group.ep) | {"ep": group.ep}
        return Draw(name, limit.__name__, beyond, base | limit(rng, base, beyond))

    within = group.host_limits + group.device_limits
    if within and group.base_settings is normal_settings:
        within += (worst_tokens,)
    draws = [draw(limit, False) for limit in within for _ in range(group.num_within)]
    draws += [draw(limit, True) for limit in group.host_limits + group.refused_only]
    # Equal Buffer arguments are kept together, since a new Buffer for 16 ranks takes seconds.
    draws.sort(key=buffer_arguments)
    return draws + ([draw(rng.choice(group.device_limits), True)] if group.device_limits else [])
