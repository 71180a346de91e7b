"""The lines that any release of DeepEP V1 prints in its low-latency, intranode and internode test scripts."""

from epsim.libraries.benchmark_format import FLOAT, INT, BenchmarkFormat, InconsistentResultError, ParsedResult
from epsim.libraries.deepep_v1.benchmark_scripts import INTERNODE, INTRANODE, LOW_LATENCY
from epsim.libraries.deepep_v1.normal_intranode_work import tuned_chunk_options

_RANK = rf"\[rank {INT}\] "
_ROUND_TRIP = (
    rf"{_RANK}Dispatch \+ combine bandwidth: {FLOAT} GB/s, avg_t={FLOAT} us, min_t={FLOAT} us, max_t={FLOAT} us"
)
_KERNEL = rf"bandwidth: {FLOAT} GB/s, avg_t={FLOAT} us"
_SEND_RECV = rf"send/recv time: (?:{FLOAT} = )?{FLOAT}(?: \+ {FLOAT})? us"
_BEST_CONFIG = (
    rf"\[tuning\] Best (dispatch|combine)(?: \((FP8|BF16)\))?: SMs {INT}, NVL chunk (\w+)(?:, RDMA chunk (\w+))?[:,] "
    rf"(?:{FLOAT} \+ {FLOAT} us, |transmit: {FLOAT} us, notify: {FLOAT} us, BW: )?"
    rf"(?:{FLOAT} GB/s \(RDMA\), )?{FLOAT} GB/s \(NVL\)(?:, t: {FLOAT} us|(?!,))"
)


def _parse_round_trip(rank: str, gbytes_s: str, mean_us: str, min_us: str, max_us: str) -> list[ParsedResult]:
    if not float(min_us) <= float(mean_us) <= float(max_us):
        raise InconsistentResultError("avg_t is not between min_t and max_t")
    return [ParsedResult(LOW_LATENCY, "round_trip", rank, {"time_us": mean_us, "gbytes_s": gbytes_s})]


def _parse_kernel_times(rank: str, *groups: str) -> list[ParsedResult]:
    return [
        ParsedResult(LOW_LATENCY, phase, rank, {"kernel_us": kernel_us, "gbytes_s": gbytes_s})
        for phase, (gbytes_s, kernel_us) in (("dispatch", groups[:2]), ("combine", groups[2:]))
    ]


def _parse_send_recv_times(rank: str, *groups: str | None) -> list[ParsedResult]:
    results = []
    for phase, (_, first_us, second_us) in (("dispatch", groups[:3]), ("combine", groups[3:])):
        times = {"send_us": first_us, "recv_us": second_us} if second_us else {"send_and_recv_us": first_us}
        results.append(ParsedResult(LOW_LATENCY, phase, rank, times))
    return results


def _parse_best_config(phase: str, dtype: str | None, sms: str, *groups: str | None) -> list[ParsedResult]:
    nvl_chunk, rdma_chunk, notify_us, kernel_us, old_kernel_us, old_notify_us, rdma_rate, nvl_rate, call_us = groups
    if not float(nvl_rate or 0) or (rdma_chunk and not float(rdma_rate or 0)):
        raise InconsistentResultError("a bandwidth is missing or zero")
    metrics = {
        "time_us": call_us,
        "kernel_us": kernel_us or old_kernel_us,
        "notify_us": notify_us or old_notify_us,
        "rdma_gbytes_s": rdma_rate,
        "nvl_gbytes_s": nvl_rate,
        # A chunk size may be printed as "default".
        "nvl_chunk": nvl_chunk if nvl_chunk and nvl_chunk.isdecimal() else None,
        "rdma_chunk": rdma_chunk if rdma_chunk and rdma_chunk.isdecimal() else None,
    }
    script = INTERNODE if rdma_rate else INTRANODE
    return [ParsedResult(script, phase, None, metrics, dtype=(dtype or "").lower(), settings={"sms": int(sms)})]


BENCHMARK_FORMAT = BenchmarkFormat(
    keywords=("[rank 0] Dispatch", "[tuning] Best", "[layout]", "[config]", "Allocating buffer"),
    results={
        _ROUND_TRIP: _parse_round_trip,
        rf"{_RANK}Dispatch {_KERNEL} \| Combine {_KERNEL}": _parse_kernel_times,
        rf"{_RANK}Dispatch {_SEND_RECV} \| Combine {_SEND_RECV}": _parse_send_recv_times,
        _BEST_CONFIG: _parse_best_config,
    },
    result_start=r"\[rank \d+\]\s+Dispatch|\[tuning\]\s+Best",
    settings=(
        r"\[config\] num_tokens=<tokens>, hidden=<hidden>, (?:num_topk_groups=<topk_groups>, )?num_topk=<topk>",
        r"Allocating buffer size: <buffer_mb>(?:\.\d+)? MB",
    ),
    bandwidth_units={"gbytes_s": "GB/s", "rdma_gbytes_s": "GB/s (RDMA)", "nvl_gbytes_s": "GB/s (NVL)"},
    layout_ms_line=rf"\[layout\] Kernel performance: {FLOAT} ms",
    option_columns={
        "ll_uses_nvlink": "allow_nvlink_for_low_latency_mode",
        "nvl_chunk_tokens": "num_max_nvl_chunked_send_tokens",
        "nvl_ring_tokens": "num_max_nvl_chunked_recv_tokens",
    },
    tuned_options=tuned_chunk_options,
    slowdown_fixes={
        "shared-nic": "Give each process its own NVSHMEM_HCA_LIST, and unset NVSHMEM_ENABLE_NIC_PE_MAPPING."
    },
)
