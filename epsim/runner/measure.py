"""The GPU backend: the scenario's work on this machine, beside the prediction for this machine."""

from packaging.version import Version

from epsim import gpu
from epsim.errors import InputError, UnavailableError
from epsim.job import AnyJob
from epsim.resolve import resolve
from epsim.result import Result
from epsim.runner.predict import predict
from epsim.scenario import Cluster, Scenario
from epsim.topology import parts
from epsim.topology.layout import Layout, build_graph
from epsim.topology.parts import Gpu


def measure(scenario: Scenario) -> Result:
    """A scenario with no topology asks about this machine. One with a topology must fit this machine."""
    stated = resolve(scenario) if scenario.cluster.topology is not None else None
    machine = gpu.detect()
    if stated and (reason := hardware_mismatch(stated, machine)):
        raise UnavailableError(f"this machine cannot represent the scenario: {reason}")
    job = on_this_machine(scenario, stated, machine)
    predicted = predict(job)
    if reason := software_mismatch(job, predicted, machine):
        raise UnavailableError(f"this machine cannot represent the scenario: {reason}")
    measured = gpu.run(job, machine)
    note = "both the measurement and the prediction are of this machine, with epsim's own kernels"
    return measured.model_copy(
        update={
            "predicted": predicted,
            "agrees": measured.outcome == predicted.outcome,
            "filled_in": predicted.filled_in,
            "evidence_notes": (*measured.evidence_notes, note),
        }
    )


def hardware_mismatch(job: AnyJob, machine: gpu.Machine) -> str | None:
    topology = job.topology
    if topology.num_nodes > 1:
        return f"it has {topology.num_nodes} nodes, and ranks are started on this host only"
    if topology.gpu.sm_version // 10 != machine.capability[0]:
        return f"it names the {topology.gpu.name}, and this machine has the {machine.gpu_name}"
    if machine.num_gpus > 1 and topology.has_full_nvlink != machine.nvlink:
        return f"its GPUs are joined by {'NVLink' if topology.has_full_nvlink else 'PCIe'}, and this machine's are not"
    if any(topology.nics) != bool(machine.num_nics) and "NVSHMEM_HCA_LIST" not in job.stack.env:
        return "it has RDMA NICs, and this machine has none" if any(topology.nics) else "this machine has RDMA NICs"
    return None


def software_mismatch(job: AnyJob, predicted: Result, machine: gpu.Machine) -> str | None:
    if (job.stack.library, job.workload.mode) != ("deepep-v1", "low_latency"):
        return f"there are kernels only for deepep-v1's low_latency, not {job.stack.library}'s {job.workload.mode}"
    if job.stack.nvshmem != Version(machine.nvshmem):
        return f"it needs NVSHMEM {job.stack.nvshmem}, and {machine.nvshmem} is installed"
    if not job.options.allow_nvlink_for_low_latency_mode:
        return "it sends every token by RDMA, which the kernels do not force"
    if predicted.outcome == "abort":
        return f"it turns on DeepEP's check {predicted.findings[0].id}, which epsim's kernels do not make"
    return None


def on_this_machine(scenario: Scenario, stated: AnyJob | None, machine: gpu.Machine) -> AnyJob:
    """The same software and work, on a graph of the GPUs that are really here."""
    if stated is None and scenario.cluster != Cluster():
        raise InputError("cluster.topology is missing; leave out all of [cluster] to ask about this machine")
    ep = stated.workload.ep if stated else scenario.workload.ep or max(machine.num_gpus, 2)
    num_gpus = min(ep, machine.num_gpus)
    if ep % num_gpus:
        raise UnavailableError(f"{ep} ranks do not share this machine's {num_gpus} GPUs evenly")
    layout = Layout(
        gpu=_part(machine),
        gpus_per_node=num_gpus,
        nvswitches=int(machine.nvlink),
        nics_per_node=machine.num_nics,
    )
    settings: dict[str, object] = {"workload.ep": ep}
    if not (scenario.stack.nvshmem or scenario.stack.torch):
        settings["stack.nvshmem"] = machine.nvshmem
    cluster = Cluster(topology=build_graph(layout, 1), ranks_per_gpu=ep // num_gpus)
    return resolve(scenario.override(settings).model_copy(update={"cluster": cluster}))


def _part(machine: gpu.Machine) -> Gpu:
    """The shipped description of this GPU, with the SMs and memory that it really has."""
    known = {name: parts.gpu(name) for name in parts.names_in(parts.PARTS / "gpus")}
    words = machine.gpu_name.lower().replace("-", " ").split()
    for name, part in known.items():
        if name in words:
            return part.model_copy(update={"num_sms": machine.num_sms, "memory_gib": machine.memory_bytes / 2**30})
    raise UnavailableError(f"there is no description of the {machine.gpu_name}; add one to {parts.PARTS / 'gpus'}")
