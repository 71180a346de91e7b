"""Builds one scenario from a file's launch lines, with a case for each phase of each distinct server."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.result import Finding, first_fatal
from epsim.formats.scenario import Scenario, Stack
from epsim.formats.validation import error_context
from epsim.inputs.launch.command import LaunchCommand
from epsim.inputs.launch.deploy import ASSUMED_TOPOLOGY, deploy, with_topology
from epsim.inputs.launch.find_commands import find_commands, find_version
from epsim.inputs.launch.framework_settings import FrameworkSettings, read_settings
from epsim.inputs.launch.launch import LaunchedServer, LaunchFile
from epsim.inputs.launch.logged_arguments import read_log_start
from epsim.job.workload.model_presets import MODEL_PRESETS
from epsim.libraries.frameworks.deployment import AnyDeployment, ScenarioKeys
from epsim.libraries.vendor import broken_rule

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_TOPOLOGY_IS_ASSUMED = f"the topology is {ASSUMED_TOPOLOGY}, and defaults depend on it; see --topology"
_OLDER_VERSIONS_TRIED = 6
"""Few run a version that is older still, so a warning about one would mostly distract."""


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """What the user says besides the file."""

    settings: Mapping[str, object] = field(default_factory=dict)
    """Scenario keys, which override those that the launch line gives."""
    additions: Sequence[str] = ()
    """Flags to add to every launch line, and variables as NAME=VALUE."""
    version: str | None = None
    assumes_default_variables: bool = False
    """Whether a variable that the input cannot show has its default, and not a value that works."""


def read_launch(path: Path, options: LaunchOptions) -> LaunchFile | None:
    """Returns the file's launch lines, or None if it has none. Raises `InputError`."""
    text, stated = read_log_start(path), Scenario().override(options.settings)
    words, given = _split_additions(options.additions)
    given = stated.stack.env | given
    with error_context(path):
        if not (commands := find_commands(text, given)):
            return None
        deployments: list[tuple[FrameworkSettings, str | None, AnyDeployment]] = []
        for command in commands:
            with error_context(command.where):
                added = LaunchCommand(framework=command.framework, where="")
                added.add_words(words)
                command.given_flags = added.flags
                command.sees_environment |= options.assumes_default_variables
                command.env |= given
                settings = read_settings(command, path.parent)
                version, deployment = _deploy(settings, options.version or find_version(text, command), stated, path)
            # Each node of a deployment has its own copy of the command.
            if all(_outcome(deployment) != _outcome(other) for _, _, other in deployments):
                _warn_of_lost_variables(deployment, command, commands, text)
                if deployment.hardware.is_assumed:
                    deployment.assumed.append(_TOPOLOGY_IS_ASSUMED)
                deployments.append((settings, version, deployment))
        servers = _name_cases(deployments)
        return LaunchFile(
            servers=servers, scenario=_scenario(servers, stated, options), why_no_run=_why_no_run(servers)
        )


def _split_additions(additions: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    words, variables = [], {}
    for addition in additions:
        if assignment := _VARIABLE.fullmatch(addition):
            variables[assignment[1]] = assignment[2]
        elif not addition.startswith("-"):
            raise InputError(f"--with {addition!r}: expected NAME=VALUE, or flags such as '--tp-size 16'")
        else:
            try:
                words += shlex.split(addition)
            except ValueError as error:
                raise InputError(f"--with {addition!r}: {str(error).lower()}") from None
    return words, variables


def _deploy(
    settings: FrameworkSettings, version: str | None, stated: Scenario, path: Path
) -> tuple[str | None, AnyDeployment]:
    """Deploys in the stated version, or else in the newest one that has the line's flags."""
    framework = settings.command.framework
    if not framework.versions:
        return None, deploy(settings, "0", stated, path.parent)
    if version:
        version = Stack.parse({"version": version}, "framework").version or version
        return version, deploy(settings, version, stated, path.parent)
    newest, *older = settings.likely_versions()
    deployment = deploy(settings, newest, stated, path.parent)
    deployment.assumed.append(f"{framework.title} is {newest}, the newest with these flags; see --framework-version")
    if not deployment.hardware.is_assumed and older:
        failure = _first_failure(deployment)
        for other in older[:_OLDER_VERSIONS_TRIED]:
            there = deploy(settings, other, stated, path.parent)
            if _outcome(there) == _outcome(deployment) or there.not_modelled:
                continue
            if bool(other_failure := _first_failure(there)) != bool(failure):
                what = f"it fails: {other_failure.message}" if other_failure else "it passes every check"
                message = f"the answer depends on the version. With {framework.title} {other}, {what}"
                deployment.report("warning", "version-matters", message, fix="Pass --framework-version.")
                break
    return newest, deployment


def _first_failure(deployment: AnyDeployment) -> Finding | None:
    if (refusal := first_fatal(deployment.findings)) or not deployment.model:
        return refusal
    return next(
        filter(None, (broken_rule(deployment.build_job(each.keys)) for each in deployment.phases.values())), None
    )


def _outcome(deployment: AnyDeployment) -> object:
    keys = {phase: deployment.keys | calls.keys for phase, calls in deployment.phases.items()}
    return keys, deployment.not_modelled, [each.id for each in deployment.findings if each.severity == "fatal"]


def _warn_of_lost_variables(
    deployment: AnyDeployment, command: LaunchCommand, commands: Sequence[LaunchCommand], text: str
) -> None:
    """Warns of the variables that the file sets and that reach no server."""
    names = [*command.framework.variables.model_fields, "NVSHMEM_QP_DEPTH"] if command.sees_environment else []
    for name in names:
        is_assigned = re.search(rf"^[ \t]*(?:export )?{name}=\S", text, re.MULTILINE)
        if is_assigned and all(name not in each.env for each in commands):
            message = f"the file sets {name}, and that does not reach the server"
            fix = "Export it before the launch line. Docker needs -e, and ssh needs it in the remote command."
            deployment.report("warning", "variable-not-passed", message, fix=fix)


def _name_cases(deployments: Sequence[tuple[FrameworkSettings, str | None, AnyDeployment]]) -> list[LaunchedServer]:
    """Names each case after its phase, and after its place in the file too if several servers have that phase."""
    counts, seen = Counter(phase for _, _, each in deployments for phase in each.phases), Counter[str]()
    servers = []
    for settings, version, deployment in deployments:
        where, calls_by_case = settings.command.where, {}
        for phase, calls in deployment.phases.items():
            name = phase if counts[phase] == 1 else f"{phase}, {where}"
            seen[name] += 1
            calls_by_case[name if seen[name] == 1 else f"{name} ({seen[name]})"] = calls
        server = LaunchedServer(
            framework=settings.command.framework,
            where=where,
            version=version,
            deployment=deployment,
            not_understood=settings.not_understood,
            slips=settings.command.slips,
            calls_by_case=calls_by_case,
        )
        servers.append(server)
    return servers


def _scenario(servers: Sequence[LaunchedServer], stated: Scenario, options: LaunchOptions) -> Scenario | None:
    keys_by_case = {
        case: _for_library(server.deployment.keys | calls.keys, stated.stack.library)
        for server in servers
        for case, calls in server.calls_by_case.items()
    }
    if not keys_by_case:
        return None
    first, *others = keys_by_case.values()
    common = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    cases: list[dict[str, Any]] = []
    for name, keys in keys_by_case.items() if others else ():
        own = Scenario().override({key: value for key, value in keys.items() if key not in common})
        cases.append({"name": name} | own.model_dump(mode="json", exclude_unset=True, exclude={"case"}))
    scenario = with_topology(stated).override(common).model_copy(update={"case": tuple(cases)})
    # The framework has read the user's variables, and may have changed them.
    return scenario.override({key: value for key, value in options.settings.items() if not key.startswith("stack.env")})


def _for_library(keys: ScenarioKeys, name: str | None) -> ScenarioKeys:
    """Leaves out the options and features that the library of the user's choice does not have."""
    if not name:
        return keys
    library = libraries.find(name)
    known = {f"stack.options.{each}" for each in library.options.model_fields}
    known |= {f"stack.features.{each}" for each in library.features.model_fields}
    return {key: value for key, value in keys.items() if key in known or not re.match(r"stack\.(opt|feat|unch)", key)}


def _why_no_run(servers: Sequence[LaunchedServer]) -> str:
    for deployment in (server.deployment for server in servers):
        if deployment.phases and not deployment.model and "workload.experts" not in deployment.keys:
            name = repr(deployment.flags.model[-80:]) if deployment.flags.model else "of this launch line"
            presets = ", ".join(MODEL_PRESETS)
            return f"epsim does not know the model {name}. Give --model its config.json, or one of: {presets}"
    return ""
