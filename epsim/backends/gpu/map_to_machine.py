"""Decides whether this machine can represent a scenario, and returns the job that it then runs."""

import numpy as np

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu.build_trial import backend_settings, emulates_nics, library_startup
from epsim.backends.gpu.fault_injection import why_faults_are_unsupported
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.observed_result import MISSING_PEER_CAUSES, observable_failures
from epsim.backends.sim.predict import predict
from epsim.formats.result import Result, failure_cause
from epsim.formats.scenario import Cluster, Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import ClusterLayout, build_layout_graph
from epsim.job.topology.part_catalogue import Gpu


def map_to_machine(scenario: Scenario, machine: Machine) -> AnyJob:
    """Returns the job to run on `machine`, or raises `UnavailableError` with the reason why there is none.

    A scenario with no topology asks about this machine. A scenario whose traffic crosses software NICs keeps its own
    cluster. In any other, the ranks move to the GPUs that are really here.
    """
    _refuse_if(_simulator_only_setting(scenario))
    if machine.nvshmem and not (scenario.stack.nvshmem or scenario.stack.torch):
        scenario = scenario.override({"stack.nvshmem": machine.nvshmem})
    if scenario.cluster.topology is None:
        if scenario.cluster != Cluster():
            raise InputError("cluster.topology is missing; leave out all of [cluster] to ask about this machine")
        job = _job_on_machine(scenario, None, machine)
        _refuse_if(_software_mismatch(job, predict(job), machine))
        return job
    original = resolve(scenario)
    _refuse_if(_hardware_mismatch(original, machine))
    predicted = predict(original)
    _refuse_if(_software_mismatch(original, predicted, machine))
    crosses_nics = original.workload.mode == "engram" or np.ptp(backend_settings(original).p2p_groups(original))
    if crosses_nics and emulates_nics(original, machine):
        return original
    job = _job_on_machine(scenario, original, machine)
    if (there := failure_cause(predicted)) != (here := failure_cause(predict(job))):
        _refuse_if(f"it ends in {there or 'success'} on its own hardware, and in {here or 'success'} on this machine")
    return job


def _refuse_if(reason: str | None) -> None:
    if reason:
        raise UnavailableError(f"this machine cannot represent the scenario: {reason}")


def _simulator_only_setting(scenario: Scenario) -> str | None:
    values = {
        "schedule and schedules": scenario.schedules or scenario.schedule is not None,
        "workload.calls and compute_us": scenario.workload.calls or scenario.workload.compute_us,
        "stack.unchecked": scenario.stack.unchecked,
        "cluster.network_routing": scenario.cluster.network_routing,
    }
    return next((f"only the simulator follows {keys}" for keys, value in values.items() if value), None)


def _hardware_mismatch(job: AnyJob, machine: Machine) -> str | None:
    topology, startup = job.topology, library_startup(job)
    has_nics, uses_fabric = any(topology.nics), startup.fabric_handle != "unused" and job.workload.mode != "engram"
    if topology.num_nodes != machine.num_hosts and (machine.launcher or not has_nics):
        return f"it has {topology.num_nodes} nodes, and ranks were started on {machine.num_hosts}"
    if (uses_fabric or topology.nvlink_spans_nodes) and topology.hosts.imex_channel != machine.has_imex_channel:
        if machine.has_imex_channel:
            return "this machine has an IMEX channel, and the scenario has none"
        return "it has an IMEX channel, and this machine has none"
    # The portable build runs on any later GPU, and whether a fabric handle is refused does not depend on the GPU.
    if topology.gpu.sm_version // 10 != machine.capability[0] and not (startup.portable or uses_fabric):
        return f"it names the {topology.gpu.name}, and this machine has the {machine.gpu_name}"
    if machine.num_gpus > 1 and topology.has_full_nvlink != machine.nvlink:
        return f"its GPUs are joined by {'NVLink' if topology.has_full_nvlink else 'PCIe'}, and this machine's are not"
    if machine.num_nics and not has_nics and "NVSHMEM_HCA_LIST" not in job.stack.env:
        return "it has no RDMA NIC, and this machine has some. Hide them with stack.env.NVSHMEM_HCA_LIST"
    return None


def _software_mismatch(job: AnyJob, predicted: Result, machine: Machine) -> str | None:
    backend, cause = backend_settings(job), failure_cause(predicted)
    if reason := backend.why_unsupported(job) or why_faults_are_unsupported(job, backend):
        return reason
    if cause and (cause not in observable_failures(backend) or (cause in MISSING_PEER_CAUSES and not job.stated.fault)):
        return f"it ends in {cause}. That failure needs the real library, and epsim's kernels cannot reproduce it"
    if job.workload.mode == "engram":
        return "an Engram fetch runs in one process, so start it without a launcher" if machine.launcher else None
    if not cause and job.topology.num_nodes > 1 and not backend.runs_across_nodes:
        return f"epsim's kernels run in place of {job.stack.library} only within one node"
    return None


def _job_on_machine(scenario: Scenario, original: AnyJob | None, machine: Machine) -> AnyJob:
    """Returns the same software and workload on a graph of this machine. `original` is the job on its own cluster."""
    num_hosts = machine.num_hosts
    default_ep = machine.launcher.num_ranks if machine.launcher else max(machine.num_gpus, 2)
    ep = original.workload.ep if original else scenario.workload.ep or default_ep
    num_gpus = min(ep, machine.num_gpus * num_hosts)
    if ep % num_gpus or num_gpus % num_hosts:
        raise UnavailableError(f"{ep} ranks cannot share this machine's {num_gpus} GPUs evenly")
    settings: dict[str, object] = {"workload.ep": ep}
    if original:
        features = original.features.model_dump(include=set(backend_settings(original).build_features))
        settings |= {f"stack.features.{name}": value for name, value in features.items()}
    num_software_nics = original.topology.nics_per_node if original else int(scenario.workload.mode == "engram")
    layout = ClusterLayout(
        gpu=_describe_gpu(machine),
        gpus_per_node=num_gpus // num_hosts,
        nvswitches=int(machine.nvlink),
        nics_per_node=machine.num_nics or num_software_nics,
        imex_channel=machine.has_imex_channel,
    )
    cluster = Cluster(topology=build_layout_graph(layout, num_hosts), ranks_per_gpu=ep // num_gpus)

    def resolve_with(settings: dict[str, object]) -> AnyJob:
        return resolve(scenario.override(settings).model_copy(update={"cluster": cluster}))

    job = resolve_with(settings)
    sms_per_rank = job.topology.num_sms
    if job.workload.mode == "normal" and getattr(job.options, "num_sms", 0) > sms_per_rank:
        return resolve_with(settings | {"stack.options.num_sms": sms_per_rank // 2 * 2})
    return job


def _describe_gpu(machine: Machine) -> Gpu:
    """Returns the shipped description of this GPU model, with the SMs and memory that this one really has."""
    if name := part_catalogue.match_shipped_gpu(machine.gpu_name):
        real = {
            "num_sms": machine.num_sms,
            "orders_rdma_writes": machine.orders_rdma_writes,
            "memory_gib": machine.memory_bytes / 2**30,
        }
        return part_catalogue.load_gpu(name).model_copy(update=real)
    folder = part_catalogue.PARTS / "gpus"
    raise UnavailableError(f"there is no description of the {machine.gpu_name}; add one to {folder}")
