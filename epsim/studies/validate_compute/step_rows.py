"""Predicts the rows of a table of step times."""

from collections.abc import Sequence
from pathlib import Path

from epsim import libraries
from epsim._util.errors import InputError, UnavailableError
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.compute_tables import StepMeasurement
from epsim.inputs.resolve.workload import resolve_model
from epsim.job.compute.number_formats import KV_FORMATS, WEIGHT_FORMATS, find_format
from epsim.job.compute.step_shape import StepShape
from epsim.libraries.vendor import broken_rule
from epsim.studies.simulation_pool import SimulationPool
from epsim.studies.step.step_setup import StepSetup, check_attention_tp
from epsim.studies.step.step_time import SimulatedStep, simulate_steps


def simulate_rows(
    rows: Sequence[StepMeasurement], pool: SimulationPool, calibration: Path | None = None
) -> list[SimulatedStep | str]:
    """Returns each row's step, or the reason why it has none. `calibration` is that of the communication."""
    outcomes: dict[int, SimulatedStep | str] = {}
    setups = {}
    for index, row in enumerate(rows):
        try:
            setups[index] = _row_setup(row, calibration)
        except (InputError, UnavailableError) as error:
            outcomes[index] = str(error)
    for index, step in zip(setups, simulate_steps(list(setups.values()), pool), strict=True):
        failure = step.whole.fatal_finding
        outcomes[index] = f"{failure.id}: {failure.message}" if failure else step.whole.stages.why_unknown or step
    return [outcomes[index] for index in range(len(rows))]


def _row_setup(row: StepMeasurement, calibration: Path | None = None) -> StepSetup:
    """Returns the row's set-up, in the mode that suits its phase or else in one that accepts its batch.

    Raises `InputError` if the row is invalid or the library refuses it in every mode.
    """
    cluster = {"topology": row.topology, "gpu": row.gpu or None, "nics_per_node": row.nics_per_node}
    workload = {"model": row.model, "ep": row.ep}
    scenario = Scenario.parse(
        {"calibration": calibration, "cluster": cluster, "stack": {"library": row.library}, "workload": workload}
    )
    model = resolve_model(scenario.workload, "normal")
    if not model.architecture:
        raise InputError(f"the model's compute cannot be estimated, because {model.why_no_architecture}")
    check_attention_tp(model, row.attention_tp)
    shape = StepShape(
        phase=row.phase,  # type: ignore[arg-type]
        batch=row.tokens,
        context=row.context,
        weights=find_format(row.weight_dtype or model.architecture.default_weights, WEIGHT_FORMATS),
        kv=find_format(row.kv_dtype, KV_FORMATS),
        attention_tp=row.attention_tp,
        draft_tokens=row.mtp_draft_tokens,
        accepted_tokens=row.mtp_accepted,
    )
    redundant = model.redundant_experts_for(row.ep, row.redundant_experts)
    modes = ("low_latency", "normal") if row.phase == "decode" else ("normal", "low_latency")
    setups = [
        StepSetup(
            scenario=scenario.override({"workload.mode": mode, "workload.redundant_experts": redundant}),
            model=model,
            shape=shape,
            overlaps=(row.overlap,),
            overlaps_host=row.host_overlap,
            has_even_routing=row.even_routing,
        )
        for mode in modes
        if mode in libraries.find(row.library).protocols
    ]
    if setup := next((each for each in setups if not broken_rule(each.job)), None):
        return setup
    refusal = broken_rule(setups[0].job)
    assert refusal
    raise InputError(f"{refusal.id}: {refusal.message}")
