import sys
from pathlib import Path

from epsim.backends.gpu.rank.kernel_abi import KernelLibrary
from epsim.backends.gpu.rank_messages import RunPlan, plan_path

folder = Path(sys.argv[1])
# Before torch, which would otherwise load its own NVSHMEM under the name that the kernels ask for.
KernelLibrary(RunPlan.model_validate_json(plan_path(folder).read_text()).library)

from epsim.backends.gpu.rank.main_loop import main  # noqa: E402

main(folder)
