"""The scenario format, in which a user describes the hardware, the software and the workload of a run.

A field is `None` if the user left it out. `epsim.inputs.resolve` then chooses the default that its docstring gives.
"""

import re
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field

from epsim._util.errors import InputError, did_you_mean
from epsim._util.toml_and_json import read_table
from epsim.formats import scenario_lookup_and_paths
from epsim.formats.choice import Choice
from epsim.formats.fault import Fault
from epsim.formats.result import Outcome
from epsim.formats.validation import (
    FormatVersion,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictModel,
    VersionString,
    error_context,
    one_of,
    snake_case,
)

MAX_RANKS = 4096
MAX_TOKENS = 2**20
MAX_EXPERTS = 16384
MAX_SELECTIONS = 2**27
"""The limit on ranks x tokens x top-k, and on Engram's gets, which are the sizes of a simulation's largest arrays."""
MAX_CALLS = 1000
MAX_SCHEDULES = 10**6
PROTOCOL_NAME = r"[\w.]+:\w+"


def _check_name_or_path(value: object) -> object:
    name = fspath(value) if isinstance(value, PathLike) else value
    if isinstance(name, str) and (not name.strip() or "\0" in name):
        raise ValueError("expected a name or a file. Leave the key out to use its default")
    return name


def _check_number_of_calls(value: object) -> object:
    if isinstance(value, list | tuple) and not value:
        raise ValueError("the list is empty. Leave the key out to make each call once")
    if isinstance(value, list | tuple) and len(value) > MAX_CALLS:
        raise ValueError(f"there are {len(value)} calls, and the limit is {MAX_CALLS}")
    return value


def _check_protocol_name(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(PROTOCOL_NAME, value):
        raise ValueError("expected package.module:function")
    return value


def _to_env_string(value: object) -> object:
    """Converts a number or a boolean to the string that a user would export, such as "1" for true."""
    if isinstance(value, bool):
        return "1" if value else "0"
    return str(value) if isinstance(value, int | float) else value


NameOrPath = Annotated[str, BeforeValidator(_check_name_or_path)]
ProtocolReference = Annotated[str, BeforeValidator(_check_protocol_name)]
Mode = Annotated[str, one_of("normal", "low_latency", "engram")]
Dtype = Annotated[str, one_of("bf16", "fp8", "nvfp4")]
RoutingKind = Annotated[str, one_of("uniform", "balanced", "group_limited", "skewed", "recorded")]
NetworkKind = Annotated[str, one_of("infiniband", "roce", "efa", "tcp")]
NetworkRouting = Annotated[str, one_of("adaptive", "static", "ecmp")]
CallNames = Annotated[
    tuple[str, ...], Field(min_length=1, max_length=MAX_CALLS), BeforeValidator(_check_number_of_calls)
]
CountPerNode = Annotated[NonNegativeInt, Field(le=128)]


class Cluster(StrictModel):
    """The hardware: a topology, and changes to it. A key that is left out keeps the topology's value."""

    topology: Any = None
    """A preset's name, a topology file, a table of such a file's keys, or a networkx graph."""
    nodes: Annotated[PositiveInt, Field(le=MAX_RANKS)] | None = None
    """The number of nodes, by default the topology's or else enough for `workload.ep`."""
    ep_groups: Annotated[PositiveInt, Field(le=2**20)] | None = None
    """The number of such EP groups that run at once on the `nodes` and share the spines, by default 1."""
    gpu: NameOrPath | None = None
    """The type of GPU, as the name of a shipped part such as `h100`, or as a GPU file."""
    gpus_per_node: Annotated[CountPerNode, Field(gt=0)] | None = None
    """The number of GPUs per node."""
    nodes_per_nvlink_domain: PositiveInt | None = None
    """The number of nodes that share one NVLink domain."""
    ranks_per_gpu: PositiveInt | None = None
    """The number of ranks that share each GPU's SMs and memory bandwidth, by default 1."""
    free_memory_gib: NonNegativeFloat | None = None
    """The GiB per GPU that the weights and the KV cache leave for the library, by default the GPU's whole memory."""
    nics_per_node: CountPerNode | None = None
    """The number of NICs per node, which may be 0."""
    nic_gbit: PositiveFloat | None = None
    """The rate of one NIC, in Gb/s."""
    network: NetworkKind | None = None
    """The type of scale-out network, which is `infiniband`, `roce`, `efa`, or `tcp` for one without RDMA."""
    ordered_delivery: bool | None = None
    """Whether the requests of one QP take effect in order, as on every network but `efa`."""
    atomics: bool | None = None
    """Whether the NICs have RDMA atomics, as on `infiniband` and `roce`."""
    gpu_can_post: bool | None = None
    """Whether a GPU can post requests to its NIC without a CPU thread, by default as the NIC or the network allows."""
    mlx5_queues: bool | None = None
    """Whether the NICs take ConnectX's work queues, which IBGDA and GDAKI write, as on `infiniband` and `roce`."""
    nic_million_messages_s: PositiveFloat | None = None
    """The message rate of one NIC in millions per second; by default only `efa` has a limit."""
    ports_per_nic: Annotated[PositiveInt, Field(le=8)] | None = None
    """The number of bonded ports that share `nic_gbit`, of which one QP uses only one; by default 1."""
    ethernet_gbit: PositiveFloat | None = None
    """The rate in Gb/s of the Ethernet port that carries TCP where a node has no other NIC, by default 25."""
    shared_memory_gbytes_s: PositiveFloat | None = None
    """The rate in GB/s at which a node's GPUs together exchange data through host memory, by default a typical one."""
    oversubscription: Annotated[PositiveFloat, Field(ge=1)] | None = None
    """A leaf switch's bandwidth to its NICs divided by its bandwidth to the spines, which is 1 in every preset."""
    nodes_per_leaf: PositiveInt | None = None
    """The number of nodes whose NICs on one rail share a leaf switch, which is 32 in every preset."""
    network_routing: NetworkRouting | None = None
    """How traffic is spread over the spines: `adaptive` (as in every preset), `static` or `ecmp`."""
    ecmp_seed: NonNegativeInt | None = None
    """The seed of the hash that chooses a spine under `ecmp` routing, which is 0 in every preset."""
    imex_channel: bool | None = None
    """Whether the job has an IMEX channel, which fabric handles and multi-node NVLink need."""
    data_direct: bool | None = None
    """Whether the NICs have Data Direct."""
    gpudirect_rdma: bool | None = None
    """Whether GPU memory can be registered with a NIC through DMA-BUF or a peer-memory module, as in every preset."""


class Stack(StrictModel):
    """The software: the communication library, its dependencies and its settings."""

    library: str | None = None
    """The library's name, by default `deepep-v1`, or `deepep-v2` in `engram` mode, or `mori` on AMD."""
    version: VersionString | None = None
    """The library's version, by default the newest that epsim knows and that supports the GPU."""
    nvshmem: VersionString | None = None
    """The version of NVSHMEM, by default the one that `torch` pins, or else 3.4.5."""
    nccl: VersionString | None = None
    """The version of NCCL, by default the one that `torch` pins, or else 2.30.7."""
    torch: VersionString | None = None
    """The version of PyTorch, which only sets the defaults of `nccl` and `nvshmem`."""
    rdma_core: VersionString | None = None
    """The version of rdma-core that libibverbs comes from, by default one that works."""
    rdma_core_provider: VersionString | None = None
    """The version of rdma-core that the NICs' provider library, such as libmlx5, comes from; by default unknown."""
    env: dict[str, Annotated[str, BeforeValidator(_to_env_string, json_schema_input_type=str | float | bool)]] = {}
    """The environment variables of every rank."""
    options: dict[str, Any] = {}
    """The arguments that the application passes to the library, under the library's own names."""
    features: dict[str, Any] = {}
    """The library's build switches and upstream fixes."""
    unchecked: tuple[str, ...] = ()
    """The ids of rules to switch off, as if the library did not make those checks."""


class Workload(StrictModel):
    """The work: the model, the batch, how its tokens are routed, and the calls that each rank makes."""

    model: NameOrPath | None = None
    """A preset's name, a Hugging Face `config.json`, or the folder that holds one."""
    mode: Mode | None = None
    """The kernels to run, by default `low_latency` up to 512 tokens if the library allows it, and else `normal`."""
    ep: Annotated[PositiveInt, Field(le=MAX_RANKS)] | None = None
    """The EP size in ranks, by default the largest that the library accepts in the nodes or in one NVLink domain."""
    tokens: Annotated[PositiveInt, Field(le=MAX_TOKENS)] | None = None
    """The number of tokens per rank, by default 128 in `low_latency`, 4,096 in `normal` and 512 in `engram` mode."""
    max_tokens: Annotated[PositiveInt, Field(le=MAX_TOKENS)] | None = None
    """The number of tokens per rank that the buffers are sized for, by default `tokens`, rounded up if necessary."""
    hidden: Annotated[PositiveInt, Field(le=2**20)] | None = None
    """The hidden size in elements per token, by default the model's."""
    experts: Annotated[PositiveInt, Field(le=MAX_EXPERTS)] | None = None
    """The number of routed experts without redundant ones, by default the model's."""
    topk: Annotated[PositiveInt, Field(le=256)] | None = None
    """The number of experts that each token selects, by default the model's."""
    groups: PositiveInt | None = None
    """The number of equal groups that group-limited routing divides the experts into, by default the model's."""
    topk_groups: PositiveInt | None = None
    """The largest number of groups in which one token may select experts, by default the model's."""
    dispatch_dtype: Dtype | None = None
    """The data type of dispatched tokens, by default `fp8` where the library supports it, and else `bf16`."""
    routing: RoutingKind | None = None
    """How tokens select experts; the default follows from `expert_load`, `skew` and the model's group limit."""
    skew: Annotated[NonNegativeFloat, Field(le=100)] | None = None
    """The exponent of the Zipf distribution of the experts' popularity, by default 1 under `skewed` routing."""
    seed: NonNegativeInt | None = None
    """The seed of the token routing, by default 0."""
    entries_per_token: PositiveInt | None = None
    """The number of entries that each token fetches in `engram` mode, by default 1."""
    cached_handle: bool | None = None
    """Whether dispatch reuses a handle and so skips the layout, the count exchange and the CPU wait; by default not."""
    from_idle_gpu: bool | None = None
    """Whether each call starts on an idle GPU, so that the host's time and the cast to FP8 count; by default not."""
    calls: CallNames | None = None
    """The calls that each rank makes in sequence at its own pace; by default each runs once from a common start."""
    compute_us: Annotated[NonNegativeFloat, Field(le=1e10)] | None = None
    """The time in microseconds that each rank computes between two of its `calls`, by default 0."""
    expert_load: NameOrPath | None = None
    """A file of recorded expert counts or token routes to route by."""
    placement: NameOrPath | None = None
    """A file that maps each physical expert to a logical one; by default expert i is in slot i."""
    layer: NonNegativeInt | None = None
    """The layer to take from `expert_load` or `placement`, by default the one of median skew, or else the first."""
    redundant_experts: NonNegativeInt | None = None
    """The number of extra replicas of the busiest experts, by default 0; any more also rebalances the experts."""
    rebalance: bool | None = None
    """Whether the experts are packed onto ranks by their load, as EPLB does; by default not."""
    padding_tokens: NonNegativeInt | None = None
    """The number of each rank's tokens that are padding and all select the first experts, by default 0."""


class SlowerThan(StrictModel):
    """An expectation that all phases together take longer than those of another case."""

    case: str
    """The name of the other case, in the same file."""
    factor: PositiveFloat = 1.0
    """The time must be more than this multiple of the other case's time, by default 1."""


class Expect(StrictModel):
    """What the result must show for the scenario to pass as a test."""

    outcome: Annotated[str, one_of(*get_args(Outcome))] = "ok"
    """The outcome that the run must have, by default `ok`."""
    finding: str | None = None
    """The id of a finding that the result must have."""
    message: str | None = None
    """Text that must occur in the message or signature of that finding, or of any finding if none is named."""
    max_time_us: PositiveFloat | None = None
    """The longest time that all phases together may take, in microseconds."""
    slower_than: SlowerThan | None = None
    """Another case that this one must be slower than."""
    tolerance: PositiveFloat | None = None
    """On a GPU, how far a phase's predicted time may be from the observed time, as a fraction of the observed time."""


class Scenario(StrictModel):
    """The description of one run, or of several cases that each override some of its keys."""

    format: FormatVersion = 1
    """The version of the file format, which is 1."""
    title: str = ""
    """A one-line description, which reports show as their heading."""
    calibration: NameOrPath | None = None
    """A file written by `epsim calibrate`, to use in place of the shipped calibration."""
    cluster: Cluster = Field(default_factory=Cluster)
    """The hardware."""
    stack: Stack = Field(default_factory=Stack)
    """The library, its dependencies and its settings."""
    workload: Workload = Field(default_factory=Workload)
    """The model, the batch and the token routing."""
    fault: tuple[Fault, ...] = ()
    """The faults to inject, by default none."""
    schedule: NonNegativeInt | None = None
    """The seed of a schedule to run under; by default events happen in program order."""
    schedules: Annotated[PositiveInt, Field(le=MAX_SCHEDULES)] | None = None
    """The number of schedules to try until one fails, starting from the seed `schedule` or 0; by default none."""
    exhaustive: bool = False
    """Whether to search every order of events, in at most `schedules` schedules or else 10,000; by default false."""
    choices: tuple[Choice, ...] | None = None
    """One schedule to run under in place of `schedule`, as `epsim explore` writes it to a replay file."""
    needs_protocol: ProtocolReference | None = None
    """The `module:function` of a protocol that the user must pass with `--protocol`; this key imports nothing."""
    expect: Expect | None = None
    """What the result must show; by default only that the outcome is `ok`."""
    case: tuple[dict[str, Any], ...] = ()
    """The cases to run in place of the scenario itself, each with a unique `name` and the keys that it overrides."""

    @classmethod
    def respell(cls, data: Any) -> Any:
        table = super().respell(data)
        has_cases = isinstance(table, dict) and "case" in table
        return table | {"case": cls.respell(table["case"])} if has_cases else table

    @property
    def uses_schedules(self) -> bool:
        return bool(self.schedules or self.exhaustive) or self.schedule is not None or self.choices is not None

    def cases(self) -> dict[str, "Scenario"]:
        """Returns each case as a complete scenario, keyed by name. The result is empty if there are no cases.

        Raises `InputError` if a case is invalid, or if `expect.slower_than` names a case that does not exist.
        """
        cases: dict[str, Scenario] = {}
        for number, case in enumerate(self.case, start=1):
            name = str(case.get("name", "")).strip()
            if not name or name in cases:
                raise InputError(f"case {number} needs a unique name" + (f"; {name!r} is taken" if name else ""))
            if "case" in case:
                raise InputError(f"case {name!r}: a case cannot have cases")
            overrides = {key: value for key, value in case.items() if key != "name"}
            with error_context(f"case {name!r}"):
                cases[name] = self._with_overrides(overrides | {"case": ()})
        for scenario in cases.values() or [self]:
            if (other := scenario.expect and scenario.expect.slower_than) and other.case not in cases:
                raise InputError(
                    f"expect.slower_than: there is no case named {other.case!r}. {did_you_mean(other.case, cases)}"
                )
        return cases

    def override(self, settings: Mapping[str, object]) -> "Scenario":
        """Returns a copy in which dotted keys, such as `stack.nccl`, have new values. They apply to every case too.

        Raises `InputError` for an unknown key or an invalid value.
        """
        overrides: dict[str, Any] = {}
        for key, value in settings.items():
            _check_key_is_whole(key)
            for part in reversed(key.split(".")[1:]):
                value = {part: value}
            overrides = _deep_merge(overrides, self.respell({key.split(".")[0]: value}))
        return self._with_overrides({"case": [_deep_merge(case, overrides) for case in self.case]} | overrides)

    def _with_overrides(self, overrides: Mapping[str, Any]) -> "Scenario":
        return Scenario.parse(_deep_merge(self.model_dump(exclude_unset=True), overrides))


def _check_key_is_whole(key: str) -> None:
    """Reports show keys without their table, so users often type them that way."""
    first = key.partition(".")[0]
    if (name := snake_case(first)) in Scenario.model_fields:
        if re.fullmatch(r"stack\.[A-Z]+_[A-Z\d_]+", key) and key[6:].lower() not in Stack.model_fields:
            raise InputError(f"unknown key {key!r}. Did you mean 'stack.env.{key[6:]}'?")
        return
    for table_name, table in (("cluster", Cluster), ("stack", Stack), ("workload", Workload)):
        if name in table.model_fields:
            raise InputError(f"unknown key {key!r}. Did you mean '{table_name}.{name}{key.removeprefix(first)}'?")
    if re.fullmatch(r"[A-Z]+_[A-Z\d_]+", key):
        raise InputError(f"unknown key {key!r}. Did you mean 'stack.env.{key}'?")
    if first == key and key.isidentifier():
        raise InputError(
            f"unknown key {key!r}. {did_you_mean(name, Scenario.model_fields)} For a library's own setting, write"
            f" stack.options.{key} or stack.features.{key}."
        )


def _deep_merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        both_are_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _deep_merge(merged[key], value) if both_are_tables else value
    return merged


def load(path: str | PathLike[str]) -> Scenario:
    """Reads a scenario from a TOML or JSON file. Files that it names are looked for in its folder first.

    Raises `InputError` if the file or any of its cases is invalid.
    """
    path = Path(path)
    table = read_table(path)
    with error_context(path):
        table = Scenario.respell(table)
        scenario_lookup_and_paths.resolve_relative_paths(table, path.parent)
        scenario = Scenario.parse(table)
        scenario.cases()  # Validate the cases here, where an error can name the file.
    return scenario
