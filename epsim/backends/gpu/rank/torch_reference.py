"""Makes the inputs of a check, stands in for the experts, and compares the kernels' outputs with plain torch.

The checks do not depend on the order of the received rows, or on whether a row serves one expert or several.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from epsim._util.errors import InputError
from epsim.adapter import Dispatched, Tokens
from epsim.backends.gpu.buffer_layout_and_limits import CHANNELS_PER_SCALE
from epsim.backends.gpu.rank_messages import TrialShape

_FP8_MAX = 448.0
_ROWS_PER_STEP = 2048  # Working on this many rows at a time bounds the memory that a check takes.
_EXPERT_HASH = 0x1E3779B97F4A7C15


def random_tokens(shape: TrialShape, topk_idx: torch.Tensor, values_seed: int, weights_seed: int) -> Tokens:
    """Returns random tokens with these routes. All ranks have the same kind of GPU, so a seed gives each the same.

    For FP8, each group's largest value is 448 times a power of two. Every correct cast then gives the same values,
    however it rounds its scales.
    """
    device, num_tokens = topk_idx.device, len(topk_idx)
    generator = torch.Generator(device).manual_seed(weights_seed)
    weights = 0.5 + torch.rand(topk_idx.shape, generator=generator, device=device) / 2
    generator.manual_seed(values_seed)
    x = torch.randn((num_tokens, shape.hidden), generator=generator, device=device).clamp_(-6, 6).bfloat16()
    if not shape.use_fp8:
        return Tokens(x, topk_idx, weights, None)
    num_scales = -(-shape.hidden // CHANNELS_PER_SCALE)
    scales = 1 / (16 << torch.randint(3, (num_tokens, num_scales), generator=generator, device=device)).float()
    x[:, ::CHANNELS_PER_SCALE] = _FP8_MAX * scales
    data = (x.float() / _per_channel(scales, shape.hidden)).to(torch.float8_e4m3fn)
    return Tokens(x, topk_idx, weights, (data, scales))


def overwrite_values(tokens: Tokens, source: Tokens) -> None:
    """Gives the tokens the values of `source`, in place. Their routes and weights stay."""
    for tensor, values in zip((tokens.x, *(tokens.fp8 or ())), (source.x, *(source.fp8 or ())), strict=True):
        tensor.copy_(values)


@dataclass(frozen=True)
class ReceivedRows:
    """The rows of a `Dispatched` that are for this rank's experts."""

    dispatched: Dispatched
    scales: torch.Tensor | None
    positions: torch.Tensor
    """Each row's index in the leading dimensions of `dispatched.x`."""
    experts: torch.Tensor
    """The experts as [row][k], with -1 in place of other ranks'."""
    weights: torch.Tensor | None

    @classmethod
    def select(cls, dispatched: Dispatched, shape: TrialShape, rank: int) -> "ReceivedRows":
        """Raises `InputError` if the adapter's tensors do not have the documented shapes."""
        if not isinstance(dispatched, Dispatched):
            raise InputError(f"The adapter's dispatch returned a {type(dispatched).__name__}, and not a Dispatched.")
        x, weights, topk_idx = dispatched.x, dispatched.topk_weights, _evaluate(dispatched.topk_idx)
        scales = _evaluate(dispatched.scales) if shape.use_fp8 and dispatched.scales is not None else None
        for name, value in (("x", x), ("topk_idx", topk_idx)):
            if not isinstance(value, torch.Tensor):
                raise InputError(f"The adapter gave a {type(value).__name__} for Dispatched.{name}, and not a tensor.")
        rows = tuple(x.shape[:-1])
        _check_shape("Dispatched.x", x, (*rows, shape.hidden))
        _check_shape("Dispatched.topk_idx", topk_idx, (*rows, topk_idx.shape[-1] if topk_idx.ndim == x.ndim else 1))
        if weights is not None:
            _check_shape("Dispatched.topk_weights", weights, tuple(topk_idx.shape))
        if x.dtype != (dtype := torch.float8_e4m3fn if shape.use_fp8 else torch.bfloat16) or (
            shape.use_fp8 and scales is None
        ):
            raise InputError(
                f"The scenario dispatches {dtype}{' with scales' if shape.use_fp8 else ''}, and Dispatched.x is "
                f"{x.dtype}{', with no scales' if scales is None else ''}. Set workload.dispatch_dtype to match."
            )
        if scales is not None:
            _check_shape("Dispatched.scales", scales, (*rows, -(-shape.hidden // CHANNELS_PER_SCALE)))
        experts = _own_experts(topk_idx.long(), shape, rank)
        is_used = (experts >= 0).any(dim=-1)
        return cls(
            dispatched,
            scales,
            is_used.nonzero(),
            experts[is_used],
            None if weights is None else weights[is_used].float(),
        )

    def in_steps(self) -> Iterator[tuple[slice, tuple[torch.Tensor, ...], torch.Tensor]]:
        """Yields a range of the rows, their index into `dispatched.x`, and their BF16 values."""
        x = self.dispatched.x
        for start in range(0, len(self.positions), _ROWS_PER_STEP):
            index = self.positions[rows := slice(start, start + _ROWS_PER_STEP)].unbind(1)
            if self.scales is None:
                yield rows, index, x[index]
            else:
                yield rows, index, _to_bf16(x.view(torch.uint8)[index].view(x.dtype), self.scales[index])


def dispatch_error(
    received: ReceivedRows, shape: TrialShape, rank: int, tokens_of: Callable[[int], Tokens]
) -> str | None:
    """Returns the first difference, bit for bit, from what `rank` must receive. `tokens_of` gives a rank's input."""
    empty = received.experts.new_empty(0)
    hashes = torch.cat([empty, *(_hash_rows(values) for _, _, values in received.in_steps())])
    actual = _hash_copies(hashes, received.experts, received.weights)[received.experts >= 0]
    expected = []
    for src_rank in range(shape.ep):
        tokens = tokens_of(src_rank)
        experts = _own_experts(tokens.topk_idx.long(), shape, rank)
        hashes = torch.cat([empty, *map(_hash_rows, _as_sent(tokens).split(_ROWS_PER_STEP))])
        copies = _hash_copies(hashes, experts, None if received.weights is None else tokens.topk_weights)
        if len(missing := ((experts >= 0) & ~torch.isin(copies, actual)).nonzero()):
            token, k = missing[0].tolist()
            return (
                f"expert {experts[token, k]} did not get token {token} of rank {src_rank} intact; "
                f"{len(missing)} of the {int((experts >= 0).sum())} copies from that rank are missing or wrong"
            )
        expected.append(copies[experts >= 0])
    if not torch.equal(actual.sort().values, (wanted := torch.cat(expected)).sort().values):
        return f"its experts got {len(actual)} copies of tokens, and {len(wanted)} were sent to them"
    return None


def apply_experts(received: ReceivedRows) -> torch.Tensor:
    """Returns combine's input. Rows that are for no expert are NaN, so that a sum which includes one is wrong."""
    x = received.dispatched.x
    y = torch.full(x.shape, torch.nan, dtype=torch.bfloat16, device=x.device)
    for rows, index, values in received.in_steps():
        weights = None if received.weights is None else received.weights[rows]
        y[index] = (values * _total_gain(received.experts[rows], weights, x.shape[-1])).bfloat16()
    return y


def combine_error(tokens: Tokens, combined: torch.Tensor, tolerance: float) -> str | None:
    """Describes the first value whose relative error is over `tolerance`. A sum's terms have one sign."""
    _check_shape("combine's result", combined, tuple(tokens.x.shape))
    expected = _as_sent(tokens) * _total_gain(tokens.topk_idx.long(), tokens.topk_weights, tokens.x.shape[1])
    is_wrong = ~((combined - expected).abs() <= tolerance * expected.abs())  # The negation makes NaN count as wrong.
    if not is_wrong.any():
        return None
    token, channel = divmod(int(is_wrong.flatten().byte().argmax()), is_wrong.shape[1])
    return (
        f"token {token}, channel {channel} is {combined[token, channel].item():g}, not "
        f"{expected[token, channel].item():g}; {is_wrong.sum().item()} of {is_wrong.numel()} values are wrong"
    )


def _total_gain(experts: torch.Tensor, weights: torch.Tensor | None, hidden: int) -> torch.Tensor:
    """Returns, as [row][channel], the weighted sum of the gains that stand in for the experts' MLPs.

    Each expert has 16 times its usual gain in some channels. So one lost term is far outside the tolerance there.
    """
    scaled = (1 + experts * 37 % 251 / 251) * (1.0 if weights is None else weights)
    scaled = torch.where(experts >= 0, scaled, 0.0)  # The weights of unused entries may be anything.
    gains = scaled.sum(dim=1, keepdim=True).repeat(1, 31).scatter_add_(1, experts % 31, 15 * scaled)
    return gains[:, torch.arange(hidden, device=experts.device) % 31]


def _own_experts(topk_idx: torch.Tensor, shape: TrialShape, rank: int) -> torch.Tensor:
    return torch.where(topk_idx // max(shape.experts // shape.ep, 1) == rank, topk_idx, -1)


def _as_sent(tokens: Tokens) -> torch.Tensor:
    return _to_bf16(*tokens.fp8) if tokens.fp8 else tokens.x


def _to_bf16(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (data.float() * _per_channel(scales, data.shape[1])).bfloat16()


def _per_channel(scales: torch.Tensor, hidden: int) -> torch.Tensor:
    return scales.repeat_interleave(CHANNELS_PER_SCALE, dim=1)[:, :hidden]


def _hash_rows(values: torch.Tensor) -> torch.Tensor:
    """Returns a 64-bit hash of each BF16 row: the sum of its bit patterns times random odd numbers."""
    generator = torch.Generator(values.device).manual_seed(0)
    factors = torch.randint(2**62, values.shape[1:], generator=generator, device=values.device) | 1
    return (values.contiguous().view(torch.int16) * factors).sum(dim=1)


def _hash_copies(row_hashes: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Returns, as [row][k], a hash of the row, the expert and the weight."""
    weight_bits = 0 if weights is None else weights.contiguous().view(torch.int32)
    return row_hashes.unsqueeze(1) + experts * _EXPERT_HASH + weight_bits


def _evaluate(value: torch.Tensor | Callable[[], torch.Tensor]) -> torch.Tensor:
    return value() if callable(value) else value


def _check_shape(name: str, tensor: object, shape: tuple[int, ...]) -> None:
    if (found := tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else tensor) != shape:
        raise InputError(f"The adapter gave {found!r} for {name}, which must be a tensor of the shape {shape}.")
