"""A scenario as the user states it: what hardware, what software and what work. `None` means not stated."""

from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field

from epsim._util import shipped_paths
from epsim._util.errors import InputError, suggestion
from epsim._util.files import exists, read_table
from epsim.formats.fault import Fault
from epsim.formats.result import Outcome
from epsim.formats.validation import (
    Count,
    Format,
    Natural,
    NonNegative,
    Positive,
    StrictModel,
    VersionText,
    error_context,
    one_of,
)

MAX_RANKS = 4096
MAX_TOKENS = 2**20
MAX_EXPERTS = 16384
MAX_SELECTIONS = 2**27
"""Bounds ranks x tokens x top-k, and ranks x experts: the sizes of a simulation's largest arrays."""
MAX_SCHEDULES = 10**6


def _name(value: object) -> object:
    name = fspath(value) if isinstance(value, PathLike) else value
    if isinstance(name, str) and (not name.strip() or "\0" in name):
        raise ValueError("expected a name or a file; or leave the key out")
    return name


Name = Annotated[str, BeforeValidator(_name)]
Mode = Annotated[str, one_of("normal", "low_latency", "engram")]
Dtype = Annotated[str, one_of("bf16", "fp8", "nvfp4")]
RoutingKind = Annotated[str, one_of("uniform", "balanced", "group_limited", "skewed", "recorded")]
Network = Annotated[str, one_of("infiniband", "roce")]
NetworkRouting = Annotated[str, one_of("adaptive", "static", "ecmp")]
PerNode = Annotated[Natural, Field(le=128)]


def _as_exported(value: object) -> object:
    return str(int(value)) if isinstance(value, bool) else str(value) if isinstance(value, int | float) else value


class Cluster(StrictModel):
    topology: Any = None
    """A preset, a topology file or a networkx graph."""
    nodes: Annotated[Count, Field(le=MAX_RANKS)] | None = None
    gpu: Name | None = None
    gpus_per_node: Annotated[PerNode, Field(gt=0)] | None = None
    nodes_per_nvlink_domain: Count | None = None
    ranks_per_gpu: Count | None = None
    nics_per_node: PerNode | None = None
    nic_gbit: Positive | None = None
    network: Network | None = None
    oversubscription: Annotated[Positive, Field(ge=1)] | None = None
    nodes_per_leaf: Count | None = None
    network_routing: NetworkRouting | None = None
    ecmp_seed: Natural | None = None
    imex_channel: bool | None = None
    data_direct: bool | None = None
    gpudirect_rdma: bool | None = None


class Stack(StrictModel):
    library: str | None = None
    version: VersionText | None = None
    nvshmem: VersionText | None = None
    nccl: VersionText | None = None
    torch: VersionText | None = None
    env: dict[str, Annotated[str, BeforeValidator(_as_exported, json_schema_input_type=str | float | bool)]] = {}
    options: dict[str, Any] = {}
    features: dict[str, Any] = {}
    unchecked: tuple[str, ...] = ()
    """Ids of rules to switch off, as if the library did not assert them."""


class Workload(StrictModel):
    model: Name | None = None
    mode: Mode | None = None
    ep: Annotated[Count, Field(le=MAX_RANKS)] | None = None
    tokens: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    max_tokens: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    hidden: Annotated[Count, Field(le=2**20)] | None = None
    experts: Annotated[Count, Field(le=MAX_EXPERTS)] | None = None
    topk: Annotated[Count, Field(le=256)] | None = None
    groups: Count | None = None
    topk_groups: Count | None = None
    dispatch_dtype: Dtype | None = None
    routing: RoutingKind | None = None
    skew: Annotated[NonNegative, Field(le=100)] | None = None
    seed: Natural | None = None
    entries_per_token: Count | None = None
    cached_handle: bool | None = None
    calls: Annotated[tuple[str, ...], Field(min_length=1, max_length=1000)] | None = None
    """Calls that each rank makes one after another, at its own pace."""
    compute_us: Annotated[NonNegative, Field(le=1e10)] | None = None
    """Between calls."""
    expert_load: Name | None = None
    placement: Name | None = None
    layer: Natural | None = None
    redundant_experts: Natural | None = None
    rebalance: bool | None = None
    padding_tokens: Natural | None = None


class SlowerThan(StrictModel):
    case: str
    factor: Positive = 1.0


class Expect(StrictModel):
    outcome: Annotated[str, one_of(*get_args(Outcome))] = "ok"
    finding: str | None = None
    message: str | None = None
    """Text that the finding's message or signature must hold."""
    max_time_us: Positive | None = None
    """A bound on all phases together."""
    slower_than: SlowerThan | None = None
    tolerance: Positive | None = None
    """On a GPU, how far a phase's predicted time may be from the measured one, as a share of it."""


class Scenario(StrictModel):
    """One run, or several cases that each override some of its keys."""

    format: Format = 1
    title: str = ""
    calibration: Name | None = None
    """A file written by `epsim calibrate`, in place of the shipped one."""
    cluster: Cluster = Field(default_factory=Cluster)
    stack: Stack = Field(default_factory=Stack)
    workload: Workload = Field(default_factory=Workload)
    fault: tuple[Fault, ...] = ()
    schedule: Natural | None = None
    """The seed of a schedule to run under, in place of program order."""
    schedules: Annotated[Count, Field(le=MAX_SCHEDULES)] | None = None
    """How many schedules to try, from that seed or 0, until one fails."""
    expect: Expect | None = None
    case: tuple[dict[str, Any], ...] = ()

    def cases(self) -> dict[str, "Scenario"]:
        """Each case as a whole scenario, by name."""
        cases: dict[str, Scenario] = {}
        for number, case in enumerate(self.case, start=1):
            name = str(case.get("name", "")).strip()
            if not name or name in cases:
                raise InputError(f"case {number} needs a name of its own" + (f"; {name!r} is taken" if name else ""))
            if "case" in case:
                raise InputError(f"case {name!r}: a case cannot have cases")
            overrides = {key: value for key, value in case.items() if key != "name"}
            with error_context(f"case {name!r}"):
                cases[name] = self._merged(overrides | {"case": ()})
        for scenario in cases.values() or [self]:
            if (rival := scenario.expect and scenario.expect.slower_than) and rival.case not in cases:
                raise InputError(f"expect.slower_than names no case: {rival.case!r}. {suggestion(rival.case, cases)}")
        return cases

    def override(self, settings: Mapping[str, object]) -> "Scenario":
        """A copy with dotted keys such as `stack.nccl` set, in every case too."""
        overrides: dict[str, Any] = {}
        for key, value in settings.items():
            # Reports show keys without their table, so that is how people retype them.
            for name, table in (("cluster", Cluster), ("stack", Stack), ("workload", Workload)):
                if key in table.model_fields:
                    raise InputError(f"unknown key {key!r}. Did you mean '{name}.{key}'?")
            for part in reversed(key.split(".")[1:]):
                value = {part: value}
            overrides = _merge(overrides, {key.split(".")[0]: value})
        return self._merged({"case": [_merge(case, overrides) for case in self.case]} | overrides)

    def _merged(self, overrides: Mapping[str, Any]) -> "Scenario":
        return Scenario.parse(_merge(self.model_dump(exclude_unset=True), overrides))


def _merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def load(path: str | PathLike[str]) -> Scenario:
    """Reads a TOML or JSON scenario. Files that it names are looked for beside it. Raises `InputError`."""
    path = Path(path)
    table = read_table(path)
    with error_context(path):
        cases = table.get("case")
        for part in (table, *(cases if isinstance(cases, list) else ())):
            _anchor_files(part, path.parent)
        scenario = Scenario.parse(table)
        scenario.cases()
    return scenario


_FILE_KEYS = (
    "calibration",
    "cluster.topology",
    "cluster.gpu",
    "workload.model",
    "workload.expert_load",
    "workload.placement",
)


def _anchor_files(part: object, folder: Path) -> None:
    for section, _, key in (name.rpartition(".") for name in _FILE_KEYS):
        table = part.get(section) if section and isinstance(part, dict) else part
        name = table.get(key) if isinstance(table, dict) else None
        if isinstance(table, dict) and isinstance(name, str) and set(name) & set("./") and exists(folder / name):
            table[key] = str((folder / name).resolve())


def shipped_scenarios() -> dict[str, Path]:
    """By name, such as `doorbell/nccl_versions`."""
    paths = sorted(shipped_paths.SCENARIOS.glob("*/*.toml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def find_scenario(name: str) -> Path:
    """The user's file, or else the shipped scenario of that name. The folder may be left out of the name."""
    if exists(Path(name)) and not Path(name).is_dir():
        return Path(name)
    known, spelling = shipped_scenarios(), name.lower().replace("-", "_").removesuffix(".toml").strip("/")
    spelling = spelling.removeprefix("scenarios/")
    matches = [full for full in known if spelling in (full, *full.split("/"))]
    if len(matches) == 1:
        return known[matches[0]]
    hint = f"Name one of: {', '.join(matches)}." if matches else suggestion(spelling, known)
    raise InputError(f"{name!r} is neither a file nor one shipped scenario. {hint}")
