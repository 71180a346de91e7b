"""Checks on normal mode's `Config` and size hints, and those that all its kernels make."""

from epsim.libraries.deepep_v1.config import NODE_RANKS, PHASES, default_configs, requested_chunks, stated_chunks
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules
from epsim.libraries.shared.deepep_errors import cuda, device, host, python


def _is_normal(job: V1Job) -> bool:
    return job.workload.mode == "normal"


rules = Rules[V1Job](
    "Normal mode: config and size hints", source="DeepEP dd758ca, csrc/legacy/config.hpp", applies=_is_normal
)
arguments = Rules[V1Job]("Normal mode: every path", source="DeepEP dd758ca, csrc/legacy/buffer.hpp", applies=_is_normal)


_HINT_ERROR = 'false and "NVSHMEM is disable during compilation"'
_HINT_FIX = "Call get_rdma_buffer_size_hint in a try block, pass num_rdma_bytes = 0 without it, or build with NVSHMEM."


@rules.add("odd-sm-count", python, "The SM count must be even", fix="Use an even num_sms.")
def _(job: V1Job) -> str | None:
    """`num_sms` is even."""
    return f"{job.options.num_sms} SMs do not make channels of two" if job.options.num_sms % 2 else None


@rules.add(
    "no-default-config",
    python,
    "Unsupported number of EP ranks",
    fix="Choose one of those, or give the chunk options yourself.",
    source="DeepEP dd758ca, deep_ep/buffers/legacy.py",
)
def _(job: V1Job) -> str | None:
    """Without chunk options, `ep` is 2, 4, 8, 16, 24, 32, 64, 128, 144 or 160; 2.1.0 adds 48 and 96."""
    known, ep = sorted(default_configs(job)), job.workload.ep
    if ep in known or all(stated_chunks(job, phase) for phase in PHASES):
        return None
    return f"there are default configs for {common_rules.listed(known)} ranks, and not for {ep}"


@rules.add(
    "nvl-chunk-exceeds-ring",
    host,
    "num_max_nvl_chunked_send_tokens < num_max_nvl_chunked_recv_tokens",
    fix="Make the NVLink chunk at least 1 token, and smaller than its ring.",
)
def _(job: V1Job) -> str | None:
    """An NVLink chunk is above 0 and smaller than its ring."""
    for phase in PHASES:
        asked = requested_chunks(job, phase)
        if not 0 < asked.nvl_send < asked.nvl_recv:
            return f"{phase} has NVLink chunks of {asked.nvl_send} tokens in a ring of {asked.nvl_recv}"
    return None


@rules.add(
    "rdma-chunk-exceeds-half-ring",
    host,
    "num_max_rdma_chunked_send_tokens <= num_max_rdma_chunked_recv_tokens / 2",
    fix="Make the RDMA chunk at least 1 token, and at most half its ring, since credits return a chunk late.",
)
def _(job: V1Job) -> str | None:
    """An RDMA chunk is above 0 and at most half its ring."""
    for phase in PHASES:
        asked = requested_chunks(job, phase)
        if not 0 < asked.rdma_send <= asked.rdma_recv // 2:
            return f"{phase} has RDMA chunks of {asked.rdma_send} tokens in a ring of {asked.rdma_recv}"
    return None


@rules.add(
    "caller-refuses-internode",
    verbatim,
    "RuntimeError: DeepEP was compiled without NVSHMEM support",
    fix="Keep ep to one node of 8, or use nccl.",
    source="NeMo Automodel PR 1275",
)
def _(job: V1Job) -> str | None:
    """A caller that checks `is_sm90_compiled()` has at most 8 ranks on an Ampere build."""
    refused = job.features.caller_checks_sm90 and not job.features.built_with_sm90 and job.workload.ep > NODE_RANKS
    return f"{job.workload.ep} ranks need RDMA, which an Ampere build lacks" if refused else None


def _hint_throws(job: V1Job) -> bool:
    return not (job.features.built_with_nvshmem or "num_rdma_bytes" in job.stated.stack.options)


@rules.add(
    "rdma-hint-without-nvshmem",
    host,
    _HINT_ERROR,
    fix=f"{_HINT_FIX} For an Ampere build, testing is_sm90_compiled() is enough (features.caller_checks_sm90).",
    source="DeepEP v1.2.1, csrc/config.hpp; NeMo Automodel PR 1275",
    versions="<2",
)
def _(job: V1Job) -> str | None:
    """Without NVSHMEM, the caller does not ask for the RDMA size hint."""
    throws = _hint_throws(job) and not job.features.caller_checks_sm90
    return "in a build without NVSHMEM the RDMA size hint throws, even for ranks of one node" if throws else None


@rules.add(
    "sm90-check-misses-build",
    host,
    _HINT_ERROR,
    fix=_HINT_FIX,
    source="NeMo Automodel 037d6c9, fused_a2a.py",
    versions="<2",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """If the caller takes `is_sm90_compiled()` to mean NVSHMEM, an SM90 build has it."""
    if not (_hint_throws(job) and job.features.caller_checks_sm90 and job.features.built_with_sm90):
        return None
    return "is_sm90_compiled() is true, so the caller asks for the RDMA size hint, which throws without NVSHMEM"


@arguments.add(
    "token-not-multiple-of-16-bytes",
    host,
    "(x.size(1) * x.element_size()) % sizeof(int4) == 0",
    fix="Pad the hidden size.",
)
def _(job: V1Job) -> str | None:
    """A token's values take a multiple of 16 bytes."""
    size = job.workload.hidden_bytes
    return f"a token has {size} bytes, which is no multiple of 16" if size % 16 else None


arguments.adopt(common_rules.experts_divide, host, "num_tokens_per_expert->size(0) % num_ranks == 0")


@arguments.add(
    "too-many-local-experts",
    host,
    "num_tokens_per_expert->size(0) / num_ranks <= NUM_MAX_LOCAL_EXPERTS",
    fix="Raise ep.",
)
def _(job: V1Job) -> str | None:
    """A rank has at most 1024 experts."""
    count = job.workload.local_experts
    return f"{count} experts on a rank are above the limit of 1024" if count > 1024 else None


arguments.adopt(common_rules.sms_exist, cuda, "too many blocks in cooperative launch", inferred=True)
arguments.adopt(common_rules.topk_fits_a_warp, device, "num_topk <= 32")
