"""Turns a scenario into a job: files and presets are read, and what was left out gets a careful operator's choice."""

from typing import Any

from epsim import libraries
from epsim.calibration import read_calibration
from epsim.errors import InputError
from epsim.job import AnyJob, Job
from epsim.resolve.cluster import assumptions, place_ranks
from epsim.resolve.experts import choose_experts
from epsim.resolve.stack import choose_software
from epsim.resolve.workload import choose_mode, choose_model, choose_shape
from epsim.scenario import Scenario, Workload


def resolve(scenario: Scenario) -> AnyJob:
    """Raises `InputError` for a scenario that makes no sense. One that would fail on a cluster is a valid job."""
    if scenario.case:
        raise InputError(f"this scenario has cases ({', '.join(scenario.cases())}); run each of `scenario.cases()`")
    stack, workload = scenario.stack, scenario.workload
    library = libraries.find(stack.library or ("deepep-v2" if workload.mode == "engram" else "deepep-v1"))
    mode = choose_mode(workload, library)
    model = choose_model(workload, mode)
    experts = choose_experts(workload, model)
    topology = place_ranks(scenario.cluster, experts.ep, experts.physical)
    software, warnings = choose_software(stack, library, topology.gpu)
    job: AnyJob = Job(
        topology=topology,
        workload=choose_shape(workload, model, experts, mode, topology),
        stack=software,
        options=library.options.parse(stack.options, "stack", "options"),
        features=library.features.parse(stack.features, "stack", "features"),
        stated=scenario,
        warnings=warnings + assumptions(topology),
        calibration=read_calibration(scenario.calibration),
    )
    return library.complete(job)


def filled_in(job: AnyJob) -> dict[str, Any]:
    """The values that the scenario did not state, by dotted key."""
    stack, stated = job.stack, job.stated.model_dump(exclude_none=True, exclude={"cluster": {"topology"}})
    versions = {key: str(getattr(stack, key)) for key in ("library", "version", "nvshmem", "nccl")}
    options, features = (table.model_dump(exclude_unset=True) for table in (job.options, job.features))
    shape = {key: value for key, value in vars(job.workload).items() if key in Workload.model_fields}
    chosen = {
        "cluster": {"nodes": job.topology.num_nodes},
        "stack": versions | {"env": stack.env, "options": options, "features": features},
        "workload": {key: value for key, value in shape.items() if value or (key in ("seed", "layer") and value == 0)},
    }
    stated_keys = _flatten(stated)
    return {key: value for key, value in _flatten(chosen).items() if key not in stated_keys}


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
