"""Turns a scenario into a job: files and presets are read, and what was left out gets a careful operator's choice."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.formats.scenario import Scenario, Workload
from epsim.inputs.resolve.calibration import choose_calibration
from epsim.inputs.resolve.cluster import assumptions, describe_cluster, place_ranks, widths_to_try
from epsim.inputs.resolve.experts import choose_experts
from epsim.inputs.resolve.stack import choose_software, without_effect
from epsim.inputs.resolve.workload import choose_model, choose_shape, modes_to_try
from epsim.job.job import AnyJob, Job
from epsim.libraries.library import AnyLibrary
from epsim.libraries.rule import check_all


def resolve(scenario: Scenario) -> AnyJob:
    """Raises `InputError` for a scenario that makes no sense. One that would fail on a cluster is a valid job."""
    if scenario.case:
        raise InputError(f"this scenario has cases ({', '.join(scenario.cases())}); run each of `scenario.cases()`")
    stack, workload = scenario.stack, scenario.workload
    library = libraries.find(stack.library or ("deepep-v2" if workload.mode == "engram" else "deepep-v1"))
    # Only these rules steer a default. Dodging the others would hide what is wrong with the cluster or the stack.
    limits = {*(() if workload.ep else library.limits_ep), *(() if workload.mode else library.limits_mode)}
    rules = [rule for rule in library.rules if rule.id in limits and rule.id not in stack.unchecked]
    jobs = _jobs(scenario, library)
    usual = next(jobs)
    if refusals := check_all(rules, usual):
        for job in jobs:
            if not check_all(rules, job):
                return replace(job, warnings=(*job.warnings, _avoided(usual, job, refusals[0])))
    return usual


def _jobs(scenario: Scenario, library: AnyLibrary) -> Iterator[AnyJob]:
    """One for each mode and width that the scenario leaves open, the usual choice first."""
    stack, workload, ranks_per_gpu = scenario.stack, scenario.workload, scenario.cluster.ranks_per_gpu or 1
    modes = modes_to_try(workload, library)
    model = choose_model(workload, modes[0])
    experts = choose_experts(workload, model)
    cluster = describe_cluster(scenario.cluster)
    software, warnings = choose_software(stack, library, cluster.gpu)
    for mode in modes:
        for ep in [experts.ep] if experts.ep else widths_to_try(cluster.num_gpus * ranks_per_gpu, experts.physical):
            topology = place_ranks(cluster, ep, ranks_per_gpu)
            job: AnyJob = Job(
                topology=topology,
                workload=choose_shape(workload, model, experts, mode, topology),
                stack=software,
                options=library.options.parse(stack.options, "stack", "options"),
                features=library.features.parse(stack.features, "stack", "features"),
                stated=scenario,
                warnings=(*warnings, *assumptions(topology), *without_effect(stack, library, mode, topology)),
                calibration=choose_calibration(scenario.calibration),
            )
            yield library.apply_defaults(job)


def _avoided(usual: AnyJob, chosen: AnyJob, refusal: Finding) -> Finding:
    before, after = (f"{job.workload.mode} mode at EP{job.workload.ep}" for job in (usual, chosen))
    tokens = chosen.workload.tokens
    batch = f" with its default of {tokens:,} tokens" * (tokens != usual.workload.tokens)
    return Finding(
        id="default-avoided",
        severity="info",
        message=f"this is {after}{batch}, since {chosen.stack.library} refuses {before}: {refusal.message}",
        fix="State workload.mode, ep and tokens to run another.",
    )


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
