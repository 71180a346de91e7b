"""What a careful operator would choose for hybrid-ep."""

from epsim.libraries.hybrid_ep.layout import spans_domains
from epsim.libraries.hybrid_ep.settings import HybridJob


def apply_defaults(job: HybridJob) -> HybridJob:
    several = spans_domains(job)
    return (
        job.fill_dtype("bf16" if job.workload.hidden % 512 else "fp8")
        .fill_features(built_with_multinode=job.stack.switch("HYBRID_EP_MULTINODE", default=several))
        .fill_options(num_sms=min(8 if several else 24, job.topology.num_sms))
    )
