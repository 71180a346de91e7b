"""The checks that DeepEP V2 makes when it is imported, and in the `ElasticBuffer` constructor."""

from packaging.version import Version

from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.buffer_sizes import ALIGNMENT_BYTES, buffer_bytes
from epsim.libraries.deepep_v2.defaults import NCCL_FOR_2_5
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.deepep_v2.rules import gin_backend
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import gpu_rules, nvlink_rules
from epsim.libraries.shared.deepep_errors import host_assert, nccl_error, python_assert

rules = Rules[V2Job]("Import and buffer", source="DeepEP dd758ca, csrc/elastic/buffer.hpp and backend/nccl.cu")

_README = "DeepEP dd758ca, README.md"
_WHEEL_2_5 = "sgl-deep-ep-v25 0.1.0rc0"

rules.add_shared(gpu_rules.check_gpu_has_sm90, source=_README)
rules.add_shared(gpu_rules.check_gpu_is_for_data_centres)
rules.add_shared(gpu_rules.check_nccl_ranks_have_own_gpus)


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


@rules.add(
    "nccl-too-old",
    verbatim,
    "DeepEP 2.5 needs NCCL 2.32.3 or newer, but",
    fix="Install NCCL 2.32.3 or later.",
    source=f"{_WHEEL_2_5}, prerequisites.py",
    versions=">=2.5",
)
def check_nccl_suits_2_5(job: V2Job) -> str | None:
    """For dispatch and combine, NCCL is 2.32.3 or later."""
    is_too_old = job.workload.mode != "engram" and job.stack.nccl < NCCL_FOR_2_5
    return f"DeepEP 2.5 cannot be imported with NCCL {job.stack.nccl}" if is_too_old else None


@rules.add(
    "nvcc-too-old",
    verbatim,
    "DeepEP 2.5 needs nvcc 13.1 or newer within CUDA 13",
    fix="Install CUDA 13.1 or later on every host, or point EP_JIT_NVCC_COMPILER at it.",
    source=f"{_WHEEL_2_5}, prerequisites.py",
    versions=">=2.5",
)
def check_nvcc_suits_2_5(job: V2Job) -> str | None:
    """nvcc is 13.1 or later."""
    return _old_nvcc_problem(job, Version("13.1"))


def _old_nvcc_problem(job: V2Job, oldest: Version) -> str | None:
    nvcc = job.features.nvcc_version
    return f"the kernels are compiled at run time, by nvcc {nvcc}" if nvcc and Version(nvcc) < oldest else None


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


rules.extend(gin_backend.rules)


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


gpu_rules.add_memory_rule(
    rules, lambda job, text: nccl_error(job, f"1 (Cuda failure 2 '{text}')"), buffer_bytes, _expert_rows
)


@rules.add("too-many-ranks", host_assert, "num_ranks <= kNumMaxRanks", fix="Use at most 1024 ranks.")
def check_ep_is_at_most_1024(job: V2Job) -> str | None:
    """`ep` is at most 1024."""
    return f"the workspace has room for 1024 ranks, and not {job.workload.ep}" if job.workload.ep > 1024 else None


@rules.add(
    "too-many-qps",
    host_assert,
    "num_allocated_qps > 0 and num_allocated_qps <= kNumMaxQPs",
    fix="Allocate at most 1024 QPs.",
    source=f"{_WHEEL_2_5}, csrc/kernels/comm/context.cpp",
    versions=">=2.5",
)
def check_qps_are_at_most_1024(job: V2Job) -> str | None:
    """`num_allocated_qps` is at most 1024."""
    count = job.options.num_allocated_qps
    return f"num_allocated_qps is {count}" if count > 1024 else None


@rules.add(
    "nvcc-too-old",
    host_assert,
    '... "NVCC version should be >= 12.3"',
    fix="Install CUDA 12.3 or later on every host, or point EP_JIT_NVCC_COMPILER at it.",
    source=_README,
    versions="<2.5",
)
def check_nvcc_is_recent_enough(job: V2Job) -> str | None:
    """nvcc is 12.3 or later."""
    return _old_nvcc_problem(job, Version("12.3"))
