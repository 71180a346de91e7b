"""The values that epsim chooses for what a scenario of a plain NCCL all-to-all leaves out."""

from packaging.version import Version

from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.shared import nccl_transport


def apply_defaults(job: NcclJob) -> NcclJob:
    job = job.fill_features(has_work_fifo_fix=nccl_transport.nccl_version(job) >= Version("2.26.5"))
    return nccl_transport.choose_transports(job).fill_dtype("bf16")
