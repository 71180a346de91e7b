"""The inputs of a plan, which are parsed and checked before anything is simulated."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from epsim._util.errors import InputError, did_you_mean
from epsim.formats.scenario import MAX_RANKS, MAX_TOKENS, Scenario
from epsim.formats.validation import error_context
from epsim.inputs.resolve.workload import resolve_model
from epsim.job.workload.model_presets import MoeModel
from epsim.studies.plan.step_time import ComputeProfile

Value = TypeVar("Value")

DEFAULT_RESERVE_FRACTION = 0.25

_FLAGS_OF_VARIED_KEYS = {
    "cluster.topology": "--topology",
    "stack.library": "--library",
    "workload.ep": "--ep",
    "workload.tokens": "--tokens",
}


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """What the user asks `epsim plan` to compare. Raises InputError, which names the flag, if a value is invalid."""

    base: Scenario
    """The model, and the other settings that all candidates share."""
    topologies: Sequence[str]
    gpus: int
    """The GPU budget."""
    batches: Sequence[int]
    """The batches to try, in tokens per GPU."""
    ep_sizes: Sequence[int] = ()
    """The EP sizes to try. If there are none, they are chosen from the budget and the topology."""
    libraries: Sequence[str] = ()
    """The libraries to try. If there are none, all are tried."""
    attention_profiles: dict[str, ComputeProfile] = field(default_factory=dict)
    """One layer's attention time, for each topology."""
    expert_profiles: dict[str, ComputeProfile] = field(default_factory=dict)
    """One layer's expert time, for each topology."""
    prices: dict[str, float] = field(default_factory=dict)
    """The price per GPU-hour, for each topology."""
    target_ms: float | None = None
    """The longest acceptable step."""
    max_batch: int = MAX_TOKENS
    """The batch at which the search for the largest batch stops."""
    overlap: bool = True
    """Whether the user's inference engine supports two-batch overlap."""
    weight_bits: int = 8
    reserve_gib: float | None = None
    """The memory per GPU for attention weights, activations and the KV cache. None means `DEFAULT_RESERVE_FRACTION`."""

    def __post_init__(self) -> None:
        _check_range("--gpus", [self.gpus], 2**20)
        _check_range(
            "--ep", self.ep_sizes, min(self.gpus, MAX_RANKS), ". An EP size cannot exceed the number of --gpus"
        )
        _check_range("--tokens", self.batches, MAX_TOKENS)
        _check_range("--max-batch", [self.max_batch], MAX_TOKENS)
        if max(self.batches) > self.max_batch:
            raise InputError(f"--tokens {max(self.batches)} is above --max-batch {self.max_batch}; change one of them")
        _check_range("--weight-bits", [self.weight_bits], 32)
        if self.target_ms is not None:
            with error_context("--target-ms"):
                parse_positive(str(self.target_ms))
        if not 0 <= (self.reserve_gib or 0) <= 2**20:
            raise InputError(f"--reserve-gib {self.reserve_gib}: expected 0 to {2**20}")
        for key, flag in _FLAGS_OF_VARIED_KEYS.items():
            table, name = key.split(".")
            if getattr(getattr(self.base, table), name) is not None:
                raise InputError(f"a plan varies {key} itself; use {flag} instead of --set")
        if self.base.workload.mode == "engram":
            raise InputError("a plan covers only the modes normal and low_latency; use `epsim sweep` for engram")
        if self.base.schedule is not None or self.base.choices is not None or self.base.workload.calls:
            raise InputError("a plan times one dispatch and one combine; leave out schedule and workload.calls")
        if bool(self.attention_profiles) != bool(self.expert_profiles):
            raise InputError("give both --attention-us and --expert-us, or neither")
        if not self.model.moe_layers:
            raise InputError(f"--model {self.base.workload.model}: it does not say how many layers the model has")

    @cached_property
    def model(self) -> MoeModel:
        return resolve_model(self.base.workload, "normal")

    @property
    def has_compute_times(self) -> bool:
        """Without compute times a step consists of its communication alone, so its time is a lower bound."""
        return bool(self.attention_profiles)

    @property
    def compares_batches(self) -> bool:
        """Whether there are compute times, prices or a target, by which one batch can be better than another."""
        return bool(self.has_compute_times or self.prices or self.target_ms)

    def short_name(self, topology: str) -> str:
        """Returns the name under which a topology is shown: its file's stem, unless another has the same stem."""
        stems = Counter(Path(name).stem for name in self.topologies)
        return Path(topology).stem if stems[Path(topology).stem] == 1 else topology


def _check_range(flag: str, values: Sequence[int], limit: int, hint: str = "") -> None:
    for value in values:
        if not 1 <= value <= limit:
            raise InputError(f"{flag} {value}: expected 1 to {limit}{hint}")


def parse_per_topology(
    flag: str, arguments: Sequence[str], topologies: Sequence[str], parse_value: Callable[[str], Value]
) -> dict[str, Value]:
    """Parses the arguments of a repeated flag into a value for every topology. With no arguments, returns no values.

    `TOPOLOGY=VALUE` applies to the topology with that name or file stem. A bare `VALUE` applies to all the others.
    """
    values: dict[str, Value] = {}
    for text in arguments:
        with error_context(f"{flag} {text!r}"):
            name, _, value = text.rpartition("=")
            matches = [each for each in topologies if name.lower() in (each.lower(), Path(each).stem.lower())]
            if name and len(matches) != 1:
                raise InputError(f"{name!r} must name exactly one --topology. {did_you_mean(name, topologies)}")
            if (key := matches[0] if name else "") in values:
                raise InputError(f"{name or 'the value for all topologies'} is given twice")
            values[key] = parse_value(value)
    if arguments and "" not in values and (missing := [name for name in topologies if name not in values]):
        raise InputError(f"{flag} is missing for {missing[0]}; add {flag} {missing[0]}=VALUE")
    return {name: values[name if name in values else ""] for name in topologies if arguments}


def parse_compute_profile(text: str, batches: Sequence[int]) -> ComputeProfile:
    """Parses `US@TOKENS,US@TOKENS,...`. If the plan has only one batch, a bare `US` is the time for that batch."""
    times_us: dict[int, float] = {}
    for sample in text.split(","):
        time_us, separator, tokens = sample.partition("@")
        if not separator and (len(batches) > 1 or "," in text):
            raise InputError("say at which batch each time was measured, as in 210@32,420@128")
        batch = parse_positive(tokens) if separator else batches[0]
        if batch != int(batch) or batch in times_us:
            raise InputError(f"{tokens!r}: each batch must be a whole number, and may appear only once")
        times_us[int(batch)] = parse_positive(time_us)
    return ComputeProfile(times_us)


def parse_positive(text: str) -> float:
    """Parses a number from 1e-9 to 1e12, and raises InputError for anything else."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-9 <= number <= 1e12:
        raise InputError(f"{text!r} is not a number above zero (from 1e-9 to 1e12)")
    return number
