"""Turns a launch line's words into its framework's typed flags and variables, and chooses the framework's version."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from epsim import libraries
from epsim._util.errors import InputError
from epsim._util.text_files import read_text
from epsim._util.user_paths import path_exists
from epsim.formats.result import Finding
from epsim.formats.validation import error_context
from epsim.inputs.launch.command import LaunchCommand
from epsim.inputs.launch.manifest import parse_yaml
from epsim.inputs.launch.unknown_values import find_unknown, show_unknown
from epsim.inputs.resolve.ignored_settings import is_tuning_variable
from epsim.libraries.frameworks.framework import CONFIG_FLAG, FlagLifetime

_NAMES = ("model", "served_model_name", "data_parallel_rank")
"""These flags only name something, so they are of use even if a part of them is unknown."""
_MAX_CONFIG_CHARS = 2**18


@dataclass(frozen=True, kw_only=True)
class FrameworkSettings:
    """What epsim understood of one launch line."""

    command: LaunchCommand
    flags: dict[str, Any]
    variables: dict[str, str]
    library_env: dict[str, str]
    """The variables of NCCL, NVSHMEM and the libraries."""
    not_understood: list[str]
    findings: list[Finding]

    def lifetimes_broken_in(self, version: str) -> list[FlagLifetime]:
        """Returns the stated flags and variables that this version does not have."""
        stated = {*self.flags, *self.variables, *(f"{name}={value}" for name, value in self.flags.items())}
        return [
            lifetime
            for lifetime in self.command.framework.lifetimes
            if lifetime.setting in stated and not SpecifierSet(lifetime.versions).contains(version, prereleases=True)
        ]

    def likely_versions(self) -> list[str]:
        """Returns the versions that have most of the stated flags, newest first."""
        misses = {version: len(self.lifetimes_broken_in(version)) for version in self.command.framework.versions}
        return [version for version in reversed(misses) if misses[version] == min(misses.values())]


def read_settings(command: LaunchCommand, folder: Path) -> FrameworkSettings:
    """Raises `InputError` if a value that decides the dispatch is invalid, or known only when the script runs."""
    framework = command.framework
    _add_config_file(command, folder)
    command.flags |= command.given_flags
    _read_json_files(command, folder)
    flags: dict[str, Any] = {}
    not_understood = []
    for name, value in command.flags.items():
        if name not in framework.flags.model_fields:
            if not command.is_logged and not re.fullmatch(framework.unrelated_flags, name):
                not_understood.append(framework.spell(name))
        elif name in _NAMES and find_unknown(value):
            flags[name] = _shown(value)
        elif name in ("nnodes", *framework.launcher_flags, *framework.optional_flags) and find_unknown(value):
            command.sees_nodes &= name != "nnodes"
        else:
            flags[name] = _known_part(framework.spell(name), value, framework.flags.model_fields[name].annotation)
    env = {name: value for name, value in command.env.items() if value}
    variables = {name: _known(name, env[name]) for name in framework.variables.model_fields if name in env}
    known_names = {name for library in libraries.find_all() for name in library.env_variables}
    tuning = {name: value for name, value in env.items() if name in known_names or is_tuning_variable(name)}
    library_env = {name: value for name, value in tuning.items() if not find_unknown(value)}
    not_understood += [name for name in env if name.startswith(framework.variable_prefixes) and name not in variables]
    findings = [*command.findings, *_misspelt(command, not_understood), *_unseen_flags(command)]
    not_understood += [name for name in tuning if name not in library_env]
    if strays := sum(not find_unknown(word) for word in command.stray_words):
        not_understood.append(f"{strays} word{'s' * (strays > 1)} after no flag")
    return FrameworkSettings(
        command=command,
        flags=flags,
        variables=variables,
        library_env=library_env,
        not_understood=not_understood,
        findings=findings,
    )


def _shown(value: Any) -> Any:
    return [show_unknown(each) for each in value] if isinstance(value, list) else show_unknown(value)


def _known_part(name: str, value: Any, annotation: Any) -> Any:
    """Returns a flag's value. Of a table, the keys that epsim does not read are left out, since they may be unknown."""
    if isinstance(value, str) and value.startswith("{") and find_unknown(value):
        with suppress(InputError):
            value = parse_yaml(value)[0]
    if isinstance(value, dict) and (fields := getattr(annotation, "model_fields", None)):
        return {key: _known(f"{name}.{key}", each) for key, each in value.items() if key in fields and each is not None}
    return _known(name, value)


def _known(name: str, value: Any) -> Any:
    if not (unknown := find_unknown(value)):
        return value
    if re.fullmatch(r"\$[A-Za-z_]\w*", unknown.source):
        raise InputError(
            f"{name} depends on {unknown.source}, and the file gives it no plain value. "
            f"Pass --with {unknown.source[1:]}=VALUE"
        )
    addition = f"{name}=VALUE" if name.isupper() else f"'{name} VALUE'"
    raise InputError(f"{name} depends on {unknown.source}, and epsim runs and computes nothing. Pass --with {addition}")


def _misspelt(command: LaunchCommand, names: list[str]) -> Iterator[Finding]:
    framework = command.framework
    known = [framework.spell(name) for name in (*framework.flags.model_fields, *framework.variables.model_fields)]
    for name in names[:200]:
        if close := get_close_matches(name[:100], known, n=1, cutoff=0.94):
            if name.startswith("-"):  # A framework refuses an unknown flag, and ignores an unknown variable.
                command.slips.append(f"{name} looks misspelt")
            message = f"{name} is not understood, and the prediction ignores it"
            yield Finding(id="flag-misspelt", severity="warning", message=message, fix=f"Did you mean {close[0]}?")


def _unseen_flags(command: LaunchCommand) -> Iterator[Finding]:
    """Warns of the words that may hold more flags, and refuses one whose flags a condition decides."""
    open_flags = command.framework.flags.model_fields.keys() - command.given_flags.keys()
    for word in command.stray_words:
        if not (unknown := find_unknown(word)):
            continue
        if unknown.candidates:
            possible = LaunchCommand(framework=command.framework, where="", flags={"model": ""})
            possible.add_words(unknown.candidates)
            if deciding := (possible.flags.keys() & open_flags) - {"model"}:
                _known(command.framework.spell(min(deciding)), word)
        else:
            message = f"the command includes {unknown.source}, and the prediction assumes that this adds no flags"
            yield Finding(id="flags-unseen", severity="warning", message=message, fix="Pass its flags with --with.")


def _add_config_file(command: LaunchCommand, folder: Path) -> None:
    framework = command.framework
    name = command.given_flags.pop(CONFIG_FLAG, command.flags.pop(CONFIG_FLAG, None))
    if not name or command.is_logged:
        return
    flag, base_name = framework.spell(CONFIG_FLAG), str(name).rpartition("/")[2]
    if (text := _read_named_file(str(name), command, folder)) is None:
        raise InputError(
            f"{flag} names {_known(flag, base_name)}, which decides the dispatch. Put that file beside this one"
        )
    lines = []
    for line in text.splitlines():
        # A line that is only an unknown value stands for the lines that the script appends on a condition.
        if (unknown := find_unknown(line)) and show_unknown(line).strip() == unknown.source:
            keys = {framework.aliases.get(word.rstrip(":"), word.rstrip(":")) for word in unknown.candidates}
            if deciding := keys & framework.flags.model_fields.keys():
                _known(min(deciding), line)
        else:
            lines.append(line)
    with error_context(show_unknown(str(name))):
        table = next(iter(parse_yaml("\n".join(lines))), None) or {}
        if not isinstance(table, dict):
            raise InputError("expected a YAML table of settings")
    stated = dict(command.flags)
    for key, value in table.items():
        if value is not None:
            command.set_flag(str(key), value)
    if not framework.config_overrides_flags:
        command.flags |= stated


def _read_json_files(command: LaunchCommand, folder: Path) -> None:
    """Replaces the name of a JSON file by its content, for the flags that take either."""
    for name, value in list(command.flags.items()):
        is_json_file = isinstance(value, str) and value.endswith(".json") and name.endswith("_config")
        if is_json_file and name in command.framework.flags.model_fields:
            command.flags[name] = _read_named_file(value, command, folder)
            if command.flags[name] is None:
                del command.flags[name]
                message = (
                    f"the file of {command.framework.spell(name)} is not here, so the prediction uses the defaults"
                )
                fix = "Put it beside this file."
                command.findings.append(Finding(id="file-not-read", severity="warning", message=message, fix=fix))


def _read_named_file(name: str, command: LaunchCommand, folder: Path) -> str | None:
    """Returns the text of a file that the input itself makes, or else of that file on this machine."""
    base_name = name.rpartition("/")[2]
    if base_name in command.files:
        return command.files[base_name]
    if not (path := next((each for each in (folder / name, folder / base_name) if path_exists(each)), None)):
        return None
    if len(text := read_text(path)) > _MAX_CONFIG_CHARS:
        raise InputError(f"{path}: the file is larger than the limit of {_MAX_CONFIG_CHARS:,} characters")
    return text
