"""The entry point of a rank process. Its argument is the run's folder."""

import sys
from pathlib import Path

from epsim.backends.gpu.rank.kernel_abi import KernelLibrary
from epsim.backends.gpu.rank_messages import RunPlan, plan_path

folder = Path(sys.argv[1])
plan = RunPlan.model_validate_json(plan_path(folder).read_text())
if plan.library:
    # Load the kernels before torch, which would otherwise load its own NVSHMEM under the name that they link to.
    KernelLibrary(plan.library)

from epsim.backends.gpu.rank.main_loop import main  # noqa: E402

main(folder, plan)
