"""Finds the launch lines in a Kubernetes manifest or a Compose file, with each container's variables."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from epsim._util.errors import InputError
from epsim.inputs.launch.command import LaunchCommand, framework_mention
from epsim.inputs.launch.shell_script import MAX_COMMANDS, ScriptReader
from epsim.inputs.launch.unknown_values import mark_unknown

_MANIFEST_KEY = re.compile(
    r'^[ \t-]*"?(?:apiVersion|containers|services|command|args|run)"?:|\A\s*\{\s*"', re.MULTILINE
)
_TEMPLATE = re.compile(r"\{\{[^{}\n]{1,200}\}\}")
_MAX_YAML_NODES = 200_000


def is_manifest(text: str) -> bool:
    return not text.lstrip().startswith("#!") and bool(_MANIFEST_KEY.search(text))


def parse_yaml(text: str) -> list[Any]:
    """Returns the documents. Raises `InputError` if the text is invalid, or if its aliases make it too large."""
    import yaml  # Every log is searched for a launch line, and few inputs are YAML.

    try:
        documents = list(yaml.safe_load_all(text))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; render the template first" if _TEMPLATE.search(text) else ""
        raise InputError(f"{line}not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None
    pending, num_nodes = list(documents), 0
    while pending:
        if (num_nodes := num_nodes + 1) > _MAX_YAML_NODES:
            raise InputError(f"the YAML has more than the limit of {_MAX_YAML_NODES:,} values")
        node = pending.pop()
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return documents


def read_manifest(text: str, given: Mapping[str, str]) -> list[LaunchCommand]:
    """Returns the containers' launch lines, or else those of the scripts that the file holds as text."""
    documents = [each for each in parse_yaml(text) if isinstance(each, dict | list)]
    tables = [each for document in documents for each in _tables_with_env(document, {}, "")]
    config_maps = {
        str(_field(table, "metadata").get("name")): {str(key): _text(value) for key, value in data.items()}
        for table, _, _ in tables
        if table.get("kind") == "ConfigMap" and (data := _field(table, "data"))
    }
    files = {name: content for data in config_maps.values() for name, content in data.items()}
    commands: list[LaunchCommand] = []
    for table, env, name in tables:
        if len(commands) <= MAX_COMMANDS and table.keys() & {"command", "args", "entrypoint"}:
            commands += _read_container(table, env, name, given, config_maps, files)
    if not commands:
        for table, env, _ in tables:
            for key, script in table.items():
                if isinstance(script, str) and len(commands) <= MAX_COMMANDS and framework_mention().search(script):
                    reader = ScriptReader(env, given, where=str(key))
                    reader.read_script(script)
                    commands += reader.commands
    for command in commands:
        command.files = {**files, **command.files}
    return commands


def _tables_with_env(
    node: object, env: dict[str, str], name: str
) -> Iterator[tuple[dict[Any, Any], dict[str, str], str]]:
    """Yields each table with the variables that it and the tables around it declare, and with the nearest name."""
    if isinstance(node, list):
        for item in node:
            yield from _tables_with_env(item, env, name)
    elif isinstance(node, dict):
        for key in ("envs", "env", "environment"):
            env = env | _read_env(node[key]) if key in node else env
        name = str(node.get("name") or _field(node, "metadata").get("name") or name)
        yield node, env, name
        for key, value in node.items():
            if key == "services" and isinstance(value, dict):
                for service, table in value.items():
                    yield from _tables_with_env(table, env, str(service))
            elif key not in ("env", "envs"):
                yield from _tables_with_env(value, env, name)


def _read_env(declared: object) -> dict[str, str]:
    if isinstance(declared, dict):
        return {str(name): _text(value) for name, value in declared.items() if value is not None}
    env: dict[str, str] = {}
    for entry in declared if isinstance(declared, list) else ():
        if isinstance(entry, dict):
            name = str(entry.get("name"))
            value = mark_unknown(f"${name}") if "valueFrom" in entry else _text(entry.get("value", ""))
            env[name] = _with_references(value, env)
        elif "=" in str(entry):
            name, _, value = str(entry).partition("=")
            env[name] = value
    return env


def _read_container(
    table: Mapping[Any, Any],
    env: dict[str, str],
    name: str,
    given: Mapping[str, str],
    config_maps: Mapping[str, Mapping[str, str]],
    files: Mapping[str, str],
) -> list[LaunchCommand]:
    sources = [
        _field(each, "configMapRef").get("name")
        for each in _items(table.get("envFrom"))
        if "secretRef" not in str(each)
    ]
    env = {key: value for source in sources for key, value in config_maps.get(str(source), {}).items()} | env
    reader = ScriptReader(env, given, where=f"container {name}" if name else "container")
    # Kubernetes's `command` replaces the image's program, as Compose's `entrypoint` does. Compose's `command` does not.
    parts = [table[key] for key in ("entrypoint", "command", "args") if table.get(key)]
    image = [_text(table.get("image", ""))]
    if all(isinstance(part, list) for part in parts):
        words = image + [_with_references(_text(word), {**env, **given}) for part in parts for word in part]
        reader.read_words(words)
        for script in filter(None, (files.get(word.rpartition("/")[2]) for word in words if word.endswith(".sh"))):
            reader.read_script(script)
    else:
        reader.read_script(
            " ".join([*image, *(_text(each) for part in parts for each in _items(part))]).replace("$$", "$")
        )
    for command in reader.commands:
        command.sees_environment &= all(str(source) in config_maps for source in sources) and "env_file" not in table
    return reader.commands


def _with_references(word: str, env: Mapping[str, str]) -> str:
    """Replaces Kubernetes's `$(NAME)`."""
    return re.sub(r"\$\(([A-Z_][A-Z\d_]*)\)", lambda name: env.get(name[1], mark_unknown(f"${name[1]}"))[:4096], word)


def _field(table: object, key: str) -> dict[Any, Any]:
    value = table.get(key) if isinstance(table, dict) else None
    return value if isinstance(value, dict) else {}


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
