"""The checks on normal mode's `Config` and buffer size hints."""

from collections.abc import Callable

from epsim.libraries.deepep_v1.kernel_config import (
    PHASES,
    RANKS_PER_NODE,
    default_configs,
    requested_chunks,
    stated_chunks,
)
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.rule import Rules, join_numbers, verbatim
from epsim.libraries.shared.deepep_errors import host_assert, python_assert


def is_normal_mode(job: V1Job) -> bool:
    return job.workload.mode == "normal"


rules = Rules[V1Job](
    "Normal mode: config and size hints", source="DeepEP dd758ca, csrc/legacy/config.hpp", applies=is_normal_mode
)


_NVL_CHUNK_FIX = "Make the NVLink chunk at least 1 token, and smaller than its ring buffer."
_RDMA_CHUNK_FIX = (
    "Make the RDMA chunk at least 1 token, and at most half its ring buffer, since credits return a chunk late."
)
_HINT_ERROR = 'false and "NVSHMEM is disable during compilation"'
_HINT_FIX = (
    "Call get_rdma_buffer_size_hint in a try block, or skip it and pass num_rdma_bytes = 0, or build with NVSHMEM."
)


@rules.add("odd-sm-count", python_assert, "The SM count must be even", fix="Use an even num_sms.")
def check_num_sms_is_even(job: V1Job) -> str | None:
    """`num_sms` is even."""
    return f"{job.options.num_sms} SMs do not make channels of two" if job.options.num_sms % 2 else None


@rules.add(
    "no-default-config",
    python_assert,
    "Unsupported number of EP ranks: ...",
    fix="Choose an ep that has a default config, or set the chunk options yourself.",
    source="DeepEP dd758ca, deep_ep/buffers/legacy.py",
)
def check_ep_has_default_config(job: V1Job) -> str | None:
    """Unless chunk options are given, `ep` is 2, 4, 8, 16, 24, 32, 64, 128, 144 or 160. 2.1.0 adds 48 and 96."""
    ep_sizes, ep = sorted(default_configs(job)), job.workload.ep
    if ep in ep_sizes or all(stated_chunks(job, phase) for phase in PHASES):
        return None
    return f"there are default configs for {join_numbers(ep_sizes)} ranks, and not for {ep}"


def _chunk_problem(job: V1Job, link: str, is_broken: Callable[[int, int], bool]) -> str | None:
    """Returns a message for the first phase in which `is_broken(chunk, ring)` is true on this kind of link."""
    for phase in PHASES:
        config = requested_chunks(job, phase)
        chunk, ring = (config.rdma_send, config.rdma_recv) if link == "RDMA" else (config.nvl_send, config.nvl_recv)
        if is_broken(chunk, ring):
            return f"{phase} has {link} chunks of {chunk} tokens in a ring of {ring}"
    return None


@rules.add(
    "nvl-chunk-exceeds-ring",
    host_assert,
    "num_max_nvl_chunked_send_tokens > 0 and num_max_nvl_chunked_recv_tokens > 0",
    fix=_NVL_CHUNK_FIX,
)
def check_nvl_chunk_is_not_empty(job: V1Job) -> str | None:
    """An NVLink chunk and its ring buffer have at least 1 token."""
    return _chunk_problem(job, "NVLink", lambda chunk, ring: 0 in (chunk, ring))


@rules.add(
    "nvl-chunk-exceeds-ring",
    host_assert,
    "num_max_nvl_chunked_send_tokens < num_max_nvl_chunked_recv_tokens",
    fix=_NVL_CHUNK_FIX,
)
def check_nvl_chunk_fits_ring(job: V1Job) -> str | None:
    """An NVLink chunk is smaller than its ring buffer."""
    return _chunk_problem(job, "NVLink", lambda chunk, ring: 0 < ring <= chunk)


@rules.add(
    "rdma-chunk-exceeds-half-ring",
    host_assert,
    "num_max_rdma_chunked_send_tokens > 0 and num_max_rdma_chunked_recv_tokens > 0",
    fix=_RDMA_CHUNK_FIX,
)
def check_rdma_chunk_is_not_empty(job: V1Job) -> str | None:
    """An RDMA chunk and its ring buffer have at least 1 token."""
    return _chunk_problem(job, "RDMA", lambda chunk, ring: 0 in (chunk, ring))


@rules.add(
    "rdma-chunk-exceeds-half-ring",
    host_assert,
    "num_max_rdma_chunked_send_tokens < num_max_rdma_chunked_recv_tokens",
    fix=_RDMA_CHUNK_FIX,
)
def check_rdma_chunk_fits_ring(job: V1Job) -> str | None:
    """An RDMA chunk is smaller than its ring buffer."""
    return _chunk_problem(job, "RDMA", lambda chunk, ring: 0 < ring <= chunk)


@rules.add(
    "rdma-chunk-exceeds-half-ring",
    host_assert,
    "num_max_rdma_chunked_send_tokens <= num_max_rdma_chunked_recv_tokens / 2",
    fix=_RDMA_CHUNK_FIX,
)
def check_rdma_chunk_fits_half_ring(job: V1Job) -> str | None:
    """An RDMA chunk is at most half of its ring buffer."""
    return _chunk_problem(job, "RDMA", lambda chunk, ring: ring // 2 < chunk < ring)


@rules.add(
    "caller-refuses-internode",
    verbatim,
    "RuntimeError: DeepEP was compiled without NVSHMEM support",
    fix="Keep ep to one node of 8, or use nccl.",
    source="NeMo Automodel PR 1275",
)
def check_ampere_build_stays_in_one_node(job: V1Job) -> str | None:
    """On an Ampere build, a caller that checks `is_sm90_compiled()` uses at most 8 ranks."""
    refused = job.features.caller_checks_sm90 and not job.features.built_with_sm90 and job.workload.ep > RANKS_PER_NODE
    return f"{job.workload.ep} ranks need RDMA, which an Ampere build lacks" if refused else None


def _hint_throws(job: V1Job) -> bool:
    """Returns whether the caller would need the RDMA size hint from a build in which it throws."""
    return not (job.features.built_with_nvshmem or "num_rdma_bytes" in job.stated.stack.options)


@rules.add(
    "rdma-hint-without-nvshmem",
    host_assert,
    _HINT_ERROR,
    fix=f"{_HINT_FIX} For an Ampere build, testing is_sm90_compiled() is enough (stack.features.caller_checks_sm90).",
    source="DeepEP v1.2.1, csrc/config.hpp; NeMo Automodel PR 1275",
    versions="<2",
)
def check_rdma_hint_is_skipped_without_nvshmem(job: V1Job) -> str | None:
    """In a build without NVSHMEM, the caller does not ask for the RDMA size hint."""
    throws = _hint_throws(job) and not job.features.caller_checks_sm90
    return "in a build without NVSHMEM the RDMA size hint throws, even for ranks of one node" if throws else None


@rules.add(
    "sm90-check-misses-build",
    host_assert,
    _HINT_ERROR,
    fix=_HINT_FIX,
    source="NeMo Automodel 037d6c9, fused_a2a.py",
    versions="<2",
    inferred=True,
)
def check_sm90_build_implies_nvshmem(job: V1Job) -> str | None:
    """If the caller assumes that `is_sm90_compiled()` implies NVSHMEM, an SM90 build does have NVSHMEM."""
    if not (_hint_throws(job) and job.features.caller_checks_sm90 and job.features.built_with_sm90):
        return None
    return "is_sm90_compiled() is true, so the caller asks for the RDMA size hint, which throws without NVSHMEM"
