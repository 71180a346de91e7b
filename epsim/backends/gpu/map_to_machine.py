"""Decides whether this machine can represent a scenario, and returns the job that it then runs."""

from dataclasses import replace

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import microbenchmarks
from epsim.backends.gpu.check_trial import check_ranks
from epsim.backends.gpu.gpu_job import GpuJob, backend_settings
from epsim.backends.gpu.kernel_choice import Kernels
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.machine_topology import UnknownGpuError, machine_cluster, with_similar_gpu
from epsim.backends.gpu.match_install import with_installed_settings
from epsim.backends.gpu.observed_result import MISSING_PEER_CAUSES, observable_failures
from epsim.backends.gpu.reasons_to_refuse import (
    changed_failure,
    hardware_mismatch,
    simulator_only_setting,
    software_mismatch,
)
from epsim.backends.sim.predict import predict
from epsim.engine.world import World
from epsim.formats.result import failure_cause
from epsim.formats.scenario import Cluster, Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob


def map_to_machine(scenario: Scenario, machine: Machine, kernels: Kernels = "epsim") -> GpuJob:
    """Returns the job to run on `machine`, or raises `UnavailableError` with the reason why there is none.

    A scenario with no topology asks about this machine. A scenario whose traffic crosses software NICs keeps its own
    cluster. In any other, the ranks move to the GPUs that are really here.
    """
    _refuse_if(simulator_only_setting(scenario))
    if machine.nvshmem and not (scenario.stack.nvshmem or scenario.stack.torch):
        scenario = scenario.override({"stack.nvshmem": machine.nvshmem})
    as_stated, unverified = scenario, tuple[str, ...]()
    if kernels == "installed" and scenario.workload.mode != "engram":
        scenario, unverified = with_installed_settings(scenario)
    if scenario.cluster.topology is not None:
        gpu_job = _map_cluster(scenario, machine, kernels)
        if scenario is not as_stated and (as_stated.stack.version or as_stated.expect):
            _refuse_if(
                changed_failure(
                    predict(resolve(as_stated)), "as it is written", gpu_job.predicted, "with the installed library"
                )
            )
    elif scenario.cluster != Cluster():
        raise InputError("cluster.topology is missing; leave out all of [cluster] to ask about this machine")
    else:
        gpu_job = _job_on_machine(scenario, None, machine, kernels)
    _refuse_if(software_mismatch(gpu_job))
    gpu_job = replace(gpu_job, unverified_features=unverified)
    return _with_limits_of_prediction(gpu_job, asks_about_machine=scenario.cluster.topology is None)


def _map_cluster(scenario: Scenario, machine: Machine, kernels: Kernels) -> GpuJob:
    job = resolve(scenario)
    _refuse_if(hardware_mismatch(job, machine, kernels))
    if job.workload.mode != "engram":
        check_ranks(job.workload.ep, machine)
    original = _predict(job, machine, kernels)
    if original.crosses_software_nics:
        fitted = _fit_sms(job, machine)
        return _predict(resolve(scenario.override(fitted)), machine, kernels) if fitted else original
    _refuse_if(software_mismatch(original))
    moved = _job_on_machine(scenario, job, machine, kernels)
    _refuse_if(changed_failure(original.predicted, "on its own hardware", moved.predicted, "on this machine"))
    return moved


def _predict(job: AnyJob, machine: Machine, kernels: Kernels) -> GpuJob:
    job = replace(job, may_share_gpu=True)
    world = World(job)
    return GpuJob(job=job, machine=machine, kernels=kernels, world=world, predicted=predict(job, world))


def _refuse_if(reason: str | None) -> None:
    if reason:
        raise UnavailableError(f"this machine cannot represent the scenario: {reason}")


def _with_limits_of_prediction(gpu_job: GpuJob, *, asks_about_machine: bool) -> GpuJob:
    """Says why the run is not compared, if the predicted failure is not one of the kernels that will run."""
    job, cause = gpu_job.job, failure_cause(gpu_job.predicted)
    if cause is None or gpu_job.why_not_compared:
        return gpu_job
    failure = f"{job.stack.library} is predicted to end in {cause}"
    if gpu_job.kernels == "installed":
        if gpu_job.is_fetch and gpu_job.predicted.outcome == "abort":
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
    if asks_about_machine and not gpu_job.is_fetch and (shown_as is None or is_unasked_build):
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
