"""What a buyer asks, checked before any work."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from epsim._util.errors import InputError, suggestion
from epsim.formats.scenario import MAX_RANKS, MAX_TOKENS, Scenario
from epsim.formats.validation import error_context
from epsim.inputs.resolve.workload import choose_model
from epsim.job.workload.model_presets import Model
from epsim.studies.plan.step_time import ComputeProfile

Value = TypeVar("Value")

RESERVED_SHARE = 0.25

_OWN_FLAGS = {
    "cluster.topology": "--topology",
    "stack.library": "--library",
    "workload.ep": "--ep",
    "workload.tokens": "--tokens",
}


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    base: Scenario
    """The model, and whatever else holds for every candidate."""
    topologies: Sequence[str]
    gpus: int
    batches: Sequence[int]
    """Tokens on each GPU."""
    widths: Sequence[int] = ()
    libraries: Sequence[str] = ()
    attention: dict[str, ComputeProfile] = field(default_factory=dict)
    """By topology, as are `experts` and `prices`."""
    experts: dict[str, ComputeProfile] = field(default_factory=dict)
    prices: dict[str, float] = field(default_factory=dict)
    """For one GPU and one hour."""
    target_ms: float | None = None
    max_batch: int = MAX_TOKENS
    """Where the search for the largest batch stops."""
    overlap: bool = True
    weight_bits: int = 8
    reserve_gib: float | None = None
    """For attention weights, activations and the KV cache. By default, `RESERVED_SHARE` of each GPU."""

    def __post_init__(self) -> None:
        _within("--gpus", [self.gpus], 2**20)
        _within("--ep", self.widths, min(self.gpus, MAX_RANKS))
        _within("--tokens", self.batches, MAX_TOKENS)
        _within("--max-batch", [self.max_batch], MAX_TOKENS)
        if max(self.batches) > self.max_batch:
            raise InputError(f"--tokens {max(self.batches)} is above --max-batch {self.max_batch}; change one of them")
        _within("--weight-bits", [self.weight_bits], 32)
        if self.target_ms is not None:
            with error_context("--target-ms"):
                positive(str(self.target_ms))
        if not 0 <= (self.reserve_gib or 0) <= 2**20:
            raise InputError(f"--reserve-gib {self.reserve_gib}: expected a size from 0 up")
        for key, flag in _OWN_FLAGS.items():
            table, name = key.split(".")
            if getattr(getattr(self.base, table), name) is not None:
                raise InputError(f"a plan sweeps {key}; use {flag} in place of --set")
        if self.base.workload.mode == "engram":
            raise InputError("a plan is for normal and low_latency; use `epsim sweep` for engram")
        if self.base.schedule is not None or self.base.workload.calls:
            raise InputError("a plan times one dispatch and one combine; leave out schedule and workload.calls")
        if bool(self.attention) != bool(self.experts):
            raise InputError("--attention-us and --expert-us need each other")
        if not self.model.moe_layers:
            raise InputError(f"--model {self.base.workload.model}: it does not say how many layers the model has")

    @cached_property
    def model(self) -> Model:
        return choose_model(self.base.workload, "normal")

    @property
    def is_floor(self) -> bool:
        """Without compute times, a step is only its communication."""
        return not self.attention

    @property
    def is_about_communication(self) -> bool:
        """Nothing was given by which one batch could be better than another."""
        return self.is_floor and not (self.prices or self.target_ms)

    def label(self, topology: str) -> str:
        """A file goes by its stem, unless another has the same."""
        stems = Counter(Path(name).stem for name in self.topologies)
        return Path(topology).stem if stems[Path(topology).stem] == 1 else topology


def _within(flag: str, values: Sequence[int], limit: int) -> None:
    for value in values:
        if not 1 <= value <= limit:
            raise InputError(f"{flag} {value}: expected 1 to {limit}" + ", the number of --gpus" * (flag == "--ep"))


def by_topology(
    flag: str, given: Sequence[str], topologies: Sequence[str], parse: Callable[[str], Value]
) -> dict[str, Value]:
    """`TOPOLOGY=VALUE` is for one topology, by its name or its file's stem. A bare `VALUE` is for the others."""
    values: dict[str, Value] = {}
    for text in given:
        with error_context(f"{flag} {text!r}"):
            name, _, value = text.rpartition("=")
            named = [each for each in topologies if name.lower() in (each.lower(), Path(each).stem.lower())]
            if name and len(named) != 1:
                raise InputError(f"{name!r} is not one --topology of this plan. {suggestion(name, topologies)}")
            if (key := named[0] if name else "") in values:
                raise InputError("it is given twice")
            values[key] = parse(value)
    if given and "" not in values and (missing := [name for name in topologies if name not in values]):
        raise InputError(f"{flag} is missing for {missing[0]}; add {flag} {missing[0]}=VALUE")
    return {name: values[name if name in values else ""] for name in topologies if given}


def parse_profile(text: str, batches: Sequence[int]) -> ComputeProfile:
    """`US@TOKENS,US@TOKENS`, or with one batch in the plan just `US`."""
    times_us: dict[int, float] = {}
    for sample in text.split(","):
        time_us, at, tokens = sample.partition("@")
        if not at and (len(batches) > 1 or "," in text):
            raise InputError("say at which batch each time was measured, as in 210@32,420@128")
        batch = positive(tokens) if at else batches[0]
        if batch != int(batch) or batch in times_us:
            raise InputError(f"{tokens!r}: each batch is a whole number, and is given once")
        times_us[int(batch)] = positive(time_us)
    return ComputeProfile(times_us)


def positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-9 <= number <= 1e12:
        raise InputError(f"{text!r} is not a number above zero")
    return number
