"""Builds the environment variables that a rank process starts with."""

import os
import re
import shlex
from collections.abc import Mapping

from epsim._util import shipped_paths
from epsim.backends.gpu.machine import Machine

# A scenario may come from anyone, and some variables of NVSHMEM and NCCL name a library to load or a file to write. So
# only these tuning variables are allowed, and only with values that cannot be paths.
_NVSHMEM_VARIABLES = (
    *("BOOTSTRAP_UID_SOCK_FAMILY", "BOOTSTRAP_UID_SOCK_IFNAME", "DEBUG", "DEBUG_SUBSYS", "LIBFABRIC_PROVIDER"),
    *("CUMEM_GRANULARITY", "CUMEM_HANDLE_TYPE", "MAX_TEAMS", "QP_DEPTH"),
    *("DISABLE_CUDA_VMM", "DISABLE_DATA_DIRECT", "DISABLE_MNNVL", "DISABLE_NVLS", "DISABLE_P2P"),
    *("ENABLE_NIC_PE_MAPPING", "HCA_LIST", "HCA_PE_MAPPING", "HCA_PREFIX"),
    *("IB_ADDR_FAMILY", "IB_DISABLE_DMABUF", "IB_ENABLE_IBGDA", "IB_GID_INDEX", "IB_ROCE_VERSION_NUM"),
    *("IB_SL", "IB_TRAFFIC_CLASS"),
    *("IBGDA_ENABLE_MULTI_PORT", "IBGDA_FORCE_NIC_BUF_MEMTYPE", "IBGDA_NIC_HANDLER"),
    *("IBGDA_NUM_RC_PER_PE", "IBGDA_NUM_REQUESTS_IN_BATCH"),
)
_NCCL_VARIABLES = (
    *("ALGO", "BUFFSIZE", "DEBUG", "DEBUG_SUBSYS", "PROTO"),
    *("CUMEM_ENABLE", "DMABUF_ENABLE", "MNNVL_ENABLE", "NVLS_ENABLE", "WIN_ENABLE"),
    *("MAX_CTAS", "MAX_NCHANNELS", "MAX_P2P_NCHANNELS", "MIN_CTAS", "MIN_NCHANNELS", "MIN_P2P_NCHANNELS"),
    *("P2P_DISABLE", "P2P_LEVEL", "P2P_NET_CHUNKSIZE", "PXN_DISABLE", "SHM_DISABLE"),
    *("CROSS_NIC", "NCHANNELS_PER_NET_PEER", "NET_GDR_LEVEL", "NET_GDR_READ"),
    *("IB_ADAPTIVE_ROUTING", "IB_ADDR_FAMILY", "IB_DATA_DIRECT", "IB_DISABLE", "IB_GID_INDEX", "IB_HCA"),
    *("IB_PCI_RELAXED_ORDERING", "IB_QPS_PER_CONNECTION", "IB_RETRY_CNT", "IB_ROCE_VERSION_NUM", "IB_SL"),
    *("IB_SPLIT_DATA_ON_QPS", "IB_TC", "IB_TIMEOUT"),
    *("NSOCKS_PERTHREAD", "SOCKET_FAMILY", "SOCKET_IFNAME", "SOCKET_NTHREADS"),
)
_ALLOWED_VARIABLES = {f"NVSHMEM_{name}" for name in _NVSHMEM_VARIABLES} | {f"NCCL_{name}" for name in _NCCL_VARIABLES}
# A dot may stand only inside a word, as in the interface bond0.100.
_PLAIN_VALUE = re.compile(r"(?:[\w,:^=+-]|\b\.\b)*", re.ASCII)
# These say where NVSHMEM is installed. Builds read them, and NVSHMEM does not.
_INSTALL_VARIABLES = frozenset(f"NVSHMEM_{name}" for name in ("DIR", "HOME", "PREFIX", "ROOT", "VERSION"))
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


def dropped_shell_variables(scenario_env: Mapping[str, object]) -> list[str]:
    """Returns the names of the shell's NVSHMEM variables that the ranks get neither from it nor from the scenario."""
    names = {name for name in os.environ if name.startswith("NVSHMEM_")}
    return sorted(names - _INSTALL_VARIABLES - allowed_variables(scenario_env).keys())


def dropped_shell_variables_warning(scenario_env: Mapping[str, object]) -> str | None:
    """Returns a warning's text that names those variables and says how to pass them, or None if there are none."""
    if not (names := dropped_shell_variables(scenario_env)):
        return None
    text = f"The ranks do not get the shell's {', '.join(names)}, because the prediction knows only stack.env."
    allowed = allowed_variables({name: os.environ[name] for name in names})
    if allowed:
        flags = " ".join(f"--set {shlex.quote(f'stack.env.{name}={value}')}" for name, value in allowed.items())
        text += f" To pass them on, add {flags}."
    if refused := [name for name in names if name not in allowed]:
        text += f" {', '.join(refused)} cannot be passed on: only tuning variables with plain values can."
    return text


def host_environment() -> dict[str, str]:
    """Returns the caller's variables without NVSHMEM's, because the prediction knows only those in the scenario."""
    return {name: value for name, value in os.environ.items() if not name.startswith("NVSHMEM_")}


def rank_environment(
    machine: Machine, scenario_env: Mapping[str, object], *, has_remote_peers: bool = False
) -> dict[str, str]:
    """Returns the host's variables, overridden by epsim's settings and then by the scenario's allowed variables.

    `has_remote_peers` says whether some rank reaches another through a real NIC.
    """
    env = host_environment()
    package_parent = str(shipped_paths.PACKAGE.parent)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), package_parent]))
    env["PYTHONUNBUFFERED"] = "1"
    env["OMP_NUM_THREADS"] = "1"
    if machine.num_hosts == 1:
        env["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = env["GLOO_SOCKET_IFNAME"] = "lo"
    # NVSHMEM uses these two only for collectives, which the kernels do not call.
    env["NVSHMEM_DISABLE_NCCL"] = env["NVSHMEM_DISABLE_NVLS"] = "1"
    # NVSHMEM's default transport connects to every peer, even over NVLink, and stops the job if the NICs cannot. A
    # request for IBGDA keeps the default, because the library that makes the request runs with it.
    asks_for_ibgda = not str(scenario_env.get("NVSHMEM_IB_ENABLE_IBGDA", 0)).lower().startswith(("0", "n", "f"))
    if not (has_remote_peers and machine.num_nics) and not asks_for_ibgda:
        env["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    return env | allowed_variables(scenario_env)
