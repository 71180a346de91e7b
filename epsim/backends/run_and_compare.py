"""Runs scenarios on this machine's GPUs, simulates the same jobs, and puts the two results side by side."""

from collections.abc import Sequence

from epsim.backends import gpu
from epsim.backends.comparison import Comparison
from epsim.backends.gpu import engram, result_log
from epsim.backends.gpu.gpu_job import GpuJob
from epsim.backends.gpu.kernel_choice import parse_kernels
from epsim.backends.gpu.map_to_machine import map_to_machine
from epsim.backends.gpu.observed_result import Observation, observable_failures
from epsim.backends.sim.nic_traffic import nic_bytes
from epsim.formats.result import Finding, Result
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve


def run_and_compare_all(
    scenarios: Sequence[Scenario], kernels: str | type = "epsim", *, timed: bool = True
) -> list[Result]:
    """Returns what the GPUs did, with the prediction and the comparison in fields of their own.

    Consecutive scenarios share their rank processes where they can. Without `timed`, the outputs are only checked.
    Raises `UnavailableError`, before anything runs, if this machine cannot represent one of the scenarios.
    """
    choice = parse_kernels(kernels)
    for scenario in scenarios:
        if scenario.cluster.topology is not None:
            resolve(scenario)  # Bad input is reported as such on any machine.
    machine = gpu.detect()
    gpu_jobs = [map_to_machine(scenario, machine, choice) for scenario in scenarios]
    observations = iter(gpu.run_all([each for each in gpu_jobs if not each.is_fetch], timed=timed))
    results = []
    for scenario, gpu_job in zip(scenarios, gpu_jobs, strict=True):
        if gpu_job.is_fetch:
            observed, comparison = _fetch_and_compare(gpu_job)
        else:
            observation = next(observations)
            observed, comparison = observation.result, _compare(gpu_job, observation)
        results.append(_side_by_side(gpu_job, observed, comparison))
        if not (machine.launcher and machine.launcher.rank):
            result_log.append(scenario, results[-1])
    return results


def _side_by_side(gpu_job: GpuJob, observed: Result, comparison: Comparison) -> Result:
    predicted = gpu_job.predicted
    fields: dict[str, object] = {"filled_in": predicted.filled_in, "machine": gpu_job.machine.description()}
    if gpu_job.kernels == "installed":
        fields["buffer_bytes"] = predicted.buffer_bytes
    if gpu_job.why_not_compared:
        warning = Finding(id="gpu-not-compared", severity="warning", message=gpu_job.why_not_compared)
        return observed.model_copy(update=fields | {"findings": (*observed.findings, warning)})
    return observed.model_copy(
        update=fields
        | {
            "predicted": predicted,
            "agrees": not comparison.disagreements,
            "compared": tuple(comparison.compared),
            "disagreements": tuple(comparison.disagreements),
            "comparison_notes": tuple(comparison.notes),
        }
    )


def _fetch_and_compare(gpu_job: GpuJob) -> tuple[Result, Comparison]:
    predicted, comparison = gpu_job.predicted, Comparison()
    fetch = engram.fetch(gpu_job.job, gpu_job.machine, installed=gpu_job.kernels == "installed")
    # A fetch tells a hang from a timeout by its QPs' counters, so its outcome must be the predicted one exactly.
    comparison.compare_outcomes(fetch.result, predicted, observable={}, faulty_ranks=())
    if fetch.stranded is not None:
        [qps] = gpu_job.world.all_queue_pairs
        stranded = (qps.reserved.ravel() - qps.rung).reshape(fetch.stranded.shape)
        comparison.compare_stranded_requests(fetch.stranded, stranded, tolerance=fetch.stranded_tolerance)
    if fetch.result.outcome == "ok":
        _compare_times(gpu_job, fetch.result, comparison)
    return fetch.result, comparison


def _compare(gpu_job: GpuJob, observation: Observation) -> Comparison:
    job, observed, predicted, comparison = gpu_job.job, observation.result, gpu_job.predicted, Comparison()
    if gpu_job.kernels == "epsim":
        faulty_ranks = {rank for fault in job.stated.fault for rank in fault.rank}
        observable = observable_failures(gpu_job.settings)
        comparison.compare_outcomes(observed, predicted, observable=observable, faulty_ranks=faulty_ranks)
    elif gpu_job.kernels == "installed":
        comparison.compare_library_outcomes(observed, predicted)
        if gpu_job.unverified_features:
            features = ", ".join(gpu_job.unverified_features)
            comparison.notes.append(f"The installed files do not show {features}, so the scenario's value was taken.")
    else:
        comparison.compare_adapter_outcomes(observed, predicted)
    if observation.failed_before_faults and "cause" not in comparison.compared:
        comparison.disagreements.append("the run failed before its faults were injected")
    if not observed.outcome == predicted.outcome == "ok":
        return comparison
    if gpu_job.kernels == "installed" and observation.nic_bytes and (simulated := nic_bytes(gpu_job.world)):
        comparison.compare_nic_bytes(observation.nic_bytes, simulated)
    if any(phase.time_us for phase in observed.phases.values()):
        _compare_times(gpu_job, observed, comparison)
    return comparison


def _compare_times(gpu_job: GpuJob, observed: Result, comparison: Comparison) -> None:
    job = gpu_job.job
    if observed.evidence == "emulated":
        comparison.notes.append("Times were not compared, because the NICs are emulated.")
        return
    tolerance = job.stated.expect.tolerance if job.stated.expect else None
    comparison.compare_times(observed.phases, gpu_job.predicted.phases, tolerance=tolerance)
    if gpu_job.kernels != "installed":
        ran = "epsim's own kernels" if gpu_job.kernels == "epsim" else gpu_job.kernels
        comparison.notes.append(f"The simulator's times are for {job.stack.library}'s kernels, and {ran} ran.")
