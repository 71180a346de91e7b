"""The checks that DeepEP V2 makes when it is imported, and in the `ElasticBuffer` constructor."""

from packaging.version import Version

from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.buffer_sizes import ALIGNMENT_BYTES, buffer_bytes
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nvlink_rules
from epsim.libraries.shared.deepep_errors import cuda_driver_error, host_assert, python_assert

rules = Rules[V2Job]("Import and buffer", source="DeepEP dd758ca, csrc/elastic/buffer.hpp and backend/nccl.cu")

_README = "DeepEP dd758ca, README.md"
_NO_GIN = '... != NCCL_GIN_TYPE_NONE and "NCCL GIN is unavailable. ..."'
_GIN_TYPES = ("", "-1", "3")
"""The values of `NCCL_GIN_TYPE` that allow any backend, or select GDAKI."""

rules.add_shared(gpu_rules.check_gpu_has_sm90, source=_README)


@rules.add(
    "nccl-too-old",
    verbatim,
    "",
    fix="Install NCCL 2.30.4 or later. torch up to 2.13 pins an older one, so override its pin.",
    source=_README,
)
def check_nccl_is_recent_enough(job: V2Job) -> str | None:
    """NCCL is 2.30.4 or later."""
    oldest = min(job.stack.nccl, _compiled_nccl_version(job))
    return f"V2 does not build against NCCL {oldest}" if oldest < Version("2.30.4") else None


@rules.add("torch-too-old", verbatim, "", fix="Install torch 2.10 or later.", source=_README, severity="warning")
def check_torch_is_recent_enough(job: V2Job) -> str | None:
    """torch is 2.10 or later."""
    torch = job.stated.stack.torch
    return f"V2 asks for torch 2.10, and this is {torch}" if torch and Version(torch).release < (2, 10) else None


rules.add_shared(nvlink_rules.check_pcie_gpus_are_at_most_2, python_assert)
rules.add_shared(nvlink_rules.check_pcie_pair_is_bridged, python_assert)
rules.add_shared(nvlink_rules.check_nccl_has_imex_channel)


@rules.add(
    "buffer-not-aligned",
    host_assert,
    "num_buffer_bytes > 0 and num_buffer_bytes % symmetric::kNumAlignmentBytes == 0",
    fix="Take num_bytes from get_buffer_size_hint.",
)
def check_buffer_is_multiple_of_2_mib(job: V2Job) -> str | None:
    """`num_bytes` is above 0 and a multiple of 2 MiB."""
    size_bytes = job.options.num_bytes
    return (
        None
        if size_bytes and size_bytes % ALIGNMENT_BYTES == 0
        else f"num_bytes is {size_bytes}, no positive multiple of 2 MiB"
    )


def _uses_gin(job: V2Job) -> bool:
    """Returns whether the job sends anything by RDMA."""
    return job.workload.mode == "engram" or kernel_config.domain_size(job) < job.workload.ep


def _requires_gin(job: V2Job) -> bool:
    """Returns whether DeepEP asserts that GIN is available, which it does even if nothing is sent by RDMA."""
    skipped = job.stack.env_flag("EP_DISABLE_GIN") and job.features.honours_disable_gin
    return not skipped and (job.workload.ep > 1 or _uses_gin(job))


@rules.add(
    "gin-unavailable",
    host_assert,
    _NO_GIN,
    fix="Give every rank an RDMA NIC on one network. In one NVLink domain, set EP_DISABLE_GIN=1 instead, with DeepEP"
    " 5616959 or later (features.honours_disable_gin).",
    source="DeepEP dd758ca, backend/nccl.cu; issue 629",
)
def check_gin_is_available(job: V2Job) -> str | None:
    """GIN is available, even on one node, unless `EP_DISABLE_GIN=1`."""
    if not _requires_gin(job):
        return None
    # In hybrid mode, a rank uses RDMA only with the ranks on its own rail.
    num_rails = kernel_config.domain_size(job) if job.options.allow_hybrid_mode else 1
    if not all(job.topology.nics) or connectivity.first_disconnected_rail_pair(job, num_rails):
        return "GIN needs RDMA NICs on one network (in hybrid mode, one for each rail), even for ranks of one node"
    return None if connectivity.has_gpudirect_nics(job) else "GIN needs GPUDirect RDMA: DMA-BUF or a peer-memory module"


@rules.add(
    "nccl-turns-gin-off",
    host_assert,
    _NO_GIN,
    fix="Unset NCCL_GIN_ENABLE and NCCL_IB_DISABLE. In one NVLink domain, you can set EP_DISABLE_GIN=1 instead.",
    source="NCCL 2.30.7's parameters",
    inferred=True,
)
def check_nccl_leaves_gin_enabled(job: V2Job) -> str | None:
    """Where GIN must be available, neither `NCCL_GIN_ENABLE=0` nor `NCCL_IB_DISABLE=1` is set."""
    if not _requires_gin(job):
        return None
    if not job.stack.env_flag("NCCL_GIN_ENABLE", default=True):
        return "NCCL_GIN_ENABLE=0 turns GIN off"
    return "NCCL_IB_DISABLE=1 takes GIN away with InfiniBand" if job.stack.env_flag("NCCL_IB_DISABLE") else None


@rules.add(
    "gin-disabled",
    verbatim,
    "",
    fix="Unset EP_DISABLE_GIN, or keep to dispatch and combine in one NVLink domain.",
    inferred=True,
)
def check_gin_is_enabled_for_rdma(job: V2Job) -> str | None:
    """`EP_DISABLE_GIN` is set only where nothing goes by RDMA."""
    conflicts = job.stack.env_flag("EP_DISABLE_GIN") and _uses_gin(job)
    return "this job sends by RDMA, and EP_DISABLE_GIN=1 leaves it no QPs" if conflicts else None


@rules.add(
    "gin-backend-not-gdaki",
    verbatim,
    "",
    fix="Leave NCCL_GIN_TYPE unset, or set it to 3.",
    source="DeepEP dd758ca, common/comm.cuh",
    severity="warning",
    inferred=True,
)
def check_gin_backend_is_gdaki(job: V2Job) -> str | None:
    """`NCCL_GIN_TYPE` allows the GDAKI backend."""
    other_backend = _uses_gin(job) and job.stack.env.get("NCCL_GIN_TYPE", "") not in _GIN_TYPES
    return "DeepEP's barrier reads GDAKI's structures, and only that backend is modelled" if other_backend else None


@rules.add(
    "nccl-build-runtime-mismatch",
    host_assert,
    '... "Prior to NCCL 2.31, NCCL compile-time and runtime versions must be the same. ..."',
    fix="Rebuild DeepEP against the NCCL that is loaded, or against 2.31 or later.",
)
def check_nccl_matches_build(job: V2Job) -> str | None:
    """A build against an NCCL older than 2.31 runs with exactly that NCCL version."""
    built, loaded = _compiled_nccl_version(job), job.stack.nccl
    return (
        f"built against NCCL {built}, and {loaded} is loaded" if loaded != built and built < Version("2.31") else None
    )


def _compiled_nccl_version(job: V2Job) -> Version:
    """Returns the NCCL version that DeepEP was compiled against."""
    return Version(job.features.built_with_nccl) if job.features.built_with_nccl else job.stack.nccl


rules.add_shared(
    nvlink_rules.make_equal_domains_rule(kernel_config.nvlink_teams), host_assert, "num_ranks % num_nvl_ranks == 0 ..."
)


@rules.add(
    "windows-disabled",
    verbatim,
    "",
    fix="Unset NCCL_CUMEM_ENABLE and NCCL_WIN_ENABLE.",
    source="NCCL 2.30.7's parameters",
    inferred=True,
)
def check_nccl_windows_are_enabled(job: V2Job) -> str | None:
    """Neither `NCCL_CUMEM_ENABLE` nor `NCCL_WIN_ENABLE` is 0."""
    disabled = [name for name in ("NCCL_CUMEM_ENABLE", "NCCL_WIN_ENABLE") if not job.stack.env_flag(name, default=True)]
    return f"{disabled[0]}=0 takes away the symmetric window that holds the buffer" if disabled else None


def _expert_rows(job: V2Job) -> int:
    return job.workload.tokens * job.workload.topk if job.options.do_expand else gpu_rules.mean_received_tokens(job)


rules.add_shared(gpu_rules.make_memory_rule(buffer_bytes, _expert_rows), cuda_driver_error)


@rules.add("too-many-ranks", host_assert, "num_ranks <= kNumMaxRanks", fix="Use at most 1024 ranks.")
def check_ep_is_at_most_1024(job: V2Job) -> str | None:
    """`ep` is at most 1024."""
    return f"the workspace has room for 1024 ranks, and not {job.workload.ep}" if job.workload.ep > 1024 else None


@rules.add(
    "nvcc-too-old",
    host_assert,
    '... "NVCC version should be >= 12.3"',
    fix="Install CUDA 12.3 or later on every host, or point EP_JIT_NVCC_COMPILER at it.",
    source=_README,
)
def check_nvcc_is_recent_enough(job: V2Job) -> str | None:
    """nvcc is 12.3 or later."""
    nvcc = job.features.nvcc_version
    return f"the kernels are compiled at run time, by nvcc {nvcc}" if nvcc and Version(nvcc) < Version("12.3") else None
