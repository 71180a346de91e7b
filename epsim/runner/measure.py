"""The GPU backend: the scenario's work on this machine, beside the prediction for this machine."""

from epsim import gpu
from epsim.engine.world import World
from epsim.gpu import engram, journal, microbenchmarks, model, staging
from epsim.job import AnyJob
from epsim.resolve import resolve
from epsim.result import Result
from epsim.runner import comparison
from epsim.runner.predict import predict
from epsim.runner.stand_in import stand_in
from epsim.scenario import Scenario


def measure(scenario: Scenario) -> Result:
    """Raises `UnavailableError` if this machine cannot represent the scenario."""
    if scenario.cluster.topology is not None:
        resolve(scenario)  # Bad input is bad on any machine.
    machine = gpu.detect()
    job = stand_in(scenario, machine)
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
    if not (machine.cohort and machine.cohort.rank):
        journal.append(scenario, result)
    return result


def _fetch(job: AnyJob, machine: gpu.Machine) -> tuple[Result, Result, list[str]]:
    world = World(job)
    predicted, fetched = predict(job, world), engram.fetch(job, machine)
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
    trial = staging.trial_of(job, machine)
    if not model.covers(trial, machine):
        note = "the predicted times are of the library's own kernels"
    elif calibration := microbenchmarks.load(machine):
        note = "the predicted times are of these kernels, from this machine's micro-benchmarks"
        phases = model.predict(trial, machine, calibration)
        predicted = predicted.model_copy(update={"phases": phases, "evidence": "calibrated", "evidence_notes": (note,)})
    else:
        note = "the predicted times are of the library's own kernels until `epsim calibrate --backend gpu` has run"
    return measured.model_copy(update={"evidence_notes": (*measured.evidence_notes, note)}), predicted, []
