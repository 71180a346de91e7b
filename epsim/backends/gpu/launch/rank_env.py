"""Builds the environment variables that a rank process starts with."""

import os
import re
from collections.abc import Mapping

from epsim._util import shipped_paths
from epsim.backends.gpu.machine import Machine

# A scenario may come from anyone, and some of NVSHMEM's variables name a library to load or a file to write. So only
# these tuning variables are allowed, and only with values that cannot be paths.
_ALLOWED_VARIABLES = frozenset(
    f"NVSHMEM_{name}"
    for name in (
        *("BOOTSTRAP_UID_SOCK_IFNAME", "DEBUG", "DEBUG_SUBSYS"),
        *("CUMEM_GRANULARITY", "CUMEM_HANDLE_TYPE", "MAX_TEAMS", "QP_DEPTH"),
        *("DISABLE_CUDA_VMM", "DISABLE_DATA_DIRECT", "DISABLE_MNNVL", "DISABLE_NVLS", "DISABLE_P2P"),
        *("ENABLE_NIC_PE_MAPPING", "HCA_LIST", "HCA_PE_MAPPING", "HCA_PREFIX"),
        *("IB_DISABLE_DMABUF", "IB_ENABLE_IBGDA", "IB_GID_INDEX", "IB_SL", "IB_TRAFFIC_CLASS"),
        *("IBGDA_ENABLE_MULTI_PORT", "IBGDA_FORCE_NIC_BUF_MEMTYPE", "IBGDA_NIC_HANDLER"),
        *("IBGDA_NUM_RC_PER_PE", "IBGDA_NUM_REQUESTS_IN_BATCH"),
    )
)
_PLAIN_VALUE = re.compile(r"[A-Za-z0-9_,:^+-]*")
_TRANSPORTS = frozenset({"ibdevx", "ibrc", "libfabric", "none", "ucx"})  # The plug-ins in the wheel.


def allowed_variables(env: Mapping[str, object]) -> dict[str, str]:
    """Returns those of a scenario's variables that may be passed to the ranks."""
    values = {name: str(value) for name, value in env.items()}
    return {
        name: value
        for name, value in values.items()
        if (name in _ALLOWED_VARIABLES and _PLAIN_VALUE.fullmatch(value))
        or (name == "NVSHMEM_REMOTE_TRANSPORT" and value in _TRANSPORTS)
    }


def host_environment(machine: Machine) -> dict[str, str]:
    """Returns the caller's variables without NVSHMEM's, because the prediction knows only those in the scenario."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("NVSHMEM_")}
    if machine.gpu_uuids:
        # Use UUIDs, because an MPS daemon renumbers the GPUs for its clients and indices would be applied twice.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(machine.gpu_uuids)
    return env


def rank_environment(machine: Machine, scenario_env: Mapping[str, object]) -> dict[str, str]:
    """Returns the host's variables, overridden by epsim's settings and then by the scenario's allowed variables."""
    env = host_environment(machine)
    package_parent = str(shipped_paths.PACKAGE.parent)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), package_parent]))
    env["PYTHONUNBUFFERED"] = "1"
    env["OMP_NUM_THREADS"] = "1"
    if machine.num_hosts == 1:
        env["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
    # NVSHMEM uses these two only for collectives, which the kernels do not call.
    env["NVSHMEM_DISABLE_NCCL"] = env["NVSHMEM_DISABLE_NVLS"] = "1"
    if machine.num_nics == 0 and "NVSHMEM_IB_ENABLE_IBGDA" not in scenario_env:
        env["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    return env | allowed_variables(scenario_env)
