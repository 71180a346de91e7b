"""Runs a scenario on this machine's GPUs, simulates the same job, and puts the two results side by side."""

from epsim.backends import gpu
from epsim.backends.comparison import Comparison
from epsim.backends.gpu import engram_fetch, microbenchmarks, result_log, time_formula
from epsim.backends.gpu.build_trial import backend_settings, build_trial
from epsim.backends.gpu.map_to_machine import map_to_machine
from epsim.backends.gpu.observed_result import observable_failures
from epsim.backends.sim.predict import predict
from epsim.engine.world import World
from epsim.formats.result import Phase, Result
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob


def run_and_compare(scenario: Scenario) -> Result:
    """Returns what the GPUs did, with the prediction and the comparison in fields of their own.

    Raises `UnavailableError` if this machine cannot represent the scenario.
    """
    if scenario.cluster.topology is not None:
        resolve(scenario)  # Bad input is reported as such on any machine.
    machine = gpu.detect()
    job = map_to_machine(scenario, machine)
    run_job = _run_engram_fetch if job.workload.mode == "engram" else _run_dispatch_and_combine
    observed, predicted, comparison = run_job(job, machine)
    result = observed.model_copy(
        update={
            "filled_in": predicted.filled_in,
            "machine": machine.description(),
            "predicted": predicted,
            "agrees": not comparison.disagreements,
            "compared": tuple(comparison.compared),
            "disagreements": tuple(comparison.disagreements),
            "comparison_notes": tuple(comparison.notes),
        }
    )
    if not (machine.launcher and machine.launcher.rank):
        result_log.append(scenario, result)
    return result


def _run_engram_fetch(job: AnyJob, machine: gpu.Machine) -> tuple[Result, Result, Comparison]:
    world, comparison = World(job), Comparison()
    predicted, fetch = predict(job, world), engram_fetch.fetch(job, machine)
    # A fetch tells a hang from a timeout by its QPs' counters, so its outcome must be the predicted one exactly.
    comparison.compare_outcomes(fetch.result, predicted, observable={}, faulty_ranks=())
    if fetch.stranded is not None:
        [qps] = world.all_queue_pairs
        stranded = (qps.reserved.ravel() - qps.rung).reshape(fetch.stranded.shape)
        comparison.compare_stranded_requests(fetch.stranded, stranded)
    comparison.compare_times(fetch.result.phases, predicted.phases, tolerance=_tolerance(job))
    return fetch.result, predicted, comparison


def _run_dispatch_and_combine(job: AnyJob, machine: gpu.Machine) -> tuple[Result, Result, Comparison]:
    predicted, observed, comparison = predict(job), gpu.run(job, machine), Comparison()
    faulty_ranks = {rank for fault in job.stated.fault for rank in fault.rank}
    observable = observable_failures(backend_settings(job))
    comparison.compare_outcomes(observed, predicted, observable=observable, faulty_ranks=faulty_ranks)
    if not (observed.outcome == predicted.outcome == "ok" and any(p.time_us for p in observed.phases.values())):
        return observed, predicted, comparison
    if formula_phases := _formula_phases(job, machine):
        source = "the formula for epsim's kernels"
        comparison.compare_times(observed.phases, formula_phases, tolerance=_tolerance(job), source=source)
        times = " and ".join(f"{phase.time_us:.1f} us for {name}" for name, phase in formula_phases.items())
        comparison.notes.append(f"From this GPU's micro-benchmarks, {source} gives {times}. It is not the simulator.")
    else:
        comparison.compare_times(observed.phases, predicted.phases, tolerance=_tolerance(job))
    comparison.notes.append(
        f"The simulator's times are for {job.stack.library}'s kernels, and epsim's own kernels ran."
    )
    return observed, predicted, comparison


def _formula_phases(job: AnyJob, machine: gpu.Machine) -> dict[str, Phase] | None:
    """Returns the formula's times, if it covers this job and `epsim calibrate --backend gpu` has run here."""
    trial = build_trial(job, machine)
    if time_formula.covers(trial, machine) and (calibration := microbenchmarks.load(machine)):
        return time_formula.predict(trial, machine, calibration)
    return None


def _tolerance(job: AnyJob) -> float | None:
    return job.stated.expect.tolerance if job.stated.expect else None
