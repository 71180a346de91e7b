"""Builds the job for a scenario. If the mode or EP size is omitted, it prefers one that the library accepts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve.calibration_file import resolve_calibration
from epsim.inputs.resolve.cluster import candidate_ep_sizes, place_ranks, resolve_cluster, warn_of_assumed_hardware
from epsim.inputs.resolve.experts import resolve_experts
from epsim.inputs.resolve.ignored_settings import warn_of_ignored_settings
from epsim.inputs.resolve.software_versions import resolve_software
from epsim.inputs.resolve.unused_hardware import warn_of_unused_hardware
from epsim.inputs.resolve.workload import candidate_modes, resolve_model, resolve_shape
from epsim.job.job import AnyJob, Job
from epsim.job.topology.cluster_layout import ClusterLayout
from epsim.job.topology.custom_wiring import CustomWiring
from epsim.libraries.library import AnyLibrary
from epsim.libraries.rule import Rule, check_all


def resolve(scenario: Scenario) -> AnyJob:
    """Returns the scenario's job, with every file read and every default chosen.

    Raises `InputError` if the scenario is invalid. A scenario that would fail on a real cluster is still valid.
    """
    if scenario.case:
        raise InputError(f"this scenario has cases ({', '.join(scenario.cases())}); run each of `scenario.cases()`")
    stack, workload = scenario.stack, scenario.workload
    # The topology may come from a pipe, so it is read only once.
    read_cluster = cache(partial(resolve_cluster, scenario.cluster))
    needs_vendor = not stack.library and scenario.cluster.topology is not None
    vendor = read_cluster().gpu.vendor if needs_vendor else "nvidia"
    library = libraries.find(stack.library or libraries.default_name(workload.mode, vendor))
    # Only the rules that limit the EP size or the mode may change a default.
    # Avoiding the other rules too would hide what is wrong with the cluster or the stack.
    rule_ids = {
        *(() if workload.ep else library.ep_limit_rule_ids),
        *(() if workload.mode else library.mode_limit_rule_ids),
    }
    rules = [rule for rule in library.rules if rule.id in rule_ids and rule.id not in stack.unchecked]
    job = _choose_job(_candidate_jobs(scenario, read_cluster, library), rules)
    return replace(job, warnings=(*job.warnings, *warn_of_unused_hardware(job, library)))


def _choose_job(candidates: Iterator[AnyJob], rules: Sequence[Rule[AnyJob]]) -> AnyJob:
    """Returns the first candidate that passes the rules, or the very first if none does."""
    preferred = next(candidates)
    if violations := check_all(rules, preferred):
        for job in candidates:
            if not check_all(rules, job):
                return replace(job, warnings=(*job.warnings, _explain_fallback(preferred, job, violations[0])))
    return preferred


def _candidate_jobs(
    scenario: Scenario, read_cluster: Callable[[], ClusterLayout | CustomWiring], library: AnyLibrary
) -> Iterator[AnyJob]:
    """Yields a job for each mode and EP size that the scenario allows, in order of preference."""
    stack, workload, ranks_per_gpu = scenario.stack, scenario.workload, scenario.cluster.ranks_per_gpu or 1
    modes = candidate_modes(workload, library)
    model = resolve_model(workload, modes[0])
    experts = resolve_experts(workload, model)
    cluster = read_cluster()
    software, software_warnings = resolve_software(stack, library, cluster.gpu)
    max_ranks = cluster.num_gpus * ranks_per_gpu
    ep_sizes = [experts.ep] if experts.ep else candidate_ep_sizes(max_ranks, experts.num_physical)
    for mode in modes:
        for ep in ep_sizes:
            topology = place_ranks(cluster, ep, ranks_per_gpu, scenario.cluster.ep_groups or 1)
            job: AnyJob = Job(
                topology=topology,
                workload=resolve_shape(workload, model, experts, mode, topology),
                stack=software,
                options=library.options.parse(stack.options, "stack", "options"),
                features=library.features.parse(stack.features, "stack", "features"),
                stated=scenario,
                warnings=(
                    *software_warnings,
                    *warn_of_assumed_hardware(topology),
                    *warn_of_ignored_settings(stack, library, mode, topology),
                ),
                calibration=resolve_calibration(scenario.calibration),
            )
            yield library.apply_defaults(job)


def _explain_fallback(preferred: AnyJob, chosen: AnyJob, violation: Finding) -> Finding:
    """Tells the user that `chosen` runs because `preferred` breaks one of the library's rules."""
    refused, running = (f"{job.workload.mode} mode at EP{job.workload.ep}" for job in (preferred, chosen))
    if chosen.workload.tokens != preferred.workload.tokens:
        running += f" with its default of {chosen.workload.tokens:,} tokens"
    return Finding(
        id="default-avoided",
        severity="info",
        message=f"this is {running}, since {chosen.stack.library} refuses {refused}: {violation.message}",
        fix="Set workload.mode, ep and tokens to run a different configuration.",
    )
