"""Launches the normal-mode layout, dispatch and combine kernels on torch tensors."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from epsim.backends.gpu.buffer_layout_and_limits import VEC_BYTES, NormalLayout
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.own_kernels.process_group import ProcessGroup


class TokenTensors(NamedTuple):
    """The tensors that dispatch sends or receives, each with one row per token."""

    x: torch.Tensor
    scales: torch.Tensor
    """The FP8 scales. The tensor has no columns for BF16."""
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor


@dataclass(frozen=True)
class NormalDispatchOutput:
    """The output of dispatch, sized for the worst case and ordered by source rank, then by token."""

    rows: TokenTensors
    token_masks: torch.Tensor
    """For each [peer][chunk], one bit per token of this rank, set if the token went to that peer."""
    offsets: torch.Tensor
    """For each [peer][chunk], the number of rows from that peer before the chunk. The last column is their total."""

    @classmethod
    def empty(cls, layout: NormalLayout, device: torch.device) -> "NormalDispatchOutput":
        def empty(num_rows: int, num_columns: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty((num_rows, num_columns), dtype=dtype, device=device)

        rows = TokenTensors(
            x=empty(layout.max_rows, layout.hidden, torch.float8_e4m3fn if layout.use_fp8 else torch.bfloat16),
            scales=empty(layout.max_rows, layout.num_scales, torch.float32),
            topk_idx=empty(layout.max_rows, layout.topk, torch.int32),
            topk_weights=empty(layout.max_rows, layout.topk, torch.float32),
        )
        return cls(
            rows, empty(layout.ep, layout.num_chunks, torch.int32), empty(layout.ep, layout.num_chunks + 1, torch.int32)
        )


class NormalBuffer:
    """One rank's normal-mode buffer.

    All ranks must make the same calls in the same order. Tensors must be contiguous, and `topk_idx` must be int32.
    `timestamps` is the device address at which the kernel records its times.
    """

    def __init__(self, group: ProcessGroup, ctx: kernel_abi.RankContext, layout: NormalLayout) -> None:
        self._group, self._layout, self._offsets = group, layout, layout.offsets
        self._ctx = kernel_abi.RankContext.from_buffer_copy(ctx)
        self._ctx.num_sms = self.num_sms = 2 * layout.num_channels
        self._epochs = itertools.count(1)
        self._first_steps = itertools.count(0, layout.num_steps)

    def dispatch(self, sent: TokenTensors, *, out: NormalDispatchOutput, timestamps: int | None = None) -> None:
        """Sends each token once to every rank that holds one of its experts, and receives into `out`.

        `out` must hold the layout of these tokens, from `compute_dispatch_layout`.
        """
        columns = (
            kernel_abi.MetadataColumn(src.data_ptr(), dst.data_ptr(), src.shape[1])
            for src, dst in zip(sent[1:], out.rows[1:], strict=True)
        )
        args = kernel_abi.NormalDispatchArgs(
            call=self._next_call(out, self._layout.dispatch_slot_bytes, timestamps),
            x=sent.x.data_ptr(),
            recv_x=out.rows.x.data_ptr(),
            columns=tuple(columns),
            num_tokens=len(sent.x),
            num_data_vecs=self._layout.data_bytes // VEC_BYTES,
        )
        self._group.launch("normal_dispatch", args)

    def combine(
        self, x: torch.Tensor, handle: NormalDispatchOutput, *, out: torch.Tensor, timestamps: int | None = None
    ) -> None:
        """Sends `x`, a BF16 result per received row, back to the tokens' ranks, and stores the sums in `out`."""
        args = kernel_abi.NormalCombineArgs(
            call=self._next_call(handle, self._layout.combine_slot_bytes, timestamps),
            x=x.data_ptr(),
            combined_x=out.data_ptr(),
            num_tokens=len(out),
            num_vecs=self._layout.token_bytes // VEC_BYTES,
        )
        self._group.launch("normal_combine", args)

    def compute_dispatch_layout(self, topk_idx: torch.Tensor, handle: NormalDispatchOutput) -> None:
        """Counts each chunk's tokens for each rank, and exchanges the counts."""
        layout, base, epoch = self._layout, self._ctx.buffer, next(self._epochs)
        counts = base + epoch % 2 * layout.ep * layout.counts_bytes
        args = kernel_abi.DispatchLayoutArgs(
            ctx=self._ctx,
            epochs=base + self._offsets.epochs,
            sent_counts=counts + self._offsets.sent_counts,
            recv_counts=counts + self._offsets.recv_counts,
            topk_idx=topk_idx.data_ptr(),
            token_masks=handle.token_masks.data_ptr(),
            recv_offsets=handle.offsets.data_ptr(),
            epoch=epoch,
            num_tokens=len(topk_idx),
            num_topk=layout.topk,
            num_local_experts=layout.num_local_experts,
            num_chunks=layout.num_chunks,
            chunk_tokens=layout.chunk_tokens,
            counts_stride=layout.counts_bytes // topk_idx.itemsize,
        )
        self._group.launch("normal_layout", args)

    def _next_call(
        self, handle: NormalDispatchOutput, slot_bytes: int, timestamps: int | None
    ) -> kernel_abi.NormalCall:
        layout, base, offsets = self._layout, self._ctx.buffer, self._offsets
        return kernel_abi.NormalCall(
            ctx=self._ctx,
            tails=base + offsets.tails,
            heads=base + offsets.heads,
            rings=base + offsets.rings,
            staging=base + offsets.staging,
            timestamps=timestamps,
            token_masks=handle.token_masks.data_ptr(),
            recv_offsets=handle.offsets.data_ptr(),
            first_step=next(self._first_steps),
            num_chunks=layout.num_chunks,
            chunk_tokens=layout.chunk_tokens,
            num_stages=layout.num_stages,
            stage_bytes=layout.stage_bytes,
            slot_vecs=slot_bytes // VEC_BYTES,
        )
