"""The settings that epsim chooses for DeepEP V2 where a scenario leaves them out."""

from dataclasses import replace

from packaging.version import Version

from epsim.formats.result import Finding
from epsim.libraries.deepep_v2 import engram_batches, kernel_config, sm_and_qp_counts
from epsim.libraries.deepep_v2.buffer_sizes import size_hint_bytes
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import connectivity

NCCL_FOR_2_5 = Version("2.32.3")
"""The oldest NCCL that DeepEP 2.5 accepts."""
_DISPATCH_COMBINE_VERSION = Version("2.1.0")


def apply_defaults(job: V2Job) -> V2Job:
    """Returns the job with the data type, buffer size, and SM and QP counts that DeepEP itself would suggest."""
    is_engram, num_allocated_qps = job.workload.mode == "engram", 129 if job.options.allow_hybrid_mode else 17
    job = _with_engram_features(job) if is_engram else _with_modelled_version(job)
    job = job.fill_dtype("bf16" if is_engram else "fp8")
    if is_engram and job.features.ring_last_batch:
        num_allocated_qps, _ = engram_batches.theoretical_config(job)
    job = job.fill_options(
        num_allocated_qps=max(num_allocated_qps, job.options.num_qps), num_bytes=size_hint_bytes(job)
    )
    if is_engram:
        return job
    if not connectivity.has_gpudirect_nics(job) and kernel_config.domain_size(job) == job.workload.ep:
        job = job.fill_env(EP_DISABLE_GIN="1")
    job = _fill_if_zero(job, "num_sms", sm_and_qp_counts.theoretical_num_sms(job))
    job = _fill_if_zero(job, "num_qps", sm_and_qp_counts.theoretical_num_qps(job))
    return job.fill_options(do_cpu_sync=not job.workload.cached_handle, do_expand=job.options.do_zero_padding)


def _with_engram_features(job: V2Job) -> V2Job:
    """Fills in the kernel that the version has, and an NCCL that it accepts."""
    if job.stack.version < Version("2.5"):
        return job
    if not (job.stated.stack.nccl or job.stated.stack.torch):
        job = replace(job, stack=replace(job.stack, nccl=NCCL_FOR_2_5))
    return job.fill_features(ring_last_batch=True)


def _with_modelled_version(job: V2Job) -> V2Job:
    """Takes a later version as the one whose dispatch and combine are modelled, with a warning."""
    if job.stack.version == _DISPATCH_COMBINE_VERSION:
        return job
    warning = Finding(
        id="unknown-version",
        severity="warning",
        message=f"{job.stack.library} {Version(str(job.stated.stack.version))} is newer than the nearest version that "
        f"epsim knows, and is taken to act as {_DISPATCH_COMBINE_VERSION}",
        fix="Check its release notes, and set stack.features for any fix that it has.",
    )
    others = [
        other for other in job.warnings if not (other.id == warning.id and other.message.startswith(job.stack.library))
    ]
    return replace(job, stack=replace(job.stack, version=_DISPATCH_COMBINE_VERSION), warnings=(warning, *others))


def _fill_if_zero(job: V2Job, option: str, estimate: int) -> V2Job:
    """Sets an option to `estimate` if it is 0. DeepEP treats an explicit 0 as a request for its estimate too."""
    return replace(job, options=job.options.model_copy(update={option: getattr(job.options, option) or estimate}))
