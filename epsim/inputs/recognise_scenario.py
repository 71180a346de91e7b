"""Tells epsim's scenarios from other tools' TOML and JSON files, for the pytest plugin.

Other tools' files have clusters and workloads too, and collecting one would break its owner's test suite. A scenario
with a typo must still be collected, so that its error is shown. The plugin sees every such file of every repository,
so the cheapest checks come first, every pattern runs in linear time, and pydantic is imported only at the last step.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from epsim._util import shipped_paths
from epsim._util.errors import InputError

_SEARCHED_BYTES = 2**16
_EARLY_BYTES = 2**13
"""Each search of a large file slows the collection, so most look only this far."""
_REQUIRED_KEYS = (
    (b"workload",),
    (b"cluster", b"stack", b"expect", b"case"),
    (b"topology", b"ep"),
    (b"model", b"hidden"),
)
"""A scenario has one key of each group. If it holds one of epsim's own values, a typo may cost it one group."""
_IS = rb"""["']?[ \t]{0,80}[=:]\s{0,80}"""
_TOPOLOGY = re.compile(rb"top[a-z]{3,6}(?:[].]|" + _IS + rb"""(?:\{|["']([^"'\n]{1,1000})["']))""")
"""Matches the topology key, which may be misspelt. Its group is the value, and is empty if the value is a table."""
_LIBRARY = re.compile(rb"library" + _IS + rb"""["']([\w-]{1,80})["']""")
_OUTCOME = re.compile(rb"outcome" + _IS + rb"""["'](?:ok|abort|hang|timeout|corrupt)["']""")


def is_scenario(path: Path) -> bool:
    """Returns whether the file is meant as an epsim scenario, valid or not."""
    try:
        with path.open("rb") as file:
            head = file.read(_SEARCHED_BYTES).replace(b"\0", b"")  # Without its zero bytes, UTF-16 reads as ASCII.
    except OSError:
        return False
    if b"workload" not in head and b"topology" not in head:
        return False
    found = _TOPOLOGY.findall(head, 0, _EARLY_BYTES) or _TOPOLOGY.findall(head)
    values = {value.decode(errors="replace") for value in found}
    topologies, has_topology_table = values - {""}, "" in values
    presets = topologies & _topology_presets()
    names_library = any(name.decode() in _library_names() for name in _LIBRARY.findall(head, 0, _EARLY_BYTES))
    has_own_value = bool(presets or names_library or _OUTCOME.search(head, 0, _EARLY_BYTES))
    names_topology = any(_is_preset_or_file(name, path.parent) for name in topologies)
    if not (has_own_value or names_topology or has_topology_table or not _has_key(head, b"cluster")):
        return False
    num_missing = sum(not any(_has_key(head, key) for key in group) for group in _REQUIRED_KEYS)
    if num_missing > int(has_own_value) or b'"evidence":' in head:  # A saved result lists scenario keys too.
        return False
    if any("-" in preset for preset in presets):  # Names such as h100-ib are epsim's own, unlike nvl72.
        return True
    return _parses_as_scenario(path, has_own_value=has_own_value, names_topology=names_topology)


def _has_key(head: bytes, key: bytes) -> bool:
    """The key may be quoted, or be part of a dotted key or of a table's header."""
    return bool(re.search(key + rb"""(?<!\w""" + key + rb""")["']?[ \t]{0,80}[].=:]""", head))


def _parses_as_scenario(path: Path, *, has_own_value: bool, names_topology: bool) -> bool:
    from epsim._util.toml_and_json import read_table

    try:
        table = read_table(path)
    except InputError:
        return names_topology
    cases = table.get("case")
    parts = [table, *(case for case in (cases if isinstance(cases, list) else ()) if isinstance(case, dict))]
    if not (has_own_value or names_topology or _can_run(parts, path.parent)):
        return False
    return all(_is_misspelt(key, known) for key, known in _unknown_keys(table))


def _can_run(parts: list[dict[str, Any]], folder: Path) -> bool:
    """Returns whether the file has a topology inline, or states no cluster and so asks about this machine's GPUs."""
    from epsim.job.workload.model_presets import MODEL_ALIASES, MODEL_PRESETS

    if clusters := _tables(parts, "cluster"):
        return any(topology.keys() & {"base", "gpu"} for topology in _tables(clusters, "topology"))
    return any(
        {"hidden", "ep"} <= workload.keys()
        or _spelling(str(workload.get("model"))) in {*MODEL_PRESETS, *MODEL_ALIASES}
        or _is_file(str(workload.get("model")), folder)
        for workload in _tables(parts, "workload")
    )


def _unknown_keys(table: Mapping[str, Any]) -> Iterator[tuple[str, Collection[str]]]:
    """Yields each key that a scenario cannot have, with the keys that are allowed in its place."""
    from epsim.formats.scenario import Cluster, Expect, Scenario, Stack, Workload

    yield from ((key, Scenario.model_fields) for key in table if key not in Scenario.model_fields)
    known_keys = {
        "cluster": Cluster.model_fields,
        "stack": Stack.model_fields,
        "workload": Workload.model_fields,
        "expect": Expect.model_fields,
    }
    for name, known in known_keys.items():
        value = table.get(name, {})
        keys = value if isinstance(value, dict) else [name]
        yield from ((key, known) for key in keys if key not in known)


def _is_misspelt(key: str, known: Collection[str]) -> bool:
    return bool(get_close_matches(key.lower(), known, n=1, cutoff=0.75))


def _tables(parts: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [part[name] for part in parts if isinstance(part.get(name), dict)]


def _is_preset_or_file(name: str, folder: Path) -> bool:
    return (
        name.endswith((".toml", ".json", ".txt"))
        or _is_misspelt(_spelling(name), _topology_presets())
        or _is_file(name, folder)
    )


def _is_file(name: str, folder: Path) -> bool:
    """A scenario's files are looked for beside it, and then in the working directory."""
    name = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises for an unknown user)
    return os.path.isfile(folder / name) or os.path.isfile(name)  # noqa: PTH113 (pathlib raises for a long name)


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")


@cache
def _topology_presets() -> frozenset[str]:
    return frozenset(path.stem for path in shipped_paths.TOPOLOGIES.glob("*.toml"))


@cache
def _library_names() -> frozenset[str]:
    """Reads the folders' names, because importing `epsim.libraries` would load the whole simulator."""
    return frozenset(_spelling(path.parent.name) for path in shipped_paths.PACKAGE.glob("libraries/*/__init__.py"))
