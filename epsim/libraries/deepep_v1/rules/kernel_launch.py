"""The checks that fail when any of DeepEP V1's kernels is launched on this GPU."""

import re

from epsim._util.units_and_rounding import KIB
from epsim.libraries.deepep_v1.kernel_config import kernel_path, num_channels
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.rules.build import target_architectures
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared.deepep_errors import cuda_error, host_assert

rules = Rules[V1Job]("Any kernel launch", source="DeepEP dd758ca, csrc/kernels/legacy/")

_SHARED_MEMORY_BYTES = {"intranode": 196608, "internode": 221952, "low_latency": 205312, "pcie": 0}
"""The most shared memory that an SM90 build's kernels request. In low-latency mode, that is combine at hidden 7168."""


@rules.add(
    "built-for-wrong-arch",
    cuda_error,
    "named symbol not found",
    fix="Rebuild with TORCH_CUDA_ARCH_LIST set to this GPU's compute capability. Its default is 9.0.",
    source="DeepEP issue 224",
)
def check_build_targets_this_gpu(job: V1Job) -> str | None:
    """`TORCH_CUDA_ARCH_LIST` names an architecture whose code this GPU can run."""
    gpu = job.topology.gpu
    targets = re.findall(r"(\d{1,3})\.(\d)[af]?(\+PTX)?", target_architectures(job))
    # Machine code runs only within its major version, while PTX can be compiled for any later GPU.
    if not targets or any(
        int(major + minor) <= gpu.sm_version and (ptx or int(major) == gpu.sm_version // 10)
        for major, minor, ptx in targets
    ):
        return None
    return f"the build is for {target_architectures(job)}, and the {gpu.name} is {gpu.capability}"


@rules.add(
    "shared-memory-too-small",
    host_assert,
    "cudaFuncSetAttribute(...) == cudaSuccess",
    fix="Across nodes, use at most 56 SMs. On GPUs before Hopper, use nccl, or the Ampere build if they have NVLink.",
    inferred=True,
)
def check_kernels_fit_shared_memory(job: V1Job) -> str | None:
    """The kernels of an SM90 build fit the GPU's shared memory.

    They need up to 217 KiB, and across nodes also at least 8 KiB per channel.
    """
    gpu, needed_bytes = job.topology.gpu, _SHARED_MEMORY_BYTES[kernel_path(job)]
    if kernel_path(job) == "internode":
        needed_bytes = max(needed_bytes, 8 * KIB * num_channels(job))
    if not job.features.built_with_sm90 or needed_bytes <= gpu.shared_memory_kib * KIB:
        return None
    return (
        f"a block asks for up to {needed_bytes} bytes of shared memory, and the {gpu.name} has"
        f" {gpu.shared_memory_kib} KiB"
    )


@rules.add(
    "unsupported-dtype",
    verbatim,
    "",
    fix="Dispatch FP8 or BF16. For NVFP4, use low-latency mode of SGLang's wheel"
    " (stack.features.sglang_wheel), or trtllm.",
    source="DeepEP dd758ca and the wheel sgl-deep-ep 0.1.2.post1, buffers/legacy.py",
)
def check_nvfp4_has_a_kernel(job: V1Job) -> str | None:
    """`dispatch_dtype` is BF16 or FP8. In low-latency mode, SGLang's wheel also has NVFP4."""
    if job.workload.dispatch_dtype != "nvfp4":
        return None
    if not job.features.sglang_wheel:
        return f"{job.stack.library} has no NVFP4 dispatch"
    return None if kernel_path(job) == "low_latency" else "SGLang's wheel dispatches NVFP4 only in low-latency mode"


@rules.add(
    "fp8-in-ampere-build",
    verbatim,
    "",
    fix="Dispatch BF16.",
    source="DeepEP b8d90fb",
)
def check_fp8_has_sm90_build(job: V1Job) -> str | None:
    """FP8 is dispatched only by an SM90 build."""
    missing = job.workload.dispatch_dtype == "fp8" and not job.features.built_with_sm90
    return "a build with DISABLE_SM90_FEATURES=1 has no FP8" if missing else None
