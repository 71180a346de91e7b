"""The inputs of a plan, which are parsed and checked before anything is simulated."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from epsim._util.errors import InputError, did_you_mean
from epsim.formats.scenario import MAX_RANKS, MAX_TOKENS, Scenario
from epsim.formats.validation import error_context
from epsim.inputs.resolve.workload import MAX_DECODE_TOKENS, resolve_model
from epsim.job.compute.number_formats import BF16, WEIGHT_FORMATS, NumberFormat
from epsim.job.compute.step_shape import MAX_CONTEXT, MAX_DRAFT_TOKENS, StepPhase, StepShape
from epsim.job.workload.model_presets import MoeModel
from epsim.studies.step.overlap_schedules import NO_OVERLAP, OVERLAPS_BY_FRAMEWORK, TRAINING_OVERLAP
from epsim.studies.step.own_times import ComputeProfile
from epsim.studies.step.step_setup import check_attention_tp

Value = TypeVar("Value")

DEFAULT_CONTEXT = 2048
MIN_PREFILL_TOKENS = 2048
"""Unless the phase is stated, a batch of this many tokens per GPU is taken to be a prefill."""
MAX_DECODE_BATCH = 2048
_DEFAULT_DECODE_BATCH, _DEFAULT_PREFILL_TOKENS = 128, 4096
_MAX_BATCH_FACTOR = 4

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
    stated_batches: Sequence[int] = ()
    """The batches to try: requests per GPU in decode, and otherwise tokens per GPU."""
    stated_phase: StepPhase | None = None
    context: int = DEFAULT_CONTEXT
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
    currency: str = "$"
    target_ms: float | None = None
    """The longest acceptable time per output token in decode, and otherwise the longest step."""
    targets_first_token: bool = False
    """Whether `target_ms` is instead the time to a prompt's first token."""
    min_batch: int = 1
    stated_max_batch: int | None = None
    overlap: bool = True
    framework: str = "sglang"
    """The framework whose overlap schedules are tried."""
    weights: dict[str, NumberFormat] = field(default_factory=dict)
    """The format of the weights, for each topology that does not use the model's default."""
    kv_formats: dict[str, NumberFormat] = field(default_factory=dict)
    attention_tp: dict[str, int] = field(default_factory=dict)
    draft_tokens: int = 0
    accepted_tokens: float | None = None
    communication_only: bool = False
    scope: Literal["every library", "every EP size", "every topology"] = "every library"
    """For what the search must find the best batch. A narrower scope lets it skip deployments that cannot win."""
    reserve_gib: float | None = None
    """The least memory per GPU to set aside for everything but the experts and the buffers."""

    def __post_init__(self) -> None:
        _check_range("--gpus", [self.gpus], 2**20)
        _check_range(
            "--ep", self.ep_sizes, min(self.gpus, MAX_RANKS), ". An EP size cannot exceed the number of --gpus"
        )
        _check_range("--tokens", self.batches, MAX_TOKENS)
        _check_range("--context", [self.context], MAX_CONTEXT)
        _check_range("--max-batch", [] if self.stated_max_batch is None else [self.stated_max_batch], MAX_TOKENS)
        if self.stated_max_batch and max(self.batches) > self.stated_max_batch:
            raise InputError(
                f"--tokens {max(self.batches)} is above --max-batch {self.stated_max_batch}; change one of them"
            )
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
        if not self.model.moe_layers:
            reason = self.model.why_no_moe_layers or "it does not say how many layers the model has"
            raise InputError(f"--model {self.base.workload.model}: a plan needs the number of MoE layers, but {reason}")
        self._check_compute()

    def _check_compute(self) -> None:
        if self.communication_only and (self.attention_profiles or self.expert_profiles):
            raise InputError("--communication-only leaves out compute, so remove --attention-us and --expert-us")
        if bool(self.attention_profiles) != bool(self.expert_profiles) and not self.model.architecture:
            raise InputError(
                f"give both --attention-us and --expert-us. The other cannot be estimated for this model, because"
                f" {self.model.why_no_architecture}"
            )
        if self.framework not in OVERLAPS_BY_FRAMEWORK:
            raise InputError(f"--framework {self.framework!r}: expected sglang or vllm. For another, use --no-overlap")
        for tp in self.attention_tp.values():
            _check_range("--attention-tp", [tp], min(self.gpus, MAX_RANKS), ". It cannot exceed the number of --gpus")
            with error_context("--attention-tp"):
                check_attention_tp(self.model, tp)
        if not 0 <= self.draft_tokens <= MAX_DRAFT_TOKENS:
            raise InputError(f"--mtp-draft-tokens {self.draft_tokens}: expected 0 to {MAX_DRAFT_TOKENS}")
        if self.draft_tokens and self.accepted_tokens is None:
            raise InputError("--mtp-draft-tokens needs --mtp-accepted, because the acceptance depends on your text")
        if self.accepted_tokens is not None and not 1 <= self.accepted_tokens <= 1 + self.draft_tokens:
            raise InputError(f"--mtp-accepted {self.accepted_tokens}: expected 1 to one more than --mtp-draft-tokens")
        if self.phase == "training" and (self.prices or self.target_ms):
            raise InputError("--phase training times one layer and not a whole step, so remove --price and --target-ms")

    @cached_property
    def model(self) -> MoeModel:
        return resolve_model(self.base.workload, "normal")

    @property
    def batches(self) -> Sequence[int]:
        return self.stated_batches or [default_batch(self.stated_phase, self.stated_max_batch)]

    @property
    def phase(self) -> StepPhase:
        """The phase for which the plan recommends, which is that of its first batch."""
        return self.phase_of(self.batches[0])

    def phase_of(self, batch: int) -> StepPhase:
        is_large = batch >= MIN_PREFILL_TOKENS or (batch > MAX_DECODE_TOKENS and self.base.workload.mode == "normal")
        return self.stated_phase or ("prefill" if is_large else "decode")

    @property
    def knows_kv_cache(self) -> bool:
        return bool(self.model.architecture) and not self.communication_only

    @property
    def searches_batches(self) -> bool:
        """Whether each deployment's best batch is searched for. Without a target, the default shrinks until it fits."""
        return bool(self.target_ms) or (self.knows_kv_cache and self.phase == "decode" and not self.stated_batches)

    @property
    def max_batch(self) -> int:
        """The batch at which that search stops. Only a known KV cache and an estimated compute can carry it far."""
        if self.stated_max_batch or not self.target_ms:
            return self.stated_max_batch or max(self.batches)
        near = min(
            _MAX_BATCH_FACTOR * max(each for each in self.batches if self.phase_of(each) == self.phase), MAX_TOKENS
        )
        is_estimated = self.knows_kv_cache and not (self.attention_profiles or self.expert_profiles)
        return max(near, MAX_DECODE_BATCH) if is_estimated and self.phase == "decode" else near

    @property
    def overlaps(self) -> tuple[str, ...]:
        """The names of the schedules to try."""
        others = (TRAINING_OVERLAP.name,) if self.phase == "training" else OVERLAPS_BY_FRAMEWORK[self.framework]
        return (NO_OVERLAP.name, *(others if self.overlap else ()))

    def step_shape(self, topology: str, batch: int, phase: StepPhase) -> StepShape:
        default_weights = self.model.architecture.default_weights if self.model.architecture else "fp8"
        return StepShape(
            phase=phase,
            batch=batch,
            context=self.context,
            weights=self.weights.get(topology, WEIGHT_FORMATS[default_weights]),
            kv=self.kv_formats.get(topology, BF16),
            attention_tp=self.attention_tp.get(topology, 1),
            draft_tokens=self.draft_tokens,
            accepted_tokens=self.accepted_tokens or 1.0,
        )

    def short_name(self, topology: str) -> str:
        """Returns the name under which a topology is shown: its file's stem, unless another has the same stem."""
        stems = Counter(Path(name).stem for name in self.topologies)
        return Path(topology).stem if stems[Path(topology).stem] == 1 else topology


def default_batch(phase: StepPhase | None, max_batch: int | None) -> int:
    usual = _DEFAULT_PREFILL_TOKENS if phase in ("prefill", "training") else _DEFAULT_DECODE_BATCH
    return max(min(usual, max_batch or usual), 1)


def _check_range(flag: str, values: Sequence[int], limit: int, hint: str = "") -> None:
    for value in values:
        if not 1 <= value <= limit:
            raise InputError(f"{flag} {value}: expected 1 to {limit}{hint}")


def parse_per_topology(
    flag: str,
    arguments: Sequence[str] | None,
    topologies: Sequence[str],
    parse_value: Callable[[str], Value],
    *,
    has_default: bool = False,
) -> dict[str, Value]:
    """Parses the arguments of a repeated flag into a value for every topology. With no arguments, returns no values.

    `TOPOLOGY=VALUE` applies to the topology with that name or file stem. A bare `VALUE` applies to all the others.
    Unless the flag `has_default`, a topology without a value is an error.
    """
    values: dict[str, Value] = {}
    for text in arguments or ():
        with error_context(f"{flag} {text!r}"):
            name, _, value = text.rpartition("=")
            matches = [each for each in topologies if name.lower() in (each.lower(), Path(each).stem.lower())]
            if name and len(matches) != 1:
                raise InputError(f"{name!r} must name exactly one --topology. {did_you_mean(name, topologies)}")
            if (key := matches[0] if name else "") in values:
                raise InputError(f"{name or 'the value for all topologies'} is given twice")
            values[key] = parse_value(value)
    missing = [] if "" in values else [name for name in topologies if name not in values]
    if arguments and missing and not has_default:
        raise InputError(f"{flag} is missing for {missing[0]}; add {flag} {missing[0]}=VALUE")
    return {name: values[name if name in values else ""] for name in topologies if name not in missing}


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


def parse_whole(text: str) -> int:
    if (number := parse_positive(text)) != int(number):
        raise InputError(f"{text!r} is not a whole number")
    return int(number)


def parse_positive(text: str) -> float:
    """Parses a number from 1e-9 to 1e12, and raises InputError for anything else."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-9 <= number <= 1e12:
        raise InputError(f"{text!r} is not a number above zero (from 1e-9 to 1e12)")
    return number
