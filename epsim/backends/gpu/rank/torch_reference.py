"""Computes dispatch and combine in plain torch, and compares the kernels' outputs with the result."""

from dataclasses import dataclass

import torch

from epsim.backends.gpu.buffer_layout_and_limits import CHANNELS_PER_SCALE, BufferLayout
from epsim.backends.gpu.rank.low_latency_buffer import LowLatencyDispatchOutput
from epsim.backends.gpu.rank.normal_buffer import NormalDispatchOutput, TokenTensors

_FP8_MAX = 448.0
_MIN_AMAX = 1e-4
_POISON = 0xFF  # A value with this in every byte is NaN in each float format, and -1 as an integer.


@dataclass(frozen=True)
class RankInputs:
    """What one rank passes to dispatch and combine."""

    x: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    @classmethod
    def random(cls, layout: BufferLayout, routes: list[list[int]], *, seed: int, device: torch.device) -> "RankInputs":
        """Returns random tokens and weights. All ranks have the same kind of GPU, so a seed gives each the same."""
        generator = torch.Generator(device).manual_seed(seed)
        x = torch.randn((len(routes), layout.hidden), generator=generator, device=device)
        weights = torch.rand((len(routes), layout.topk), generator=generator, device=device)
        topk_idx = torch.tensor(routes, dtype=torch.int32).reshape(len(routes), layout.topk)
        return cls(x.bfloat16(), topk_idx.to(device), weights)

    def rows(self, layout: BufferLayout) -> TokenTensors:
        """Returns the tensors that normal-mode dispatch takes. In that mode, the caller casts to FP8."""
        return TokenTensors(*cast_for_dispatch(self.x, use_fp8=layout.use_fp8), self.topk_idx, self.topk_weights)

    def selected_ranks(self, layout: BufferLayout) -> torch.Tensor:
        """Returns a [token][rank] mask of whether the rank holds any of the token's experts."""
        ranks = torch.arange(layout.ep, device=self.x.device)
        return (self.topk_idx.unsqueeze(2) // layout.num_local_experts == ranks).any(dim=1)

    def with_ranks_as_experts(self, layout: BufferLayout) -> "RankInputs":
        """Returns the same tokens, with each selected rank as one expert of weight 1."""
        selected_ranks = self.selected_ranks(layout)
        return RankInputs(
            self.x,
            torch.where(selected_ranks, torch.arange(layout.ep, device=self.x.device), -1),
            selected_ranks.float(),
        )


def cast_for_dispatch(x: torch.Tensor, *, use_fp8: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the data and the scales that dispatch sends for the BF16 tokens `x`."""
    if not use_fp8:
        return x, x.new_empty((len(x), 0), dtype=torch.float32)
    groups = x.float().unflatten(1, (-1, CHANNELS_PER_SCALE))
    amax = groups.abs().amax(dim=2, keepdim=True).clamp(min=_MIN_AMAX)
    # Only a quotient of two tensors is correctly rounded: with a scalar, torch multiplies by a reciprocal.
    limit = torch.full_like(amax, _FP8_MAX)
    return (groups * (limit / amax)).flatten(1).to(torch.float8_e4m3fn), (amax / limit).squeeze(2)


def apply_expert(data: torch.Tensor, scales: torch.Tensor, expert: torch.Tensor) -> torch.Tensor:
    """Replaces the experts' MLPs with a gain. The gain depends on the expert, so that mixing two up is detected."""
    values = data.float()
    if scales.shape[1]:
        values = values * scales.repeat_interleave(CHANNELS_PER_SCALE, dim=1)
    gain = (1 + expert * 37 % 251).float() / 64
    return (values * gain.unsqueeze(1)).bfloat16()


def poison(*tensors: torch.Tensor) -> None:
    """Fills the tensors with NaN or -1, so that a value that the kernels did not write cannot pass a check."""
    for tensor in tensors:
        if tensor.numel():
            tensor.view(torch.uint8).fill_(_POISON)


def low_latency_dispatch_error(
    layout: BufferLayout, rank: int, inputs: list[RankInputs], packed: LowLatencyDispatchOutput
) -> str | None:
    """Returns the first difference, bit for bit, from what `rank` must receive in low-latency mode.

    `packed` must have been poisoned before the dispatch.
    """
    first_expert = rank * layout.num_local_experts
    counts = packed.offsets.diff().reshape(layout.num_local_experts, layout.ep).tolist()
    routes = [source.topk_idx.cpu() for source in inputs]
    src_idx = packed.src_idx.cpu()
    data, scales = cast_for_dispatch(torch.cat([source.x for source in inputs]), use_fp8=layout.use_fp8)

    for local, expert in enumerate(range(first_expert, first_expert + layout.num_local_experts)):
        src_tokens: list[int] = []  # For each row, the index of its token among the tokens of all ranks.
        first_token = 0
        for src_rank, count in enumerate(counts[local]):
            expected_tokens = (routes[src_rank] == expert).any(dim=1).nonzero().flatten().tolist()
            if count != len(expected_tokens):
                return f"expert {expert} counted {count} tokens from rank {src_rank}, not {len(expected_tokens)}"
            tokens = src_idx[local, len(src_tokens) : len(src_tokens) + count].tolist()
            if sorted(tokens) != expected_tokens:
                return f"expert {expert} did not get token {min(set(expected_tokens) - set(tokens))} of rank {src_rank}"
            src_tokens += [first_token + token for token in tokens]
            first_token += len(routes[src_rank])

        outputs = {"data": (packed.x, data), "scales": (packed.scales, scales)}
        for name, (output, sent) in outputs.items():
            if not output.numel():
                continue
            actual = output[local].view(torch.uint8)
            expected = torch.full_like(actual, _POISON)
            if src_tokens:
                expected[: len(src_tokens)] = sent.view(torch.uint8)[src_tokens]
            if rows := (actual != expected).any(dim=1).nonzero().flatten().tolist():
                return f"expert {expert}, which has {len(src_tokens)} tokens, has wrong {name} in row {rows[0]}"
    return None


def normal_dispatch_error(
    layout: BufferLayout, rank: int, inputs: list[RankInputs], received: NormalDispatchOutput
) -> str | None:
    """Returns the first difference, bit for bit, from what `rank` must receive in normal mode.

    `received` must have been poisoned before the dispatch.
    """
    first_row = 0
    for src_rank, (source, count) in enumerate(zip(inputs, received.offsets[:, -1].tolist(), strict=True)):
        tokens = source.selected_ranks(layout)[:, rank].nonzero().flatten()
        if count != len(tokens):
            return f"it counted {count} tokens from rank {src_rank}, not {len(tokens)}"
        for name, output, sent in zip(TokenTensors._fields, received.rows, source.rows(layout), strict=True):
            if not (count and output.numel()):
                continue
            actual = output.view(torch.uint8)[first_row : first_row + count]
            if wrong := tokens[(actual != sent.view(torch.uint8)[tokens]).any(dim=1)].tolist():
                return f"token {wrong[0]} of rank {src_rank} has wrong {name}, the first of {len(wrong)}"
        first_row += count
    for name, output in zip(TokenTensors._fields, received.rows, strict=True):
        if output.numel() and (output.view(torch.uint8)[first_row:] != _POISON).any():
            return f"{name} was written beyond its {first_row} rows"
    return None


def combine_error(layout: BufferLayout, inputs: RankInputs, combined: torch.Tensor) -> str | None:
    """Describes the first value that is further from the float64 sum than rounding explains, if there is one."""
    data, scales = cast_for_dispatch(inputs.x, use_fp8=layout.use_fp8)
    expected = torch.zeros_like(combined, dtype=torch.float64)
    for experts, weights in zip(inputs.topk_idx.T, inputs.topk_weights.T, strict=True):
        weights = torch.where(experts >= 0, weights, 0.0).double()
        expected += weights.unsqueeze(1) * apply_expert(data, scales, experts).double()

    # Allow half a BF16 step, and an FP32 rounding per term. The terms have the same sign, so nothing cancels.
    tolerance = expected.abs() * (2**-8 + layout.topk * 2**-23)
    is_wrong = ~((combined.double() - expected).abs() <= tolerance)  # The negation makes NaN count as wrong.
    if not is_wrong.any():
        return None
    token, channel = is_wrong.nonzero()[0].tolist()
    return (
        f"token {token}, channel {channel} is {combined[token, channel].item():g}, not "
        f"{expected[token, channel].item():g}; {is_wrong.sum().item()} of {is_wrong.numel()} values are wrong"
    )
