"""Launches the low-latency dispatch and combine kernels on torch tensors."""

from dataclasses import dataclass

import torch

from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.own_kernels.process_group import ProcessGroup


@dataclass(frozen=True)
class LowLatencyDispatchOutput:
    """The output of dispatch, as [local expert][ep * max_tokens], with each expert's rows grouped by source rank."""

    x: torch.Tensor
    scales: torch.Tensor
    """The FP8 scales. The tensor has no columns for BF16."""
    src_idx: torch.Tensor
    """Each row's token index on its source rank."""
    offsets: torch.Tensor
    """The number of messages before each (local expert, source rank) pair, and then their total."""

    @classmethod
    def empty(cls, layout: LowLatencyLayout, device: torch.device) -> "LowLatencyDispatchOutput":
        rows = (layout.num_local_experts, layout.ep * layout.max_tokens)
        dtype = torch.float8_e4m3fn if layout.use_fp8 else torch.bfloat16
        return cls(
            x=torch.empty((*rows, layout.hidden), dtype=dtype, device=device),
            scales=torch.empty((*rows, layout.num_scales), dtype=torch.float32, device=device),
            src_idx=torch.empty(rows, dtype=torch.int32, device=device),
            offsets=torch.empty(layout.experts + 1, dtype=torch.int32, device=device),
        )


class LowLatencyBuffer:
    """One rank's low-latency buffer.

    All ranks must make the same calls in the same order. Tensors must be contiguous, and `topk_idx` must be int32.
    `timestamps` is the device address at which the kernel records its times.
    """

    def __init__(self, group: ProcessGroup, ctx: kernel_abi.RankContext, layout: LowLatencyLayout) -> None:
        self._group = group
        self._ctx = ctx
        self._layout = layout
        self._sets = layout.buffer_sets
        self._num_sent = torch.zeros(layout.experts, dtype=torch.int32, device=group.device)
        self._num_blocks_sent = torch.zeros(1, dtype=torch.int32, device=group.device)

    def dispatch(
        self, x: torch.Tensor, topk_idx: torch.Tensor, *, out: LowLatencyDispatchOutput, timestamps: int | None = None
    ) -> None:
        """Sends the BF16 tokens `x` to their experts, and packs the received ones into `out`."""
        args = kernel_abi.DispatchArgs(
            call=self._next_call(topk_idx, self._layout.dispatch_slot_bytes, timestamps),
            x=x.data_ptr(),
            num_sent=self._num_sent.data_ptr(),
            recv_x=out.x.data_ptr(),
            recv_scales=out.scales.data_ptr() if self._layout.use_fp8 else None,
            recv_src_idx=out.src_idx.data_ptr(),
            recv_offsets=out.offsets.data_ptr(),
        )
        self._group.launch("low_latency_dispatch", args)

    def combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: LowLatencyDispatchOutput,
        *,
        out: torch.Tensor,
        timestamps: int | None = None,
    ) -> None:
        """Sends the experts' results back to their tokens' ranks, and stores each token's weighted sum in `out`.

        `x` holds the BF16 results, in the rows where `handle` has their tokens.
        """
        args = kernel_abi.CombineArgs(
            call=self._next_call(topk_idx, self._layout.combine_slot_bytes, timestamps),
            x=x.data_ptr(),
            recv_src_idx=handle.src_idx.data_ptr(),
            recv_offsets=handle.offsets.data_ptr(),
            topk_weights=topk_weights.data_ptr(),
            combined_x=out.data_ptr(),
        )
        self._group.launch("low_latency_combine", args)

    def _next_call(self, topk_idx: torch.Tensor, slot_bytes: int, timestamps: int | None) -> kernel_abi.LowLatencyCall:
        """Returns the arguments that both kernels share, and switches to the other buffer set."""
        current, other = self._sets
        self._sets.reverse()
        base = self._ctx.buffer
        return kernel_abi.LowLatencyCall(
            ctx=self._ctx,
            signals=base + current.signals,
            next_signals=base + other.signals,
            send_slots=base + current.send_slots,
            recv_slots=base + current.recv_slots,
            num_blocks_sent=self._num_blocks_sent.data_ptr(),
            timestamps=timestamps,
            topk_idx=topk_idx.data_ptr(),
            num_tokens=len(topk_idx),
            max_tokens=self._layout.max_tokens,
            hidden=self._layout.hidden,
            num_experts=self._layout.experts,
            num_topk=self._layout.topk,
            slot_bytes=slot_bytes,
        )
