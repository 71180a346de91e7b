"""The checks that fail while DeepEP V1 is being compiled."""

from packaging.version import Version

from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import gpu_rules
from epsim.libraries.shared.deepep_errors import bare_python_assert, python_assert

rules = Rules[V1Job]("Build", source="DeepEP v1.2.1 and dd758ca, setup.py")


@rules.add(
    "v1-removed",
    verbatim,
    "",
    fix="Install DeepEP 2.1.0 or sgl-deep-ep for the V1 Buffer, or set stack.library to deepep-v2.",
    source="the README of the wheel sgl-deep-ep-v25 0.1.0rc0",
    severity="warning",
)
def check_version_still_has_v1(job: V1Job) -> str | None:
    """The version is older than 2.5, which has no V1 `Buffer`."""
    is_removed = Version(job.stated.stack.version or "0").release >= (2, 5)
    return f"DeepEP 2.5 removed the V1 Buffer, so this result is for {job.stack.version}" if is_removed else None


@rules.add(
    "no-ampere-build",
    python_assert,
    "Not implemented",
    fix="Use version 1.2.1, which is the last that has the Ampere build, or use nccl.",
    versions=">=2",
)
def check_build_has_sm90_features(job: V1Job) -> str | None:
    """The build has the SM90 features."""
    return None if job.features.built_with_sm90 else f"{job.stack.version} refuses DISABLE_SM90_FEATURES=1"


@rules.add("nvshmem-required", verbatim, "", fix="Install NVSHMEM, or use version 1.2.1.", versions=">=2")
def check_build_has_nvshmem(job: V1Job) -> str | None:
    """The build has NVSHMEM."""
    return None if job.features.built_with_nvshmem else f"{job.stack.version} cannot be built without NVSHMEM"


@rules.add(
    "ampere-build-with-nvshmem",
    bare_python_assert,
    "assert disable_nvshmem",
    fix="Before building, unset NVSHMEM_DIR and uninstall the NVSHMEM wheel, which torch 2.9 and later install.",
    versions="<2",
)
def check_ampere_build_has_no_nvshmem(job: V1Job) -> str | None:
    """An Ampere build is compiled without NVSHMEM."""
    conflicts = job.features.built_with_nvshmem and not job.features.built_with_sm90
    return "the NVSHMEM kernels need the SM90 features, which this build turns off" if conflicts else None


@rules.add(
    "aggressive-ptx-off-hopper",
    bare_python_assert,
    "assert int(os.getenv('DISABLE_AGGRESSIVE_PTX_INSTRS', 1)) == 1",
    fix="Set DISABLE_AGGRESSIVE_PTX_INSTRS=1, or leave it unset.",
)
def check_aggressive_ptx_is_only_for_sm90(job: V1Job) -> str | None:
    """`DISABLE_AGGRESSIVE_PTX_INSTRS` is 1, unless the build is only for compute capability 9.0."""
    aggressive = not job.stack.env_flag("DISABLE_AGGRESSIVE_PTX_INSTRS", default=True)
    targets = target_architectures(job)
    unsupported = aggressive and targets != "9.0"
    return f"the aggressive loads are only for 9.0, and the build is for {targets}" if unsupported else None


@rules.add(
    "nvshmem-header-moved",
    verbatim,
    "",
    fix="Build DeepEP against NVSHMEM 3.8 or earlier, or patch the include path. A newer host library still loads.",
    source="wheel nvidia-nvshmem-cu13 3.9.1",
    severity="warning",
    inferred=True,
)
def check_nvshmem_header_is_in_place(job: V1Job) -> str | None:
    """NVSHMEM is older than 3.9.1, if DeepEP is to be compiled against it."""
    moved = job.features.built_with_nvshmem and job.stack.nvshmem >= Version("3.9.1")
    return "DeepEP V1 includes nvshmem_common_ibgda.h from where it was before NVSHMEM 3.9.1" if moved else None


@rules.add(
    "needs-sm90",
    verbatim,
    gpu_rules.check_gpu_has_sm90.text,
    fix=gpu_rules.check_gpu_has_sm90.fix,
    source="DeepEP issue 7; ptxas 13.0 on the kernels' instructions",
)
def check_sm90_build_runs_on_sm90(job: V1Job) -> str | None:
    """A build with the SM90 features runs on Hopper or later."""
    return gpu_rules.check_gpu_has_sm90.find_problem(job) if job.features.built_with_sm90 else None


def target_architectures(job: V1Job) -> str:
    """Returns the architectures that the build targets. If the scenario names none, the build is for its GPU."""
    return job.stack.env.get("TORCH_CUDA_ARCH_LIST", "").strip() or job.topology.gpu.capability
