"""The GPU backend: the scenario's work on this machine, beside the prediction for this machine."""

from epsim.backends import comparison, gpu
from epsim.backends.gpu import build_trial, engram_fetch, microbenchmarks, result_log, time_formula
from epsim.backends.gpu.map_to_machine import map_to_machine
from epsim.backends.sim.predict import predict
from epsim.engine.world import World
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob


def measure(scenario: Scenario) -> Result:
    """Raises `UnavailableError` if this machine cannot represent the scenario."""
    if scenario.cluster.topology is not None:
        resolve(scenario)  # Bad input is bad on any machine.
    machine = gpu.detect()
    job = map_to_machine(scenario, machine)
    measured, predicted, differences = (_fetch if job.workload.mode == "engram" else _exchange)(job, machine)
    tolerance = scenario.expect.tolerance if scenario.expect else None
    differences = [*comparison.disagreements(measured, predicted, tolerance=tolerance), *differences]
    result = measured.model_copy(
        update={
            "predicted": predicted,
            "agrees": not differences,
            "disagreements": tuple(differences),
            "filled_in": predicted.filled_in,
            "machine": machine.description(),
        }
    )
    if not (machine.launcher and machine.launcher.rank):
        result_log.append(scenario, result)
    return result


def _fetch(job: AnyJob, machine: gpu.Machine) -> tuple[Result, Result, list[str]]:
    world = World(job)
    predicted, fetched = predict(job, world), engram_fetch.fetch(job, machine)
    if fetched.stranded is None:
        return fetched.result, predicted, []
    [qps] = world.all_queue_pairs
    stranded = (qps.reserved.ravel() - qps.rung).reshape(fetched.stranded.shape)
    return fetched.result, predicted, list(comparison.stranded_disagreements(fetched.stranded, stranded))


def _exchange(job: AnyJob, machine: gpu.Machine) -> tuple[Result, Result, list[str]]:
    predicted = predict(job)
    faulty = {rank for fault in job.stated.fault for rank in fault.rank}
    measured = comparison.explained(gpu.run(job, machine), predicted, faulty=faulty)
    if predicted.outcome != "ok":
        return measured, predicted, []
    trial = build_trial.build_trial(job, machine)
    if not time_formula.covers(trial, machine):
        note = "the predicted times are of the library's own kernels"
    elif calibration := microbenchmarks.load(machine):
        note = "the predicted times are of these kernels, from this machine's micro-benchmarks"
        phases = time_formula.predict(trial, machine, calibration)
        predicted = predicted.model_copy(update={"phases": phases, "evidence": "calibrated", "evidence_notes": (note,)})
    else:
        note = "the predicted times are of the library's own kernels until `epsim calibrate --backend gpu` has run"
    return measured.model_copy(update={"evidence_notes": (*measured.evidence_notes, note)}), predicted, []
