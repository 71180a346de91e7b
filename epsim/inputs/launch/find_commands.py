"""Finds the launch lines in a file, whether it is a script, a manifest, a log or a pasted report."""

import re
from collections.abc import Mapping

from epsim._util.errors import InputError
from epsim._util.pasted_output import strip_prompts
from epsim.inputs.launch.command import LaunchCommand, framework_mention
from epsim.inputs.launch.logged_arguments import read_logged_arguments
from epsim.inputs.launch.manifest import is_manifest, read_manifest
from epsim.inputs.launch.shell_script import MAX_COMMANDS, ScriptReader

MAX_SCRIPT_CHARS = 2**18
_FENCE = re.compile(r"^[ \t]*(?:```|~~~).*", re.MULTILINE)
_LOGICAL_LINE = re.compile(r"(?:.*\\[ \t]*\n)*+.*\n?")
_COMMENT = re.compile(r"(?<!\S)#(?!SBATCH).*")
_SETS_VARIABLE = re.compile(r"\s*(?:export )?[A-Z_][A-Z\d_]*=")
# Word processors and web pages replace these characters.
_TYPOGRAPHY = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "--", "\u2014": "--"}
)


def find_commands(text: str, given: Mapping[str, str]) -> list[LaunchCommand]:
    """Returns the file's launch lines, or else the arguments that its log shows. Raises `InputError`.

    `given` holds the user's values for the variables of a script.
    """
    logged = read_logged_arguments(text)
    if len(text) > MAX_SCRIPT_CHARS and not logged and _starts_as_script(text):
        raise InputError(f"a script or a manifest may have at most {MAX_SCRIPT_CHARS:,} characters")
    if len(text) > MAX_SCRIPT_CHARS or not framework_mention().search(text):
        return logged
    text = _only_code(strip_prompts(text)).translate(_TYPOGRAPHY)
    try:
        commands = read_manifest(text, given) if is_manifest(text) else _read_script(text, given)
    except RecursionError:
        raise InputError("the file is nested too deeply") from None
    except InputError:
        if not logged:
            raise
        commands = []
    if len(commands) > MAX_COMMANDS:
        raise InputError(f"the file has more than {MAX_COMMANDS} launch lines; keep the ones to check")
    if logged:
        # What the framework printed is what it ran with. Only the command shows the variables.
        for command in commands if len(commands) == len(logged) == 1 else ():
            logged[0].env |= command.env
            logged[0].sees_environment = command.sees_environment
    return logged or commands


def _starts_as_script(text: str) -> bool:
    start = text[:MAX_SCRIPT_CHARS]
    return (start.startswith("#!") or is_manifest(start[:4096])) and bool(framework_mention().search(text))


def _only_code(text: str) -> str:
    """Blanks the prose of a Markdown text whose code blocks hold the launch line. Line numbers do not change."""
    parts = _FENCE.split(text)
    if not any(map(framework_mention().search, parts[1::2])):
        return "".join(parts)
    return "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


def _read_script(text: str, given: Mapping[str, str]) -> list[LaunchCommand]:
    """Reads the text as a script. If that finds nothing, reads only the lines that matter, as of a log or of prose."""
    reader = ScriptReader({}, given)
    reader.read_file(text)
    if reader.commands:
        return reader.commands
    reader, number = ScriptReader({}, given), 1
    for line in _LOGICAL_LINE.findall(text):
        if _SETS_VARIABLE.match(line) or framework_mention().search(line):
            reader.read_script(line.strip().strip("`"), first_line=number)
        number += line.count("\n")
    return reader.commands


def find_version(text: str, command: LaunchCommand) -> str | None:
    """Returns the version in the command's own image, or else the only one that the file gives outside of comments."""
    before = "|".join(command.framework.version_patterns) or "(?!)"
    pattern = re.compile(rf"(?:{before})(\d{{1,3}}\.\d{{1,3}}\.\d{{1,3}}(?:\.post\d{{1,3}})?)")
    versions = set(pattern.findall(command.launcher) or pattern.findall(_COMMENT.sub("", text)))
    return versions.pop() if len(versions) == 1 else None
