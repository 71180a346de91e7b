"""Describes this host as a scenario, and checks which libraries and modes will work on it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

from epsim import libraries
from epsim._util.errors import InputError, UnavailableError
from epsim.backends.run import run
from epsim.formats.result import Finding, first_fatal
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.nic_kinds import CONNECTX, identify_nic
from epsim.job.topology import part_catalogue
from epsim.libraries.library import AnyLibrary
from epsim.studies.probe.host_facts import HostFacts

_MODEL, _TOKENS_PER_RANK, _EXPERTS_PER_RANK = "deepseek-v3", 128, 16
_CONNECTX_8_PART_ID = 4131
_DRIVER_FIX = 'Load the nvidia module with NVreg_EnableStreamMemOPs=1 NVreg_RegistryDwords="PeerMappingOverride=1;".'


@dataclass(frozen=True, kw_only=True)
class Compatibility:
    """Whether one library and mode works. The field names are keys of `epsim probe --json`."""

    library: str
    mode: str
    nodes: int
    """The number of hosts like this one, which is 1 or 2."""
    ep: int
    works: Literal["yes", "no", "unknown"]
    finding: Finding | None = None
    """The reason why `works` is not "yes"."""


def scenario_tables(facts: HostFacts, topology: dict[str, Any] | None) -> dict[str, Any]:
    """Returns a scenario's `cluster` and `stack` tables for this host. `topology` is None if no GPU is visible."""
    stack = {name: version for name in ("nccl", "nvshmem") if (version := _base_version(facts.versions[name]))}
    tables: dict[str, Any] = {
        "format": 1,
        "cluster": {},
        "stack": stack | _rdma_core_keys(facts) | {"env": dict(facts.env)},
    }
    if topology:
        observed = {"num_sms": facts.num_sms, "orders_rdma_writes": facts.orders_rdma_writes}
        part = part_catalogue.load_gpu(topology["gpu"])
        if changed := {key: value for key, value in observed.items() if value not in (None, getattr(part, key))}:
            topology = topology | {"gpu": part.model_dump() | changed}
        tables["cluster"] = {"topology": _with_bonds(topology, facts), "imex_channel": bool(facts.imex_channel)}
        if facts.free_memory_gib is not None:
            tables["cluster"]["free_memory_gib"] = min(facts.free_memory_gib, part.memory_gib)
    return tables


def _rdma_core_keys(facts: HostFacts) -> dict[str, str]:
    """Gives the provider's version only if every active port uses that provider."""
    if not (library := facts.versions["libibverbs"]):
        return {}
    kinds = {
        kind and kind.title for kind in (identify_nic(port) for port in facts.inventory.ports or () if port.active)
    }
    provider = facts.versions["libmlx5"] if kinds == {CONNECTX.title} else None
    return {"rdma_core": library} | ({"rdma_core_provider": provider} if provider else {})


def _with_bonds(topology: dict[str, Any], facts: HostFacts) -> dict[str, Any]:
    """Sets the ports and the rate of the NICs in use, if all are bonds that are alike. sysfs lists one port's rate."""
    bonds = {facts.bonds.get(name) for name in topology.get("nic_names", ())}
    if len(bonds) != 1 or not (bond := bonds.pop()):
        return topology
    keys = {"ports_per_nic": bond.num_ports, "nic_gbit": bond.gbit or bond.num_ports * topology["nic_gbit"]}
    return (
        topology | keys | {"assumed": [line for line in topology["assumed"] if not line.startswith("ports_per_nic:")]}
    )


def _base_version(version: str | None) -> str | None:
    try:
        return Version(version or "").base_version
    except InvalidVersion:
        return None


def check_compatibility(facts: HostFacts, tables: dict[str, Any], library: str, mode: str, nodes: int) -> Compatibility:
    """Simulates a whole run on `nodes` such hosts, so that a hang is found as well as a broken rule."""
    ep = nodes * tables["cluster"]["topology"]["gpus_per_node"]
    workload = {"model": _MODEL, "mode": mode, "ep": ep, "tokens": _TOKENS_PER_RANK, "experts": _EXPERTS_PER_RANK * ep}
    settings = {"stack.library": library, **_installed_settings(facts, libraries.find(library))}
    scenario = Scenario.parse(tables | {"workload": workload}).override(settings)
    works: Literal["yes", "no", "unknown"]
    try:
        finding = first_fatal(run(scenario).findings)
        works = "no" if finding else "yes"
    except InputError as error:
        works, finding = "unknown", Finding(id="not-simulated", severity="warning", message=str(error))
    if works == "yes" and nodes > 1:
        # The simulator assumes that the NIC's driver is set up.
        problems = _network_findings(facts, needs_gpu_doorbell=libraries.find(library).gpu_rings_doorbell)
        if finding := min(problems, key=lambda found: found.severity != "fatal", default=None):
            works = "no" if finding.severity == "fatal" else "unknown"
    return Compatibility(library=library, mode=mode, nodes=nodes, ep=ep, works=works, finding=finding)


def _installed_settings(facts: HostFacts, library: AnyLibrary) -> Mapping[str, object]:
    """Returns the version and features that the installed files of a library show, by dotted key."""
    if library.installed and facts.versions.get(library.python_package or ""):
        with suppress(UnavailableError):
            return library.installed.find()
    return {}


def host_findings(facts: HostFacts) -> list[Finding]:
    """Returns the findings about the host's set-up that the libraries' own rules do not cover."""
    findings = [Finding(id="listing", severity="info", message=note) for note in facts.inventory.notes]
    if not facts.inventory.host:
        fix = "Run `epsim probe` where nvidia-smi works, or give `epsim inspect` the output of `nvidia-smi topo -m`."
        findings.append(Finding(id="no-gpu", severity="warning", message="no NVIDIA GPU is visible", fix=fix))
    elif unknown := [name for name in ("nccl", "nvshmem") if not facts.versions[name]]:
        message = f"no wheel of {' or '.join(unknown)} is installed beside epsim, so the default version is simulated"
        findings.append(Finding(id="version-unknown", severity="info", message=message))
    if facts.inventory.host and not facts.inventory.host.nics:
        message = "no RDMA device is visible. A container may hide those of its host"
        findings.append(Finding(id="no-rdma-device", severity="info", message=message))
    if facts.free_memory_gib is not None:
        message = f"{facts.free_memory_gib:g} GiB are free on the fullest GPU now, and a model would take most of that"
        fix = "Set cluster.free_memory_gib to what your weights and KV cache leave."
        findings.append(Finding(id="free-memory", severity="info", message=message, fix=fix))
    ports = facts.inventory.ports or ()
    if down := [port.device for port in ports if port.active is False]:
        message = f"these RDMA devices have a port that is not active: {', '.join(down)}"
        findings.append(Finding(id="port-down", severity="warning", message=message))
    if any(port.part_id == _CONNECTX_8_PART_ID for port in ports):
        message = "a ConnectX-8 may use Data Direct, which epsim cannot detect"
        fix = "If NCCL_DEBUG=INFO prints dataDirectNic=1, set cluster.data_direct = true."
        findings.append(Finding(id="data-direct-unknown", severity="info", message=message, fix=fix))
    return findings + _network_findings(facts, needs_gpu_doorbell=True)


def _network_findings(facts: HostFacts, *, needs_gpu_doorbell: bool) -> list[Finding]:
    """Returns the findings that affect only runs across nodes."""
    host, ports = facts.inventory.host, facts.inventory.ports
    if ports is None and host and host.nics:
        message = "nvidia-smi lists NICs, but /sys/class/infiniband is hidden, so whether they are up is unknown"
        return [Finding(id="ports-unknown", severity="warning", message=message)]
    if not any(port.active is not False for port in ports or ()):
        return []
    findings = []
    if facts.verbs_access is False:
        message, fix = "no /dev/infiniband/uverbs* can be opened", "Give the container --device /dev/infiniband."
        findings.append(Finding(id="verbs-unreachable", message=message, fix=fix))
    if not needs_gpu_doorbell:
        return findings
    if facts.peer_mapping_override is None:
        message = "the driver's parameters are hidden, so whether a GPU may ring a NIC's doorbell is unknown"
        findings.append(Finding(id="doorbell-unknown", severity="warning", message=message, fix=_DRIVER_FIX))
    elif not (facts.peer_mapping_override and facts.stream_mem_ops):
        message = "the driver does not let a GPU ring a NIC's doorbell"
        means = "GDRCopy" if facts.gdrcopy else "host memory, since GDRCopy was not found"
        message += f". The CPU can ring it through {means}. That is slower, and is reported to hang DeepEP"
        findings.append(Finding(id="no-gpu-doorbell", severity="warning", message=message, fix=_DRIVER_FIX))
    return findings
