"""How the GPU backend runs the all-gather and the reduce-scatter of the NCCL that torch brings."""

from epsim.libraries.installed_library import InstalledLibrary
from epsim.libraries.nccl.installed import find_nccl
from epsim.libraries.nccl_agrs.options_and_features import AgRsJob


def _why_unsupported(job: AgRsJob) -> str | None:
    if not job.options.gather_topk:
        return "no router runs after the gather, so the tokens reach their experts only with stack.options.gather_topk"
    return "ep does not divide the experts" if job.workload.experts % job.workload.ep else None


INSTALLED = InstalledLibrary(
    adapter="epsim.libraries.nccl_agrs.adapter:AllGatherReduceScatter", find=find_nccl, why_unsupported=_why_unsupported
)
