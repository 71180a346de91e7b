"""Decides whether this machine can represent a scenario, and returns the job that it then runs."""

from dataclasses import replace

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import microbenchmarks
from epsim.backends.gpu.check_trial import check_ranks
from epsim.backends.gpu.fault_injection import why_faults_are_unsupported
from epsim.backends.gpu.gpu_job import GpuJob, backend_settings, installed_library
from epsim.backends.gpu.kernel_choice import Kernels
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.machine_topology import UnknownGpuError, machine_cluster, with_similar_gpu
from epsim.backends.gpu.match_install import with_installed_settings
from epsim.backends.gpu.observed_result import MISSING_PEER_CAUSES, observable_failures
from epsim.backends.sim.predict import predict
from epsim.engine.world import World
from epsim.formats.result import failure_cause
from epsim.formats.scenario import Cluster, Expect, Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob


def map_to_machine(scenario: Scenario, machine: Machine, kernels: Kernels = "epsim") -> GpuJob:
    """Returns the job to run on `machine`, or raises `UnavailableError` with the reason why there is none.

    A scenario with no topology asks about this machine. A scenario whose traffic crosses software NICs keeps its own
    cluster. In any other, the ranks move to the GPUs that are really here.
    """
    _refuse_if(_simulator_only_setting(scenario))
    if machine.nvshmem and not (scenario.stack.nvshmem or scenario.stack.torch):
        scenario = scenario.override({"stack.nvshmem": machine.nvshmem})
    as_stated, unverified = scenario, tuple[str, ...]()
    if kernels == "installed" and scenario.workload.mode != "engram":
        scenario, unverified = with_installed_settings(scenario)
    if scenario.cluster.topology is not None:
        gpu_job = _map_cluster(scenario, machine, kernels)
        if scenario is not as_stated and (as_stated.stack.version or as_stated.expect):
            _refuse_if(_changed_cause(resolve(as_stated), gpu_job, "as it is written", "with the installed library"))
    elif scenario.cluster != Cluster():
        raise InputError("cluster.topology is missing; leave out all of [cluster] to ask about this machine")
    else:
        gpu_job = _job_on_machine(scenario, None, machine, kernels)
    _refuse_if(_software_mismatch(gpu_job))
    gpu_job = replace(gpu_job, unverified_features=unverified)
    return _with_limits_of_prediction(gpu_job, asks_about_machine=scenario.cluster.topology is None)


def _map_cluster(scenario: Scenario, machine: Machine, kernels: Kernels) -> GpuJob:
    job = resolve(scenario)
    _refuse_if(_hardware_mismatch(job, machine, kernels))
    if job.workload.mode != "engram":
        check_ranks(job.workload.ep, machine)
    original = _predict(job, machine, kernels)
    if original.crosses_software_nics:
        fitted = _fit_sms(job, machine)
        return _predict(resolve(scenario.override(fitted)), machine, kernels) if fitted else original
    _refuse_if(_software_mismatch(original))
    moved = _job_on_machine(scenario, job, machine, kernels)
    if (there := failure_cause(original.predicted)) != (here := failure_cause(moved.predicted)):
        _refuse_if(f"it ends in {there or 'success'} on its own hardware, and in {here or 'success'} on this machine")
    return moved


def _predict(job: AnyJob, machine: Machine, kernels: Kernels) -> GpuJob:
    world = World(job)
    return GpuJob(job=job, machine=machine, kernels=kernels, world=world, predicted=predict(job, world))


def _changed_cause(stated: AnyJob, gpu_job: GpuJob, there: str, here: str) -> str | None:
    ends = [f"{result.outcome} ({failure_cause(result)})" for result in (predict(stated), gpu_job.predicted)]
    before, after = (end.replace("ok (None)", "success") for end in ends)
    return None if before == after else f"it ends in {before} {there}, and in {after} {here}"


def _refuse_if(reason: str | None) -> None:
    if reason:
        raise UnavailableError(f"this machine cannot represent the scenario: {reason}")


def _simulator_only_setting(scenario: Scenario) -> str | None:
    values = {
        "workload.calls and compute_us": scenario.workload.calls or scenario.workload.compute_us,
        "stack.unchecked": scenario.stack.unchecked,
    }
    return next((f"only the simulator follows {keys}" for keys, value in values.items() if value), None)


def _hardware_mismatch(job: AnyJob, machine: Machine, kernels: Kernels) -> str | None:
    topology, startup = job.topology, backend_settings(job, kernels).startup(job)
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


def _software_mismatch(gpu_job: GpuJob) -> str | None:
    job, stated = gpu_job.job, gpu_job.job.stated
    if reason := gpu_job.settings.why_unsupported(job) or why_faults_are_unsupported(gpu_job):
        return reason
    has_real_nics = gpu_job.machine.num_nics and not gpu_job.emulates_nics
    if not has_real_nics and (reason := gpu_job.settings.why_needs_real_nics(job)):
        return reason
    has_order = stated.schedules or stated.schedule is not None or stated.cluster.network_routing
    if job.workload.mode == "engram":
        if gpu_job.kernels not in ("epsim", "installed"):
            return "an adapter dispatches and combines, and the scenario is an Engram fetch"
        if has_order:
            return "only the simulator follows schedule, schedules and cluster.network_routing in an Engram fetch"
        return (
            "an Engram fetch runs in one process, so start it without a launcher" if gpu_job.machine.launcher else None
        )
    if has_order and not gpu_job.crosses_software_nics:
        return "only the simulator and the software NIC follow schedule, schedules and cluster.network_routing"
    expect = stated.expect or Expect()
    if gpu_job.crosses_software_nics and (expect.max_time_us or expect.slower_than):
        return "it expects a time, and software NICs are far slower than real ones"
    if gpu_job.kernels == "installed":
        installed = installed_library(job.stack.library)
        if gpu_job.crosses_software_nics and not installed.takes_software_nic:
            return f"its nodes are joined by NICs, and the software NIC does not attach to {job.stack.library}"
        cause = failure_cause(gpu_job.predicted)
        if gpu_job.crosses_software_nics and cause in installed.failures_needing_real_hosts:
            return f"it ends in {cause}, which takes real hosts and NICs to reproduce"
        return installed.why_unsupported(job)
    if gpu_job.kernels != "epsim" and job.workload.experts % job.workload.ep:
        return f"an adapter needs ep ({job.workload.ep}) to divide experts ({job.workload.experts})"
    crosses_nodes = gpu_job.predicted.outcome == "ok" and job.topology.num_nodes > 1
    if gpu_job.kernels == "epsim" and crosses_nodes and not gpu_job.settings.runs_across_nodes:
        return f"epsim's kernels run in place of {job.stack.library} only within one node"
    return None


def _with_limits_of_prediction(gpu_job: GpuJob, *, asks_about_machine: bool) -> GpuJob:
    """Says why the run is not compared, if the predicted failure is not one of the kernels that will run."""
    job, cause = gpu_job.job, failure_cause(gpu_job.predicted)
    if cause is None or gpu_job.why_not_compared:
        return gpu_job
    failure = f"{job.stack.library} is predicted to end in {cause}"
    if gpu_job.kernels == "installed":
        if job.workload.mode == "engram" and gpu_job.predicted.outcome == "abort":
            _refuse_if(f"it ends in {cause}, a check in the library's host code, and only its Engram kernels run here")
        if cause.endswith("-not-modelled"):
            return replace(gpu_job, why_not_compared=f"The simulator does not model this job ({cause}).")
        return gpu_job
    if gpu_job.kernels != "epsim":
        if gpu_job.predicted.outcome != "abort" and job.stated.fault:
            return gpu_job
        return replace(gpu_job, why_not_compared=f"{failure}, which says nothing about the adapter's kernels.")
    shown_as = observable_failures(gpu_job.settings).get(cause)
    if cause in MISSING_PEER_CAUSES and not job.stated.fault:
        shown_as = None
    # Acting out a build that the user never asked for would show nothing about the machine.
    is_unasked_build = shown_as == "gpu-no-rdma" and not job.stated.stack.features
    if asks_about_machine and job.workload.mode != "engram" and (shown_as is None or is_unasked_build):
        return replace(gpu_job, why_not_compared=f"{failure} here, and epsim's own kernels do not have that fault.")
    if shown_as is None:
        _refuse_if(
            f"it ends in {cause}. That failure needs the real library, so use --kernels installed. To time epsim's "
            "kernels on this machine, leave out the topology"
        )
    return gpu_job


def _job_on_machine(scenario: Scenario, original: AnyJob | None, machine: Machine, kernels: Kernels) -> GpuJob:
    """Returns the same software and workload on a graph of this machine. `original` is the job on its own cluster."""
    default_ep = machine.launcher.num_ranks if machine.launcher else max(machine.num_gpus, 2)
    ep = original.workload.ep if original else scenario.workload.ep or default_ep
    settings: dict[str, object] = {"workload.ep": ep}
    if original:
        features = original.features.model_dump(include=set(backend_settings(original, kernels).build_features))
        settings |= {f"stack.features.{name}": value for name, value in features.items()}
    num_software_nics = original.topology.nics_per_node if original else int(scenario.workload.mode == "engram")
    why_not_compared, env = "", scenario.stack.env
    try:
        cluster = machine_cluster(machine, ep, num_software_nics=num_software_nics, env=env)
    except UnknownGpuError as error:
        why_not_compared = f"There is no prediction, because {error}."
        cluster = machine_cluster(with_similar_gpu(machine), ep, num_software_nics=num_software_nics, env=env)

    def resolve_with(settings: dict[str, object]) -> AnyJob:
        return resolve(scenario.override(settings).model_copy(update={"cluster": cluster}))

    job = resolve_with(settings)
    if fitted := _fit_sms(job, machine):
        job = resolve_with(settings | fitted)
    return replace(
        _predict(microbenchmarks.apply_to_job(job, machine), machine, kernels), why_not_compared=why_not_compared
    )


def _fit_sms(job: AnyJob, machine: Machine) -> dict[str, object]:
    """Returns the setting, if one is needed, with which the kernels of all ranks on a GPU are resident together."""
    share = machine.sms_per_rank(job.workload.ep)
    if job.workload.mode == "normal" and getattr(job.options, "num_sms", 0) > share >= 2:
        return {"stack.options.num_sms": share // 2 * 2}
    return {}
