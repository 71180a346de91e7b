"""How the GPU backend runs the NCCL that torch brings."""

from importlib import metadata

from epsim.libraries.installed_library import InstalledLibrary
from epsim.libraries.nccl.options_and_features import NcclJob


def find_nccl() -> dict[str, object]:
    wheels = (wheel for major in (13, 12) for wheel in metadata.distributions(name=f"nvidia-nccl-cu{major}"))
    return {"stack.nccl": wheel.version} if (wheel := next(wheels, None)) else {}


def _why_unsupported(job: NcclJob) -> str | None:
    if not job.options.permute:
        return "the tokens reach their experts only with stack.options.permute"
    return "ep does not divide the experts" if job.workload.experts % job.workload.ep else None


INSTALLED = InstalledLibrary(
    adapter="epsim.libraries.nccl.adapter:AllToAll", find=find_nccl, why_unsupported=_why_unsupported
)
