"""This host as a scenario, and which libraries and modes will work on it."""

from dataclasses import dataclass
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

from epsim._util.errors import InputError
from epsim.backends.run import run
from epsim.formats.result import Finding, first_fatal
from epsim.formats.scenario import Scenario
from epsim.job.topology import part_catalogue
from epsim.studies.probe.host_facts import Facts

MODEL, TOKENS, EXPERTS_A_RANK = "deepseek-v3", 128, 16
_CONNECTX_8 = 4131
_DRIVER_FIX = 'Load the nvidia module with NVreg_EnableStreamMemOPs=1 NVreg_RegistryDwords="PeerMappingOverride=1;".'


@dataclass(frozen=True, kw_only=True)
class Answer:
    library: str
    mode: str
    nodes: int
    """This host, or two like it."""
    ep: int
    works: Literal["yes", "no", "unknown"]
    finding: Finding | None = None


def scenario_tables(facts: Facts, topology: dict[str, Any] | None) -> dict[str, Any]:
    env = dict(facts.env)
    if any(not name.startswith("mlx5") for name in (topology or {}).get("nic_names", ())):
        env.setdefault("NVSHMEM_HCA_PREFIX", "mlx5")
    stack = {name: version for name in ("nccl", "nvshmem") if (version := _release(facts.versions[name]))}
    tables: dict[str, Any] = {"format": 1, "cluster": {}, "stack": stack | {"env": env}}
    if topology:
        seen = {"num_sms": facts.num_sms, "orders_rdma_writes": facts.orders_rdma_writes}
        part = part_catalogue.gpu(topology["gpu"])
        if changed := {key: value for key, value in seen.items() if value not in (None, getattr(part, key))}:
            topology = topology | {"gpu": part.model_dump() | changed}
        tables["cluster"] = {"topology": topology, "imex_channel": bool(facts.imex_channel)}
    return tables


def _release(version: str | None) -> str | None:
    try:
        return Version(version or "").base_version
    except InvalidVersion:
        return None


def answer(facts: Facts, tables: dict[str, Any], library: str, mode: str, nodes: int) -> Answer:
    """From a whole simulated run, so that a hang counts as well as a failed check."""
    ep = nodes * tables["cluster"]["topology"]["gpus_per_node"]
    workload = {"model": MODEL, "mode": mode, "ep": ep, "tokens": TOKENS, "experts": EXPERTS_A_RANK * ep}
    scenario = Scenario.parse(tables | {"workload": workload}).override({"stack.library": library})
    works: Literal["yes", "no", "unknown"]
    try:
        finding = first_fatal(run(scenario).findings)
        works = "no" if finding else "yes"
    except InputError as error:
        works, finding = "unknown", Finding(id="not-simulated", severity="warning", message=str(error))
    if works == "yes" and nodes > 1:
        # The simulator takes a NIC's driver to be set up. Only a plain collective can do without GPU doorbells.
        doubts = [found for found in _network_cautions(facts) if library != "nccl" or "doorbell" not in found.id]
        if finding := min(doubts, key=lambda found: found.severity != "fatal", default=None):
            works = "no" if finding.severity == "fatal" else "unknown"
    return Answer(library=library, mode=mode, nodes=nodes, ep=ep, works=works, finding=finding)


def cautions(facts: Facts) -> list[Finding]:
    """What the host's settings put in doubt, beyond the libraries' own checks."""
    found = [Finding(id="listing", severity="info", message=note) for note in facts.inventory.notes]
    if not facts.inventory.host:
        fix = "Run it where nvidia-smi works, or give `epsim inspect` the output of `nvidia-smi topo -m`."
        found.append(Finding(id="no-gpu", severity="warning", message="no NVIDIA GPU is visible", fix=fix))
    elif unknown := [name for name in ("nccl", "nvshmem") if not facts.versions[name]]:
        message = f"no wheel of {' or '.join(unknown)} is installed beside epsim, so the default version is simulated"
        found.append(Finding(id="version-unknown", severity="info", message=message))
    if facts.inventory.host and not facts.inventory.host.nics:
        message = "no RDMA device is visible. A container may hide those of its host"
        found.append(Finding(id="no-rdma-device", severity="info", message=message))
    ports = facts.inventory.ports or ()
    if down := [port.device for port in ports if port.active is False]:
        found.append(Finding(id="port-down", severity="warning", message=f"not active: {', '.join(down)}"))
    if any(port.part_id == _CONNECTX_8 for port in ports):
        message = "a ConnectX-8 may be Data Direct, which cannot be seen from here"
        fix = "If NCCL_DEBUG=INFO prints dataDirectNic=1, set cluster.data_direct = true."
        found.append(Finding(id="data-direct-unknown", severity="info", message=message, fix=fix))
    return found + _network_cautions(facts)


def _network_cautions(facts: Facts) -> list[Finding]:
    host, ports = facts.inventory.host, facts.inventory.ports
    if ports is None and host and host.nics:
        message = "nvidia-smi lists NICs, but /sys/class/infiniband is hidden, so whether they are up is unknown"
        return [Finding(id="ports-unknown", severity="warning", message=message)]
    if not any(port.active is not False for port in ports or ()):
        return []
    found = []
    if facts.verbs_access is False:
        message, fix = "no /dev/infiniband/uverbs* can be opened", "Give the container --device /dev/infiniband."
        found.append(Finding(id="verbs-unreachable", message=message, fix=fix))
    if facts.peer_mapping_override is None:
        message = "the driver's parameters are hidden, so whether a GPU may ring a NIC's doorbell is unknown"
        found.append(Finding(id="doorbell-unknown", severity="warning", message=message, fix=_DRIVER_FIX))
    elif not (facts.peer_mapping_override and facts.stream_mem_ops):
        fallback = "only the CPU can, through GDRCopy, which is slower and reported to hang DeepEP"
        message = (
            f"the driver lets no GPU ring a NIC's doorbell; {fallback if facts.gdrcopy else 'nor is there GDRCopy'}"
        )
        found.append(Finding(id="no-gpu-doorbell", severity="warning", message=message, fix=_DRIVER_FIX))
    return found
