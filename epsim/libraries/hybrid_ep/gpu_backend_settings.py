"""How epsim's kernels run in the place of hybrid-ep on a GPU."""

from epsim.libraries.gpu_backend_settings import GpuBackendSettings, Startup
from epsim.libraries.hybrid_ep.options_and_features import HybridJob


def _startup(job: HybridJob) -> Startup:
    if not job.features.fabric_fallback:
        return Startup(nvshmem=None, fabric_handle="required")
    return Startup(nvshmem=None, fabric_handle="tried" if job.stack.env_flag("USE_MNNVL", default=True) else "unused")


GPU_BACKEND_SETTINGS = GpuBackendSettings(startup=_startup, failures={"fabric-not-permitted": "gpu-fabric-handle"})
