"""Low-latency dispatch and combine on torch tensors."""

from dataclasses import dataclass

import torch

from epsim.backends.gpu.buffer_layout import LowLatencyLayout
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.process_group import ProcessGroup


@dataclass(frozen=True)
class Packed:
    """Dispatch's output, [local expert][ep * max_tokens], with each expert's rows grouped by source rank."""

    x: torch.Tensor
    scales: torch.Tensor
    """Has no columns for BF16."""
    src_idx: torch.Tensor
    offsets: torch.Tensor
    """The number of messages before each (local expert, source rank) pair, and then their total."""

    @classmethod
    def empty(cls, shape: LowLatencyLayout, device: torch.device) -> "Packed":
        rows = (shape.num_local_experts, shape.ep * shape.max_tokens)
        dtype = torch.float8_e4m3fn if shape.use_fp8 else torch.bfloat16
        return cls(
            x=torch.empty((*rows, shape.hidden), dtype=dtype, device=device),
            scales=torch.empty((*rows, shape.num_scales), dtype=torch.float32, device=device),
            src_idx=torch.empty(rows, dtype=torch.int32, device=device),
            offsets=torch.empty(shape.experts + 1, dtype=torch.int32, device=device),
        )


class LowLatencyBuffer:
    """All ranks make the same calls in the same order. Tensors are contiguous, and `topk_idx` is int32."""

    def __init__(self, group: ProcessGroup, world: kernel_abi.World, shape: LowLatencyLayout) -> None:
        self._group = group
        self._world = world
        self._shape = shape
        self._sets = shape.buffer_sets
        self._num_sent = torch.zeros(shape.experts, dtype=torch.int32, device=group.device)
        self._num_blocks_sent = torch.zeros(1, dtype=torch.int32, device=group.device)

    def dispatch(self, x: torch.Tensor, topk_idx: torch.Tensor, *, out: Packed, stamps: int | None = None) -> None:
        args = kernel_abi.DispatchArgs(
            call=self._next_call(topk_idx, self._shape.dispatch_slot_bytes, stamps),
            x=x.data_ptr(),
            num_sent=self._num_sent.data_ptr(),
            recv_x=out.x.data_ptr(),
            recv_scales=out.scales.data_ptr() if self._shape.use_fp8 else None,
            recv_src_idx=out.src_idx.data_ptr(),
            recv_offsets=out.offsets.data_ptr(),
        )
        self._group.launch("low_latency_dispatch", args)

    def combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Packed,
        *,
        out: torch.Tensor,
        stamps: int | None = None,
    ) -> None:
        """`x` holds the experts' BF16 results, in the rows where `handle` has their tokens."""
        args = kernel_abi.CombineArgs(
            call=self._next_call(topk_idx, self._shape.combine_slot_bytes, stamps),
            x=x.data_ptr(),
            recv_src_idx=handle.src_idx.data_ptr(),
            recv_offsets=handle.offsets.data_ptr(),
            topk_weights=topk_weights.data_ptr(),
            combined_x=out.data_ptr(),
        )
        self._group.launch("low_latency_combine", args)

    def _next_call(self, topk_idx: torch.Tensor, slot_bytes: int, stamps: int | None) -> kernel_abi.LowLatencyCall:
        current, other = self._sets
        self._sets.reverse()
        base = self._world.buffer
        return kernel_abi.LowLatencyCall(
            world=self._world,
            signals=base + current.signals,
            next_signals=base + other.signals,
            send_slots=base + current.send_slots,
            recv_slots=base + current.recv_slots,
            num_blocks_sent=self._num_blocks_sent.data_ptr(),
            stamps=stamps,
            topk_idx=topk_idx.data_ptr(),
            num_tokens=len(topk_idx),
            max_tokens=self._shape.max_tokens,
            hidden=self._shape.hidden,
            num_experts=self._shape.experts,
            num_topk=self._shape.topk,
            slot_bytes=slot_bytes,
        )
