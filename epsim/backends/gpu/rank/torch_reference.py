"""Dispatch and combine in plain torch, and the comparison of the kernels' outputs with them."""

from dataclasses import dataclass

import torch

from epsim.backends.gpu.buffer_layout import CHANNELS_PER_SCALE, BufferLayout
from epsim.backends.gpu.rank.low_latency_buffer import Packed
from epsim.backends.gpu.rank.normal_buffer import Received, Rows

_FP8_MAX = 448.0
_MIN_AMAX = 1e-4
_POISON = 0xFF  # In every byte, it is NaN in each float format and -1 as an integer.


@dataclass(frozen=True)
class Inputs:
    """What one rank passes to dispatch and combine."""

    x: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    @classmethod
    def random(cls, shape: BufferLayout, routes: list[list[int]], *, seed: int, device: torch.device) -> "Inputs":
        """Any rank can draw the same again, since all have the same kind of GPU."""
        generator = torch.Generator(device).manual_seed(seed)
        x = torch.randn((len(routes), shape.hidden), generator=generator, device=device)
        weights = torch.rand((len(routes), shape.topk), generator=generator, device=device)
        topk_idx = torch.tensor(routes, dtype=torch.int32).reshape(len(routes), shape.topk)
        return cls(x.bfloat16(), topk_idx.to(device), weights)

    def rows(self, shape: BufferLayout) -> Rows:
        """As normal mode takes them: its caller casts."""
        return Rows(*encode(self.x, use_fp8=shape.use_fp8), self.topk_idx, self.topk_weights)

    def selects(self, shape: BufferLayout) -> torch.Tensor:
        """Tokens x ranks: whether the rank holds any of the token's experts."""
        ranks = torch.arange(shape.ep, device=self.x.device)
        return (self.topk_idx.unsqueeze(2) // shape.num_local_experts == ranks).any(dim=1)

    def by_rank(self, shape: BufferLayout) -> "Inputs":
        """The same tokens with each selected rank as one expert, of weight 1."""
        selects = self.selects(shape)
        return Inputs(self.x, torch.where(selects, torch.arange(shape.ep, device=self.x.device), -1), selects.float())


def encode(x: torch.Tensor, *, use_fp8: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and scales that dispatch sends."""
    if not use_fp8:
        return x, x.new_empty((len(x), 0), dtype=torch.float32)
    groups = x.float().unflatten(1, (-1, CHANNELS_PER_SCALE))
    amax = groups.abs().amax(dim=2, keepdim=True).clamp(min=_MIN_AMAX)
    # Only a quotient of two tensors is correctly rounded: with a scalar, torch multiplies by a reciprocal.
    limit = torch.full_like(amax, _FP8_MAX)
    return (groups * (limit / amax)).flatten(1).to(torch.float8_e4m3fn), (amax / limit).squeeze(2)


def apply_expert(data: torch.Tensor, scales: torch.Tensor, expert: torch.Tensor) -> torch.Tensor:
    """Stands in for the experts' MLPs. Each has a gain of its own, so that mixing two up shows."""
    values = data.float()
    if scales.shape[1]:
        values = values * scales.repeat_interleave(CHANNELS_PER_SCALE, dim=1)
    gain = (1 + expert * 37 % 251).float() / 64
    return (values * gain.unsqueeze(1)).bfloat16()


def poison(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        if tensor.numel():
            tensor.view(torch.uint8).fill_(_POISON)


def dispatch_error(shape: BufferLayout, rank: int, inputs: list[Inputs], packed: Packed) -> str | None:
    """The first difference from what `rank` must receive, bit for bit. `packed` was poisoned beforehand."""
    first_expert = rank * shape.num_local_experts
    counts = packed.offsets.diff().reshape(shape.num_local_experts, shape.ep).tolist()
    routes = [source.topk_idx.cpu() for source in inputs]
    src_idx = packed.src_idx.cpu()
    data, scales = encode(torch.cat([source.x for source in inputs]), use_fp8=shape.use_fp8)

    for local, expert in enumerate(range(first_expert, first_expert + shape.num_local_experts)):
        senders: list[int] = []  # For each row, its token's place among those of all ranks.
        first_token = 0
        for src_rank, count in enumerate(counts[local]):
            due = (routes[src_rank] == expert).any(dim=1).nonzero().flatten().tolist()
            if count != len(due):
                return f"expert {expert} counted {count} tokens from rank {src_rank}, not {len(due)}"
            tokens = src_idx[local, len(senders) : len(senders) + count].tolist()
            if sorted(tokens) != due:
                return f"expert {expert} did not get token {min(set(due) - set(tokens))} of rank {src_rank}"
            senders += [first_token + token for token in tokens]
            first_token += len(routes[src_rank])

        outputs = {"data": (packed.x, data), "scales": (packed.scales, scales)}
        for name, (output, sent) in outputs.items():
            if not output.numel():
                continue
            got = output[local].view(torch.uint8)
            expected = torch.full_like(got, _POISON)
            if senders:
                expected[: len(senders)] = sent.view(torch.uint8)[senders]
            if rows := (got != expected).any(dim=1).nonzero().flatten().tolist():
                return f"expert {expert}, which has {len(senders)} tokens, has wrong {name} in row {rows[0]}"
    return None


def normal_dispatch_error(shape: BufferLayout, rank: int, inputs: list[Inputs], received: Received) -> str | None:
    """The first difference from what `rank` must receive, bit for bit. `received` was poisoned beforehand."""
    first_row = 0
    for src_rank, (source, count) in enumerate(zip(inputs, received.offsets[:, -1].tolist(), strict=True)):
        tokens = source.selects(shape)[:, rank].nonzero().flatten()
        if count != len(tokens):
            return f"it counted {count} tokens from rank {src_rank}, not {len(tokens)}"
        for name, output, sent in zip(Rows._fields, received.rows, source.rows(shape), strict=True):
            if not (count and output.numel()):
                continue
            got = output.view(torch.uint8)[first_row : first_row + count]
            if wrong := tokens[(got != sent.view(torch.uint8)[tokens]).any(dim=1)].tolist():
                return f"token {wrong[0]} of rank {src_rank} has wrong {name}, the first of {len(wrong)}"
        first_row += count
    for name, output in zip(Rows._fields, received.rows, strict=True):
        if output.numel() and (output.view(torch.uint8)[first_row:] != _POISON).any():
            return f"{name} was written beyond its {first_row} rows"
    return None


def combine_error(shape: BufferLayout, inputs: Inputs, combined: torch.Tensor) -> str | None:
    """The first value that is further from the float64 sum than rounding explains."""
    data, scales = encode(inputs.x, use_fp8=shape.use_fp8)
    expected = torch.zeros_like(combined, dtype=torch.float64)
    for experts, weights in zip(inputs.topk_idx.T, inputs.topk_weights.T, strict=True):
        weights = torch.where(experts >= 0, weights, 0.0).double()
        expected += weights.unsqueeze(1) * apply_expert(data, scales, experts).double()

    # Half a BF16 step, and an FP32 rounding for each term. The terms share a sign, so nothing cancels.
    tolerance = expected.abs() * (2**-8 + shape.topk * 2**-23)
    is_wrong = ~((combined.double() - expected).abs() <= tolerance)  # True for NaN.
    if not is_wrong.any():
        return None
    token, channel = is_wrong.nonzero()[0].tolist()
    return (
        f"token {token}, channel {channel} is {combined[token, channel].item():g}, not "
        f"{expected[token, channel].item():g}; {is_wrong.sum().item()} of {is_wrong.numel()} values are wrong"
    )
