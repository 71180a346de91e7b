"""Whether this machine can stand in for a scenario's cluster, and the job that it then runs."""

import numpy as np

from epsim._util.errors import InputError, UnavailableError
from epsim.backends import gpu
from epsim.backends.comparison import REPRODUCED_BY, SILENCES, cause
from epsim.backends.gpu import build_trial, fault_injection
from epsim.backends.sim.predict import predict
from epsim.formats.result import Result
from epsim.formats.scenario import Cluster, Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import Layout, build_graph
from epsim.job.topology.part_catalogue import Gpu

# A build's switches default to what suits the GPU, and must not change with the one that stands in.
_BUILD_SWITCHES = ("built_with_sm90", "built_with_nvshmem")


def map_to_machine(scenario: Scenario, machine: gpu.Machine) -> AnyJob:
    """A scenario with no topology asks about this machine. One with a topology must fit this machine.

    Work that crosses software NICs keeps the scenario's cluster. Other work moves to the GPUs that are really here.
    Raises `UnavailableError`, with the reason, for what cannot be acted out.
    """
    _refuse(_simulated_only(scenario))
    if machine.nvshmem and not (scenario.stack.nvshmem or scenario.stack.torch):
        scenario = scenario.override({"stack.nvshmem": machine.nvshmem})
    if scenario.cluster.topology is None:
        if scenario.cluster != Cluster():
            raise InputError("cluster.topology is missing; leave out all of [cluster] to ask about this machine")
        job = _on_this_machine(scenario, None, machine)
        _refuse(_software_mismatch(job, predict(job), machine))
        return job

    stated = resolve(scenario)
    _refuse(_hardware_mismatch(stated, machine))
    predicted = predict(stated)
    _refuse(_software_mismatch(stated, predicted, machine))
    crosses_nics = stated.workload.mode == "engram" or np.ptp(build_trial.p2p_groups(stated))
    if crosses_nics and build_trial.emulates_nics(stated, machine):
        return stated
    job = _on_this_machine(scenario, stated, machine)
    if (there := cause(predicted)) != (here := cause(predict(job))):
        _refuse(f"on its hardware it ends in {there or 'success'}, and on this one in {here or 'success'}")
    return job


def _refuse(reason: str | None) -> None:
    if reason:
        raise UnavailableError(f"this machine cannot represent the scenario: {reason}")


def _simulated_only(scenario: Scenario) -> str | None:
    stack, workload = scenario.stack, scenario.workload
    stated = {
        "schedules": scenario.schedules or scenario.schedule is not None,
        "a list of calls": workload.calls or workload.compute_us,
        "rules switched off": stack.unchecked,
        "the network's routing": scenario.cluster.network_routing,
        "a choice of NIC": "nic_per_process" in stack.features or "NVSHMEM_ENABLE_NIC_PE_MAPPING" in stack.env,
        "NVSHMEM's doorbell handler": "NVSHMEM_IBGDA_NIC_HANDLER" in stack.env,
        "a fix that was not merged": stack.features.get("ring_last_sequence_number"),
    }
    return next(
        (f"it states {what}, which only the simulator acts on" for what, given in stated.items() if given), None
    )


def _hardware_mismatch(job: AnyJob, machine: gpu.Machine) -> str | None:
    topology, startup = job.topology, build_trial.startup_of(job)
    has_nics, uses_fabric = any(topology.nics), startup.fabric_handle != "unused" and job.workload.mode != "engram"
    if topology.num_nodes != machine.num_hosts and (machine.launcher or not has_nics):
        return f"it has {topology.num_nodes} nodes, and ranks were started on {machine.num_hosts}"
    if (uses_fabric or topology.nvlink_spans_nodes) and topology.hosts.imex_channel != machine.has_imex_channel:
        return f"{'this machine' if machine.has_imex_channel else 'it'} has an IMEX channel, and the other has none"
    # The portable build runs on any later GPU, and the driver's answer about a fabric handle is the same on all.
    if topology.gpu.sm_version // 10 != machine.capability[0] and not (startup.portable or uses_fabric):
        return f"it names the {topology.gpu.name}, and this machine has the {machine.gpu_name}"
    if machine.num_gpus > 1 and topology.has_full_nvlink != machine.nvlink:
        return f"its GPUs are joined by {'NVLink' if topology.has_full_nvlink else 'PCIe'}, and this machine's are not"
    if machine.num_nics and not has_nics and "NVSHMEM_HCA_LIST" not in job.stack.env:
        return "it has no RDMA NIC, and this machine has some. Hide them with stack.env.NVSHMEM_HCA_LIST"
    return None


def _software_mismatch(job: AnyJob, predicted: Result, machine: gpu.Machine) -> str | None:
    failure = cause(predicted)
    if reason := fault_injection.why_not(job):
        return reason
    if failure and (failure not in REPRODUCED_BY or (failure in SILENCES and not job.stated.fault)):
        return f"it ends in {failure}, which comes of the library's own code or build, and not of epsim's kernels"
    if job.workload.mode == "engram":
        return "an Engram fetch runs in one process" if machine.launcher else None
    if not failure and job.stack.library != "deepep-v1" and job.topology.num_nodes > 1:
        return f"the kernels stand in for {job.stack.library} only within one node"
    return None


def _on_this_machine(scenario: Scenario, stated: AnyJob | None, machine: gpu.Machine) -> AnyJob:
    """The same software and work, on a graph of the GPUs that are really here."""
    num_hosts = machine.num_hosts
    settings: dict[str, object] = {}
    default_ep = machine.launcher.num_ranks if machine.launcher else max(machine.num_gpus, 2)
    ep = stated.workload.ep if stated else scenario.workload.ep or default_ep
    num_gpus = min(ep, machine.num_gpus * num_hosts)
    if ep % num_gpus or num_gpus % num_hosts:
        raise UnavailableError(f"{ep} ranks do not share this machine's {num_gpus} GPUs evenly")
    if stated:
        features = stated.features.model_dump(include=set(_BUILD_SWITCHES))
        settings = {f"stack.features.{name}": value for name, value in features.items()}
    emulated_nics = stated.topology.nics_per_node if stated else int(scenario.workload.mode == "engram")
    layout = Layout(
        gpu=_part(machine),
        gpus_per_node=num_gpus // num_hosts,
        nvswitches=int(machine.nvlink),
        nics_per_node=machine.num_nics or emulated_nics,
        imex_channel=machine.has_imex_channel,
    )
    cluster = Cluster(topology=build_graph(layout, num_hosts), ranks_per_gpu=ep // num_gpus)

    def resolved(settings: dict[str, object]) -> AnyJob:
        return resolve(scenario.override(settings | {"workload.ep": ep}).model_copy(update={"cluster": cluster}))

    job = resolved(settings)
    if job.workload.mode == "normal" and getattr(job.options, "num_sms", 0) > job.topology.num_sms:
        return resolved(settings | {"stack.options.num_sms": job.topology.num_sms // 2 * 2})  # A rank's share.
    return job


def _part(machine: gpu.Machine) -> Gpu:
    """The shipped description of this GPU, with what it really has."""
    if name := part_catalogue.gpu_called(machine.gpu_name):
        real = {"num_sms": machine.num_sms, "orders_rdma_writes": machine.orders_rdma_writes}
        return part_catalogue.gpu(name).model_copy(update=real | {"memory_gib": machine.memory_bytes / 2**30})
    raise UnavailableError(
        f"there is no description of the {machine.gpu_name}; add one to {part_catalogue.PARTS / 'gpus'}"
    )
