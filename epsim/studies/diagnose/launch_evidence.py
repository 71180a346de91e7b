"""Finds a run's launch line in its logs, and adds its predicted failures and its warnings to the diagnosis."""

from collections.abc import Collection, Sequence
from pathlib import Path

from epsim._util.errors import InputError
from epsim.formats.result import Result, failure_cause
from epsim.formats.scenario import Scenario
from epsim.inputs.launch import LaunchFile, LaunchOptions, read_launch
from epsim.inputs.resolve import resolve
from epsim.libraries.vendor import broken_rule
from epsim.studies.diagnose.run_facts import RunFacts


def find_launch(logs: Sequence[Path], stated: Scenario) -> tuple[LaunchFile | None, list[str]]:
    """Returns the launch of the first log that shows one, and a note for each log whose launch cannot be read."""
    keys = stated.model_dump(include={"cluster", "stack", "workload", "calibration"}, exclude_unset=True)
    notes: list[str] = []
    for log in logs:
        try:
            if launch := read_launch(log, LaunchOptions(settings=keys, assumes_default_variables=True)):
                return launch, notes
        except InputError as error:
            notes.append(f"the launch arguments were not used: {error}")
    return None, notes


def predict_launch(launch: LaunchFile, logged_ids: Collection[str], facts: RunFacts) -> Result | None:
    """Returns the result of the phase that fails as the logs do.

    If none does, another failure counts only if the user named the topology and the input shows the variables.
    """
    from epsim.backends.launch_runner import LaunchRunner  # It loads the simulator, which most logs do not need.

    if launch.why_no_run or not launch.scenario:
        return None
    runner = LaunchRunner(launch)
    # A server captures decode's CUDA graphs at its start, before any prefill.
    is_capturing = facts.values("run.capturing_graph") == {"true"}
    for case in sorted(runner.cases, key=lambda name: is_capturing and not name.startswith("decode")):
        finding = launch.refusal or broken_rule(resolve(runner.cases[case]))
        if finding and finding.id in logged_ids:
            return runner.result(case)
    deployments = [server.deployment for server in launch.servers]
    is_complete = not any(each.hardware.is_assumed or each.is_logged for each in deployments)
    return runner.worst_result if is_complete and failure_cause(runner.worst_result) else None


def launch_notes(launch: LaunchFile) -> list[str]:
    """Returns the launch's own warnings, any of which may bear on a failure."""
    findings = [finding for server in launch.servers for finding in server.deployment.findings]
    findings += [
        each for server in launch.servers for calls in server.calls_by_case.values() for each in calls.findings
    ]
    relevant = (finding for finding in findings if finding.id not in ("no-dispatch", "version-matters"))
    notes = list(dict.fromkeys(f"from the launch arguments: {each.message}. {each.fix}" for each in relevant))
    if any(server.deployment.is_logged for server in launch.servers):
        notes.append(
            "a log does not show variables, so sizes assume their defaults; --scenario takes the launch script"
        )
    return notes
