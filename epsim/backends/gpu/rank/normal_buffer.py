"""Normal-mode dispatch and combine on torch tensors."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from epsim.backends.gpu.buffer_layout import VEC_BYTES, NormalLayout
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.process_group import ProcessGroup


class Rows(NamedTuple):
    """Tokens, as dispatch takes and gives them."""

    x: torch.Tensor
    scales: torch.Tensor
    """Has no columns for BF16."""
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor


@dataclass(frozen=True)
class Received:
    """Dispatch's output, sized for the worst case and ordered by source rank, then token."""

    rows: Rows
    members: torch.Tensor
    """[peer][chunk]: a bit for each of this rank's tokens that went there."""
    offsets: torch.Tensor
    """[peer][chunk]: the rows from that peer before each chunk, and then their total."""

    @classmethod
    def empty(cls, shape: NormalLayout, device: torch.device) -> "Received":
        def empty(num_rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty((num_rows, width), dtype=dtype, device=device)

        rows = Rows(
            x=empty(shape.max_rows, shape.hidden, torch.float8_e4m3fn if shape.use_fp8 else torch.bfloat16),
            scales=empty(shape.max_rows, shape.num_scales, torch.float32),
            topk_idx=empty(shape.max_rows, shape.topk, torch.int32),
            topk_weights=empty(shape.max_rows, shape.topk, torch.float32),
        )
        return cls(
            rows, empty(shape.ep, shape.num_chunks, torch.int32), empty(shape.ep, shape.num_chunks + 1, torch.int32)
        )


class NormalBuffer:
    """All ranks make the same calls in the same order. Tensors are contiguous, and `topk_idx` is int32."""

    def __init__(self, group: ProcessGroup, world: kernel_abi.World, shape: NormalLayout) -> None:
        self._group, self._shape, self._parts = group, shape, shape.parts
        self._world = kernel_abi.World.from_buffer_copy(world)
        self._world.num_sms = self.num_sms = 2 * shape.num_channels
        self._epochs = itertools.count(1)
        self._first_steps = itertools.count(0, shape.num_steps)

    def dispatch(self, sent: Rows, *, out: Received, stamps: int | None = None) -> None:
        self._lay_out(sent.topk_idx, out)
        columns = (
            kernel_abi.Column(a.data_ptr(), b.data_ptr(), a.shape[1])
            for a, b in zip(sent[1:], out.rows[1:], strict=True)
        )
        args = kernel_abi.NormalDispatchArgs(
            call=self._next_call(out, self._shape.dispatch_slot_bytes, stamps),
            x=sent.x.data_ptr(),
            recv_x=out.rows.x.data_ptr(),
            columns=tuple(columns),
            num_tokens=len(sent.x),
            num_data_vecs=self._shape.data_bytes // VEC_BYTES,
        )
        self._group.launch("normal_dispatch", args)

    def combine(self, x: torch.Tensor, handle: Received, *, out: torch.Tensor, stamps: int | None = None) -> None:
        """`x` holds a BF16 result for each received row."""
        args = kernel_abi.NormalCombineArgs(
            call=self._next_call(handle, self._shape.combine_slot_bytes, stamps),
            x=x.data_ptr(),
            combined_x=out.data_ptr(),
            num_tokens=len(out),
            num_vecs=self._shape.token_bytes // VEC_BYTES,
        )
        self._group.launch("normal_combine", args)

    def _lay_out(self, topk_idx: torch.Tensor, handle: Received) -> None:
        shape, base, epoch = self._shape, self._world.buffer, next(self._epochs)
        counts = base + epoch % 2 * shape.ep * shape.counts_bytes
        args = kernel_abi.LayoutArgs(
            world=self._world,
            epochs=base + self._parts.epochs,
            sent_counts=counts + self._parts.sent_counts,
            recv_counts=counts + self._parts.recv_counts,
            topk_idx=topk_idx.data_ptr(),
            members=handle.members.data_ptr(),
            recv_offsets=handle.offsets.data_ptr(),
            epoch=epoch,
            num_tokens=len(topk_idx),
            num_topk=shape.topk,
            num_local_experts=shape.num_local_experts,
            num_chunks=shape.num_chunks,
            chunk_tokens=shape.chunk_tokens,
            counts_stride=shape.counts_bytes // topk_idx.itemsize,
        )
        self._group.launch("normal_layout", args)

    def _next_call(self, handle: Received, slot_bytes: int, stamps: int | None) -> kernel_abi.NormalCall:
        shape, base, parts = self._shape, self._world.buffer, self._parts
        return kernel_abi.NormalCall(
            world=self._world,
            tails=base + parts.tails,
            heads=base + parts.heads,
            rings=base + parts.rings,
            staging=base + parts.staging,
            stamps=stamps,
            members=handle.members.data_ptr(),
            recv_offsets=handle.offsets.data_ptr(),
            first_step=next(self._first_steps),
            num_chunks=shape.num_chunks,
            chunk_tokens=shape.chunk_tokens,
            num_stages=shape.num_stages,
            stage_bytes=shape.stage_bytes,
            slot_vecs=slot_bytes // VEC_BYTES,
        )
