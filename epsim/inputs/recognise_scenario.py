"""Tells epsim's scenarios from other tools' TOML and JSON files, for the pytest plugin.

Other tools' files have clusters and workloads too, and collecting one would break its owner's test suite. A scenario
with a typo should still be collected, so that its error is shown. The plugin sees every such file of every repository,
so a file is parsed only if a search of its bytes finds a value that epsim could use. Every search takes linear time.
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
from epsim._util.user_paths import expand_user

_SEARCHED_BYTES = 2**16
_EARLY_BYTES = 2**13
"""Each search of a large file slows the collection, so most of them look only this far."""
_REQUIRED_KEYS = (
    (b"workload",),
    (b"cluster", b"stack", b"expect", b"case"),
    (b"topology", b"ep"),
    (b"model", b"hidden"),
)
_TOPOLOGY_FILE_KEYS = (b"base", b"gpu", b"device", b"link")

_IS = rb"""["']?[ \t]{0,80}[=:]\s{0,80}"""
_STRING = rb"""["']{1,3}([^"'\n]{1,1000})["']"""
# topology = "nvl72" has a string. [cluster.topology] and "topology": { have none.
_TOPOLOGY = re.compile(rb"topology(?:[].]|" + _IS + rb"(?:\{|" + _STRING + rb"))")
_MODEL = re.compile(rb"model" + _IS + _STRING)
_OUTCOME = re.compile(rb"outcome" + _IS + rb"""["'](?:ok|abort|hang|timeout|corrupt)["']""")
# [cluster] at the start of a line, or "cluster": {, with a key after it.
_CLUSTER_TABLE = re.compile(rb'cluster(?:(?<![^\n]\[cluster)(?<=\[cluster)\]\s{1,80}\w|": ?\{\s{0,80}")')


def resembles_scenario(path: Path) -> bool:
    """Returns whether the file has the main keys of a scenario, or all but one, as other tools' files may too."""
    return _count_missing_keys(_read_head(path)) <= 1


def is_scenario(path: Path) -> bool:
    """Returns whether the file is surely meant as an epsim scenario, valid or not."""
    head = _read_head(path)
    if b"workload" not in head and head.find(b"topology", 0, _EARLY_BYTES) < 0:
        return False
    topologies = _find_strings(_TOPOLOGY, head)
    if not _may_be_usable(head, topologies, path.parent) or (num_missing := _count_missing_keys(head)) > 1:
        return False
    if not num_missing and topologies & _coined_presets():
        return True

    from epsim._util.toml_and_json import read_table

    try:
        table = read_table(path)
    except InputError:
        is_plain_toml = path.suffix == ".toml" and b"{{" not in head  # A template is not meant to be valid.
        return is_plain_toml and any(_is_topology(name, path.parent) for name in topologies)
    return _is_scenario_table(table, path.parent)


def _read_head(path: Path) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(_SEARCHED_BYTES).replace(b"\0", b"")  # Without its zero bytes, UTF-16 reads as ASCII.
    except OSError:
        return b""


def _find_strings(pattern: re.Pattern[bytes], head: bytes) -> set[str]:
    return {value.decode(errors="replace") for value in pattern.findall(head, 0, _EARLY_BYTES) or pattern.findall(head)}


def _count_missing_keys(head: bytes) -> int:
    """Counts the groups of required keys of which the file has none."""
    if b'"evidence":' in head:  # This is a saved result, which lists scenario keys too.
        return len(_REQUIRED_KEYS)
    return sum(not any(_has_key(head, key) for key in group) for group in _REQUIRED_KEYS)


def _has_key(text: bytes, key: bytes) -> bool:
    """The key may be quoted, dotted or in a table's header. A pattern that starts with it is searched for quickly."""
    return bool(re.search(key + rb"(?<!\w" + key + rb""")["']?[ \t]{0,80}[].=:]""", text))


def _may_be_usable(head: bytes, topologies: set[str], folder: Path) -> bool:
    """Returns whether the bytes hold a topology, a model or an outcome that makes the file worth parsing."""
    early = head[:_EARLY_BYTES]
    if any(_is_topology(name, folder) for name in topologies - {""}):
        return True
    if "" in topologies and any(_has_key(early, key) for key in _TOPOLOGY_FILE_KEYS):
        return True
    if _OUTCOME.search(early) or (not topologies and any(name.encode() in early for name in _topology_presets())):
        return True
    if _CLUSTER_TABLE.search(early):
        return bool(not topologies and re.search(rb"(?i)top[a-z]{1,6}" + _IS, early))
    models = _find_strings(_MODEL, head)
    return any(_is_model(name, folder) for name in models) or _has_key(early if models else head, b"hidden")


def _is_scenario_table(table: dict[str, Any], folder: Path) -> bool:
    cases = table.get("case")
    parts = [table, *(case for case in (cases if isinstance(cases, list) else ()) if isinstance(case, dict))]
    clusters, workloads = _tables(parts, "cluster"), _tables(parts, "workload")
    has_topology = any(
        _is_topology(value, folder)
        for cluster in clusters
        for key, value in cluster.items()
        if key.lower().startswith("topo") or _is_misspelt(key, ["topology"])
    )
    workload_keys = {key for workload in workloads for key in workload}
    has_model = {"hidden", "ep"} <= workload_keys or any(_is_model(each.get("model"), folder) for each in workloads)
    has_outcome = any("outcome" in expect for expect in _tables(parts, "expect"))
    if has_outcome and (has_topology or has_model):
        return True
    asks_about_this_machine = has_model and not any(clusters)
    return (has_topology or asks_about_this_machine) and all(_is_misspelt(*each) for each in _unknown_keys(table))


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
        value = table.get(name) or {}
        yield from ((key, known) for key in (value if isinstance(value, dict) else [name]) if key not in known)


def _tables(parts: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [part[name] for part in parts if isinstance(part.get(name), dict)]


def _is_misspelt(word: str, known: Collection[str]) -> bool:
    return any(word.lower() == name[:4] for name in known) or bool(get_close_matches(word.lower(), known, cutoff=0.75))


def _is_topology(value: object, folder: Path) -> bool:
    """Returns whether the value is a preset, a misspelt one, a topology file, or such a file's keys."""
    if not isinstance(value, str):
        return isinstance(value, dict) and bool(value.keys() & {"base", "gpu"})
    return value.endswith(".toml") or _is_near_preset(_normalise(value)) or _is_file(value, folder)


@cache
def _is_near_preset(name: str) -> bool:
    return name in {preset.partition("-")[0] for preset in _topology_presets()} or bool(
        get_close_matches(name, _topology_presets(), cutoff=0.75)
    )


def _is_model(value: object, folder: Path) -> bool:
    from epsim.job.workload.model_presets import MODEL_ALIASES, MODEL_PRESETS

    return isinstance(value, str) and (_normalise(value) in {*MODEL_PRESETS, *MODEL_ALIASES} or _is_file(value, folder))


def _is_file(name: str, folder: Path) -> bool:
    """A scenario's files are looked for beside it, and then in the working directory."""
    path = expand_user(Path(name))
    return os.path.isfile(folder / path) or os.path.isfile(path)  # noqa: PTH113 (pathlib raises for a long name)


def _normalise(name: str) -> str:
    return name.strip().lower().replace("_", "-")


@cache
def _topology_presets() -> frozenset[str]:
    return frozenset(path.stem for path in shipped_paths.TOPOLOGIES.glob("*.toml"))


def _coined_presets() -> set[str]:
    """Returns the presets whose names only epsim uses, such as h100-ib. nvl72 is a product's name."""
    return {name for name in _topology_presets() if "-" in name}
