"""The known bugs of DeepEP V2."""

from packaging.version import Version

from epsim.libraries.deepep_v2 import kernel_config, scale_out
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.known_bug import KnownBugs, LogEvidence

bugs = KnownBugs[V2Job]()


@bugs.add(
    "direct-barrier-not-fenced",
    "DeepEP V2 before PR 715 has no system-scope fence between its NVLink stores and the GIN barrier of direct mode."
    " Under load, the barrier can time out at random, or a rank can read tokens too early",
    feature="fences_direct_barrier",
    fixed_in="2.5.0",
    line="DeepEP Gin barrier timeout, ...",
    fix="Use DeepEP 2.5 or a build with PR 715, or set allow_hybrid_mode.",
    source="DeepEP PR 715; comm/barrier.cuh in the wheel sgl-deep-ep-v25 0.1.0rc0",
    in_logs=LogEvidence(
        explains="Gin barrier timeout",
        check="See whether the buffer has allow_hybrid_mode=False, and whether the timeout comes at a different step in"
        " each run.",
        requires={"stack.options.allow_hybrid_mode": False},
    ),
)
def check_direct_mode_has_one_kind_of_link(job: V2Job) -> str | None:
    """Without `allow_hybrid_mode`, the tokens do not travel both over NVLink and by RDMA."""
    if job.options.allow_hybrid_mode or job.workload.mode == "engram":
        return None
    uses_both = scale_out.uses_gin(job) and kernel_config.domain_size(job) > 1
    return "direct mode sends both over NVLink and by RDMA" if uses_both else None


@bugs.add(
    "zero-padding-does-not-compile",
    "DeepEP V2 without PR 692 gives st.bulk a 32-bit size when it zeroes the padding on Blackwell. CUDA before 13.1"
    " rejects that, so the first dispatch fails to compile",
    feature="has_64_bit_bulk_size",
    line="Arguments mismatch for instruction 'mov'",
    fix="Use nvcc 13.1 or later (stack.features.nvcc_version), apply PR 692, or turn do_zero_padding off.",
    source="DeepEP PR 692 (747ea8e). The wheel sgl-deep-ep-v25 0.1.0rc0 lacks it too",
    in_logs=LogEvidence(
        explains="Arguments mismatch for instruction 'mov'",
        check="Run nvcc --version, and see whether dispatch is called with do_zero_padding=True.",
    ),
)
def check_nvcc_compiles_zero_padding(job: V2Job) -> str | None:
    """With `do_zero_padding` on Blackwell, `nvcc_version` is known to be 13.1 or later."""
    gpu, nvcc = job.topology.gpu, job.features.nvcc_version
    if not job.options.do_zero_padding or gpu.sm_version < 100 or (nvcc and Version(nvcc) >= Version("13.1")):
        return None
    return f"do_zero_padding is set on a {gpu.name} with {f'nvcc {nvcc}' if nvcc else 'an unknown nvcc'}"
