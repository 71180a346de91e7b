"""The settings that epsim chooses for hybrid-ep where a scenario leaves them out."""

from epsim.libraries.hybrid_ep.kernel_config import spans_domains
from epsim.libraries.hybrid_ep.options_and_features import HybridJob


def apply_defaults(job: HybridJob) -> HybridJob:
    """Returns the job with the data type, build and SM count that suit its hidden size and NVLink domains."""
    is_multinode = spans_domains(job)
    return (
        job.fill_dtype("bf16" if job.workload.hidden % 512 else "fp8")
        .fill_features(built_with_multinode=job.stack.env_flag("HYBRID_EP_MULTINODE", default=is_multinode))
        .fill_options(num_sms=min(8 if is_multinode else 24, job.topology.num_sms))
    )
