"""The order in which inference and training frameworks issue one layer's compute and communication.

A schedule repeats for every MoE layer. The two micro-batches are A and B.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from epsim.job.compute.step_shape import StepShape


class Action(NamedTuple):
    verb: Literal["compute", "send", "receive"]
    """`send` starts a call and `receive` waits for it."""
    micro_batch: str
    name: str
    """The stage or the call."""
    fraction: float = 1.0
    """The part of the stage that it computes."""


@dataclass(frozen=True)
class OverlapSchedule:
    name: str
    """The name in results and in tables of measurements."""
    title: str
    actions: tuple[Action, ...]
    splits_batch: bool = False
    combine_sms: int = 0
    """The number of SMs that combine gets on a second stream, or 0 if the library chooses."""
    beside_combine: tuple[str, ...] = ()
    """The stages that give up those SMs."""


def _compute(micro_batch: str, *stages: str) -> tuple[Action, ...]:
    return tuple(Action("compute", micro_batch, stage) for stage in stages)


def _send(micro_batch: str, call: str) -> tuple[Action, ...]:
    return (Action("send", micro_batch, call),)


def _receive(micro_batch: str, call: str) -> tuple[Action, ...]:
    return (Action("receive", micro_batch, call),)


def _attention(micro_batch: str) -> tuple[Action, ...]:
    return _compute(micro_batch, "projections", "attention", "router")


def _experts(micro_batch: str) -> tuple[Action, ...]:
    return _compute(micro_batch, "experts up", "experts down")


def _shared(micro_batch: str) -> tuple[Action, ...]:
    return _compute(micro_batch, "shared expert")


def _dispatch_to_combine(micro_batch: str) -> tuple[Action, ...]:
    return _receive(micro_batch, "dispatch") + _experts(micro_batch) + _send(micro_batch, "combine")


def _both_calls(micro_batch: str) -> tuple[Action, ...]:
    return _send(micro_batch, "dispatch") + _dispatch_to_combine(micro_batch) + _receive(micro_batch, "combine")


NO_OVERLAP = OverlapSchedule("none", "no overlap", _attention("A") + _both_calls("A") + _shared("A"))
TRAINING_WITHOUT_OVERLAP = replace(
    NO_OVERLAP, actions=NO_OVERLAP.actions + _both_calls("B") + _experts("B") + (_shared("B") + _attention("B")) * 2
)


def _sglang_decode() -> OverlapSchedule:
    """Each micro-batch has five stages, and A runs two ahead (SGLang, `batch_overlap/operations_strategy.py`)."""
    a, b = (
        (
            _compute(half, "projections"),
            _compute(half, "attention", "router"),
            _send(half, "dispatch") + _shared(half),
            _dispatch_to_combine(half),
            _receive(half, "combine"),
        )
        for half in "AB"
    )
    actions = tuple(action for stage in range(5) for action in a[(stage + 2) % 5] + b[stage])
    return OverlapSchedule("tbo", "two-batch overlap", actions, splits_batch=True)


def _sglang_prefill() -> OverlapSchedule:
    """The micro-batches alternate in two stages, and the shared expert runs before the wait for combine."""
    a, b = (_shared(half) + _receive(half, "combine") + _attention(half) + _send(half, "dispatch") for half in "AB")
    actions = a + b + _dispatch_to_combine("A") + _dispatch_to_combine("B")
    return OverlapSchedule("tbo", "two-batch overlap", actions, splits_batch=True)


def _vllm() -> OverlapSchedule:
    """Each call runs under the other micro-batch's compute (vLLM, `docs/design/dbo.md`)."""
    calls_and_compute = (
        ("B", "dispatch", _attention("A")),
        ("A", "dispatch", _experts("B")),
        ("B", "combine", _shared("B") + _experts("A")),
        ("A", "combine", _shared("A") + _attention("B")),
    )
    stages = (_send(half, call) + compute + _receive(half, call) for half, call, compute in calls_and_compute)
    return OverlapSchedule("dbo", "dual-batch overlap", sum(stages, ()), splits_batch=True)


def _single_batch(*, is_blackwell: bool, signals_blocks: bool) -> OverlapSchedule:
    """The shared expert runs beside one of the calls (SGLang, `single_batch_overlap.py`).

    If the down product `signals_blocks`, combine sends those that are finished. The product is taken to have four waves
    of blocks, so sending starts after the first.
    """
    before = 0.25 if signals_blocks else 1.0
    first_wave, other_waves = (Action("compute", "A", "experts down", fraction) for fraction in (before, 1 - before))
    actions = (
        *_attention("A"),
        *_send("A", "dispatch"),
        *(() if is_blackwell else _shared("A")),
        *_receive("A", "dispatch"),
        *_compute("A", "experts up"),
        first_wave,
        *_send("A", "combine"),
        other_waves,
        *(_shared("A") if is_blackwell else ()),
        *_receive("A", "combine"),
    )
    beside = (*(["experts down"] if signals_blocks else []), *(["shared expert"] if is_blackwell else []))
    return OverlapSchedule(
        "sbo", "single-batch overlap", actions, combine_sms=32 if is_blackwell else 3, beside_combine=beside
    )


def _forward_and_backward() -> OverlapSchedule:
    """A's forward pass is paired with B's backward pass, as in DualPipe (arXiv 2412.19437, figure 4).

    The gradient of a combine is a dispatch. B computes each stage twice: for the inputs, and then for the weights.
    """
    actions = (
        _send("A", "dispatch")
        + _dispatch_to_combine("B")
        + _shared("B") * 2
        + _experts("B")
        + _shared("A")
        + _dispatch_to_combine("A")
        + _receive("B", "combine")
        + _attention("B")
        + _send("B", "dispatch")
        + _attention("B")
        + _receive("A", "combine")
        + _attention("A")
    )
    return OverlapSchedule("1f1b", "forward and backward overlap", actions)


TRAINING_OVERLAP = _forward_and_backward()
OVERLAPS_BY_FRAMEWORK = {"sglang": ("sbo", "tbo"), "vllm": ("dbo",)}


def find_schedule(name: str, shape: StepShape, gpu_family: str) -> OverlapSchedule:
    """Returns the schedule that `name` stands for in this step and on this GPU."""
    if name == "tbo":
        return _sglang_decode() if shape.phase == "decode" else _sglang_prefill()
    if name == "sbo":
        # On Blackwell only the NVFP4 kernel signals its blocks.
        is_blackwell = gpu_family == "blackwell"
        return _single_batch(
            is_blackwell=is_blackwell, signals_blocks=not is_blackwell or shape.weights.precision == "fp4"
        )
    return {"none": NO_OVERLAP, "dbo": _vllm(), "1f1b": TRAINING_OVERLAP}[name]
