"""What stops DeepEP from compiling, and its kernels from loading on this GPU."""

import re

from packaging.version import Version

from epsim._util.sizes import KIB
from epsim.libraries.deepep_v1.config import num_channels, path
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules
from epsim.libraries.shared.deepep_errors import cuda, host, python

rules = Rules[V1Job]("Build", source="DeepEP v1.2.1 and dd758ca, setup.py")
launch = Rules[V1Job]("Any kernel launch", source="DeepEP dd758ca, csrc/kernels/legacy/")

_SHARED_MEMORY_BYTES = {"intranode": 196608, "internode": 221952, "low_latency": 205312, "pcie": 0}
"""The most that an SM90 build's kernels ask for. Low latency's is that of combine at hidden size 7168."""


@rules.add(
    "no-ampere-build",
    python,
    "Not implemented",
    fix="Use version 1.2.1, the last with the Ampere build, or nccl.",
    versions=">=2",
)
def _(job: V1Job) -> str | None:
    """The build has the SM90 features."""
    return None if job.features.built_with_sm90 else f"{job.stack.version} refuses DISABLE_SM90_FEATURES=1"


@rules.add("nvshmem-required", verbatim, "", fix="Install NVSHMEM, or use version 1.2.1.", versions=">=2")
def _(job: V1Job) -> str | None:
    """The build has NVSHMEM."""
    return None if job.features.built_with_nvshmem else f"{job.stack.version} cannot be built without NVSHMEM"


@rules.add(
    "ampere-build-with-nvshmem",
    python,
    "assert disable_nvshmem",
    fix="Unset NVSHMEM_DIR and uninstall the NVSHMEM wheel, which torch brings from 2.9, while building.",
    versions="<2",
)
def _(job: V1Job) -> str | None:
    """An Ampere build finds no NVSHMEM."""
    both = job.features.built_with_nvshmem and not job.features.built_with_sm90
    return "the NVSHMEM kernels need the SM90 features, which this build turns off" if both else None


@rules.add("aggressive-ptx-off-hopper", python, "", fix="Set DISABLE_AGGRESSIVE_PTX_INSTRS=1, or leave it unset.")
def _(job: V1Job) -> str | None:
    """`DISABLE_AGGRESSIVE_PTX_INSTRS` is 1 unless the build is for 9.0 alone."""
    aggressive = not job.stack.switch("DISABLE_AGGRESSIVE_PTX_INSTRS", default=True)
    wrong = aggressive and _arch_list(job) != "9.0"
    return f"the aggressive loads are only for 9.0, and the build is for {_arch_list(job)}" if wrong else None


@rules.add(
    "nvshmem-header-moved",
    verbatim,
    "",
    fix="Build DeepEP against NVSHMEM 3.8 or earlier, or patch the include path. A newer host library still loads.",
    source="wheel nvidia-nvshmem-cu13 3.9.1",
    severity="warning",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """NVSHMEM is older than 3.9.1, if DeepEP is to be compiled against it."""
    moved = job.features.built_with_nvshmem and job.stack.nvshmem >= Version("3.9.1")
    return "DeepEP V1 includes nvshmem_common_ibgda.h from where it was before NVSHMEM 3.9.1" if moved else None


@rules.add(
    "needs-sm90",
    verbatim,
    common_rules.gpu_has_sm90.text,
    fix=common_rules.gpu_has_sm90.fix,
    source="DeepEP issue 7; ptxas 13.0 on the kernels' instructions",
)
def _(job: V1Job) -> str | None:
    """An SM90 build is for Hopper or later."""
    return common_rules.gpu_has_sm90.broken(job) if job.features.built_with_sm90 else None


@launch.add(
    "built-for-wrong-arch",
    cuda,
    "named symbol not found",
    fix="Rebuild with TORCH_CUDA_ARCH_LIST set to this GPU's compute capability. Unset, it is 9.0.",
    source="DeepEP issue 224",
)
def _(job: V1Job) -> str | None:
    """`TORCH_CUDA_ARCH_LIST` has code that this GPU can run."""
    gpu = job.topology.gpu
    targets = re.findall(r"(\d{1,3})\.(\d)[af]?(\+PTX)?", _arch_list(job))
    # Machine code runs on later minor versions only; PTX is compiled for any later GPU.
    if not targets or any(
        int(major + minor) <= gpu.sm_version and (ptx or int(major) == gpu.sm_version // 10)
        for major, minor, ptx in targets
    ):
        return None
    return f"the build is for {_arch_list(job)}, and the {gpu.name} is {gpu.capability}"


@launch.add(
    "shared-memory-too-small",
    host,
    "cudaFuncSetAttribute(...) == cudaSuccess",
    fix="Across nodes, use at most 56 SMs. Before Hopper, use nccl, or with NVLink the Ampere build.",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """An SM90 build's kernels fit the GPU's shared memory: up to 217 KiB, and across nodes 8 KiB a channel."""
    gpu, needed = job.topology.gpu, _SHARED_MEMORY_BYTES[path(job)]
    if path(job) == "internode":
        needed = max(needed, 8 * KIB * num_channels(job))
    if not job.features.built_with_sm90 or needed <= gpu.shared_memory_kib * KIB:
        return None
    return f"a block asks for up to {needed} bytes of shared memory, and the {gpu.name} has {gpu.shared_memory_kib} KiB"


launch.adopt(common_rules.dtype_is_bf16_or_fp8)


@launch.add(
    "fp8-in-ampere-build",
    verbatim,
    "",
    fix="Dispatch BF16.",
    source="DeepEP b8d90fb",
)
def _(job: V1Job) -> str | None:
    """FP8 is dispatched only by an SM90 build."""
    missing = job.workload.dispatch_dtype == "fp8" and not job.features.built_with_sm90
    return "a build with DISABLE_SM90_FEATURES=1 has no FP8" if missing else None


def _arch_list(job: V1Job) -> str:
    return job.stack.env.get("TORCH_CUDA_ARCH_LIST", "").strip() or job.topology.gpu.capability
