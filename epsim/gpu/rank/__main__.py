import sys
from pathlib import Path

from epsim.gpu.rank.abi import Library
from epsim.gpu.trial import Plan, plan_path

folder = Path(sys.argv[1])
# Before torch, which would otherwise load its own NVSHMEM under the name that the kernels ask for.
Library(Plan.model_validate_json(plan_path(folder).read_text()).library)

from epsim.gpu.rank.program import main  # noqa: E402

main(folder)
