"""Finds a framework's program among a command's words, and splits the words after it into flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, get_args, get_origin

from epsim.formats.result import Finding
from epsim.inputs.launch.unknown_values import find_unknown
from epsim.libraries.frameworks import find_frameworks
from epsim.libraries.frameworks.framework import CONFIG_FLAG, AnyFramework

_FLAG = re.compile(r"--?([A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_HOLDS_FLAGS = re.compile(r"^\$\{?(?:\w*(?:ARG|FLAG|OPT|EXTRA|PARAM)|[@*]|\w+\[)", re.IGNORECASE)
_ONLY_MENTIONS = {"echo", "printf", "grep", "pgrep", "pkill", "kill", "killall", "ps", "which", "pip", "pip3"}
_DROPS_ENVIRONMENT = {"docker", "podman", "nerdctl", "ssh", "pdsh"}


@dataclass(kw_only=True)
class LaunchCommand:
    """One command that starts a framework, or the arguments that a framework printed."""

    framework: AnyFramework
    where: str
    """Its line in a script or a log, or its container in a manifest."""
    flags: dict[str, Any] = field(default_factory=dict)
    """The values by the framework's own field names, and by their names with underscores for other flags."""
    stray_words: list[str] = field(default_factory=list)
    """The words that belong to no flag. An unknown one may hold flags."""
    env: dict[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """The files that the script or the manifest itself makes, by their base names."""
    given_flags: dict[str, Any] = field(default_factory=dict)
    """The flags that the user added, which replace the file's."""
    launcher: str = ""
    """The words up to the program, which may include a container's image."""
    is_logged: bool = False
    sees_environment: bool = True
    sees_nodes: bool = True
    assumed: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    slips: list[str] = field(default_factory=list)
    """The typing errors that epsim reads past, but that would stop the real command."""

    @property
    def offloads_weights(self) -> bool:
        """A log prints such a flag even when it is off, as None, 0 or -1."""
        values = (str(self.flags.get(name)) for name in self.framework.offloading_flags)
        return any(not re.fullmatch(r"None|[0.]*|-1", value) for value in values)

    def set_flag(self, name: str, value: object) -> None:
        """Sets a flag under any of its spellings. A dotted name sets one key of a flag's JSON value."""
        name, _, key = name.replace("-", "_").partition(".")
        name = self.framework.aliases.get(name, name)
        if key:
            earlier = self.flags.get(name)
            value = (earlier if isinstance(earlier, dict) else {}) | {key: value}
        self.flags[name] = value

    def add_words(self, words: Sequence[str]) -> None:
        """Reads flags as argparse would. A later one replaces an earlier one."""
        groups: list[tuple[str, list[str]]] = [("", [])]
        for word in words:
            if flag := _FLAG.fullmatch(word):
                groups.append((flag[1], [] if flag[2] is None else [flag[2]]))
            elif word.strip():
                groups[-1][1].append(word)
        for name, values in groups:
            for word in self._take_values(self._full_name(name.replace("-", "_")), values) if name else values:
                is_model = "model" not in self.flags and not _may_hold_flags(word) and not self.framework.telling_flags
                if is_model:
                    self.flags["model"] = word
                else:
                    self.stray_words.append(word)

    def _full_name(self, name: str) -> str:
        """Returns the flag that an abbreviation stands for, or else the name itself."""
        framework = self.framework
        names = {each: each for each in framework.flags.model_fields} | dict(framework.aliases)
        if not framework.takes_abbreviations or name in names or re.fullmatch(framework.unrelated_flags, name):
            return name
        meanings = {meaning for each, meaning in names.items() if each.startswith(name)}
        return meanings.pop() if len(meanings) == 1 and len(name) > 3 else name

    def _take_values(self, name: str, values: list[str]) -> list[str]:
        """Sets the flag to as many of the words as it takes, and returns the rest."""
        fields, aliases = self.framework.flags.model_fields, self.framework.aliases
        if name.startswith("no_") and name.removeprefix("no_") in fields:
            self.set_flag(name.removeprefix("no_"), False)
            return values
        known = fields.get(aliases.get(name, name))
        if not values or (known and known.annotation is bool and values[0].lower() not in ("true", "false")):
            self.set_flag(name, True)
            return values
        if known and not _is_list(known.annotation):
            self.set_flag(name, values[0])
            return values[1:]
        count = next((index for index, word in enumerate(values) if _may_hold_flags(word)), len(values))
        count = max(count, 1) if known or name in (CONFIG_FLAG, *aliases) or "." in name else count
        self.set_flag(name, values[0] if count == 1 else values[:count])
        return values[count:]


def _is_list(annotation: object) -> bool:
    return get_origin(annotation) is list or any(map(_is_list, get_args(annotation)))


def _may_hold_flags(word: str) -> bool:
    """Returns whether a word is unknown, and its name or its possible values suggest a list of flags."""
    unknown = find_unknown(word)
    if unknown and unknown.candidates:
        return any(_FLAG.fullmatch(each) for each in unknown.candidates)
    return bool(unknown and _HOLDS_FLAGS.search(unknown.source))


@cache
def framework_mention() -> re.Pattern[str]:
    """Returns a pattern for a quick test of whether a text can hold a launch line."""
    patterns = []
    for framework in find_frameworks():
        telling = [flag.replace("_", "[-_]") for flag in framework.telling_flags]
        patterns += telling or [program.split()[0] for program in framework.programs]
        patterns += [framework.image] if framework.image else []
    return re.compile("|".join(patterns))


def read_command(words: list[str], env: Mapping[str, str], where: str) -> LaunchCommand | None:
    """Returns the framework's command in the words, whatever launchers come before it, or None if there is none."""
    if not words or words[0] in _ONLY_MENTIONS or not (found := _find_program(words)):
        return None
    framework, start, end = found
    command = LaunchCommand(framework=framework, where=where, env=environment_after(words[:start], env))
    command.sees_environment = not any(word.startswith("--env-file") for word in words[:start])
    # Dynamo's operator adds the flags that spread a worker over nodes.
    command.sees_nodes = not words[start].startswith("dynamo")
    command.launcher = " ".join(words[:end])
    # With `--entrypoint vllm`, the subcommand follows the image.
    command.add_words(words[end + 1 :] if words[end : end + 1] == ["serve"] else words[end:])
    if not command.flags or "help" in command.flags or "h" in command.flags:
        return None
    launcher = LaunchCommand(framework=framework, where=where)
    launcher.add_words(words[:start])
    if framework.launcher_flags and "SLURM_NNODES" in env and words[0] == "srun":
        command.flags["nnodes"] = env["SLURM_NNODES"]
    command.flags |= {name: launcher.flags[name] for name in framework.launcher_flags if name in launcher.flags}
    return command


def _find_program(words: Sequence[str]) -> tuple[AnyFramework, int, int] | None:
    """Returns the framework, and the range of the words that name its program or else its image."""
    flags = {flag[1].replace("-", "_") for word in words if (flag := _FLAG.fullmatch(word))}
    names = [word.rpartition("/")[2] for word in words]
    frameworks = [each for each in find_frameworks() if not each.telling_flags or flags & set(each.telling_flags)]
    candidates = [(each, program.split()) for each in frameworks for program in each.programs]
    candidates += [(each, [each.image]) for each in frameworks if each.image]
    for framework, patterns in candidates:
        for start in range(len(words) - len(patterns) + 1):
            if all(re.fullmatch(pattern, names[start + index]) for index, pattern in enumerate(patterns)):
                return framework, start, start + len(patterns)
    return None


def environment_after(launcher_words: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that reach a program behind launchers such as env, srun, mpirun, ssh and docker."""
    passed = dict(env) if _DROPS_ENVIRONMENT.isdisjoint(launcher_words) else {}
    for previous, word in pairwise(["", *launcher_words]):
        is_list = word.startswith("--export=") or previous == "--export"
        for part in word.removeprefix("--export=").split(",") if is_list else [word]:
            if assignment := _ASSIGNMENT.fullmatch(part):
                passed[assignment[1]] = assignment[2]
            elif previous in ("-e", "--env") and part in env:
                passed[part] = env[part]
    return passed
