"""What a run's launch line adds to its diagnosis: facts about the run, and its predicted failures."""

from collections.abc import Collection, Sequence
from pathlib import Path

from epsim._util.errors import InputError
from epsim.backends.launch_runner import LaunchRunner
from epsim.formats.result import Result, failure_cause
from epsim.formats.scenario import Scenario
from epsim.inputs.launch import LaunchFile, LaunchOptions, read_launch
from epsim.inputs.resolve import resolve
from epsim.libraries.vendor import broken_rule
from epsim.studies.diagnose.run_facts import CROSSES_NODES, LIBRARY


def find_launch(logs: Sequence[Path], stated: Scenario) -> tuple[LaunchFile | None, list[str]]:
    """Returns the launch of the first log that shows one, and a note for each log whose launch cannot be read."""
    keys = stated.model_dump(include={"cluster", "stack", "workload", "calibration"}, exclude_unset=True)
    notes: list[str] = []
    for log in logs:
        try:
            if launch := read_launch(log, LaunchOptions(settings=keys)):
                return launch, notes
        except InputError as error:
            notes.append(f"the launch arguments were not used: {error}")
    return None, notes


def launch_facts(launch: LaunchFile) -> dict[str, object]:
    """Returns what the launch lines state, whatever the hardware. A fact may have the value of any phase."""
    facts: dict[str, list[object]] = {"run.framework": [server.framework.name for server in launch.servers]}
    if launch.not_modelled:
        return dict(facts)
    phases = [(each.deployment, calls) for each in launch.servers for calls in each.calls_by_case.values()]
    for key in ("workload.ep", "workload.mode"):
        facts[key] = [(deployment.keys | calls.keys)[key] for deployment, calls in phases]
    if all(deployment.names_library for deployment, _ in phases):
        facts[LIBRARY] = [name for _, calls in phases for name in calls.possible_libraries]
    if all(not deployment.hardware.is_assumed or deployment.flags.nnodes for deployment, _ in phases):
        facts[CROSSES_NODES] = [deployment.crosses_nodes for deployment, _ in phases]
    for name in {name for deployment, _ in phases for name in deployment.env}:
        facts[f"stack.env.{name}"] = [deployment.env.get(name) for deployment, _ in phases]
    return dict(facts)


def predict_launch(launch: LaunchFile, logged_ids: Collection[str]) -> Result | None:
    """Returns the result of the phase that fails as the logs do, or else of any that fails on the stated topology."""
    if launch.why_no_run or not launch.scenario:
        return None
    runner = LaunchRunner(launch)
    for case, scenario in runner.cases.items():
        finding = launch.refusal or broken_rule(resolve(scenario))
        if finding and finding.id in logged_ids:
            return runner.result(case)
    is_assumed = any(server.deployment.hardware.is_assumed for server in launch.servers)
    return None if is_assumed or not failure_cause(runner.worst_result) else runner.worst_result


def launch_notes(launch: LaunchFile) -> list[str]:
    """Returns the launch's own warnings, any of which may bear on a failure."""
    findings = [finding for server in launch.servers for finding in server.deployment.findings]
    findings += [
        each for server in launch.servers for calls in server.calls_by_case.values() for each in calls.findings
    ]
    relevant = (finding for finding in findings if finding.id not in ("no-dispatch", "version-matters"))
    return list(dict.fromkeys(f"from the launch arguments: {each.message}. {each.fix}" for each in relevant))
