"""Dispatch and combine by `torch.distributed`'s all-gather and reduce-scatter, or by its all-reduce."""

import torch
import torch.distributed as dist

from epsim.adapter import Dispatched, Setup, Tokens
from epsim.libraries.nccl.adapter import NcclAdapter


class AllGatherReduceScatter(NcclAdapter):
    collectives = "ring collectives"
    index_dtype = "int32"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.note += ". Each tensor is gathered by a call of its own, and combine's time includes zeroing unused rows"

    def dispatch(self, tokens: Tokens) -> Dispatched:
        x, scales = map(self._gather, tokens.fp8) if tokens.fp8 else (self._gather(tokens.x), None)
        topk_idx = self._gather(tokens.topk_idx)
        return Dispatched(x, topk_idx, self._gather(tokens.topk_weights), scales=scales, handle=topk_idx)

    def combine(self, y: torch.Tensor, dispatched: Dispatched, tokens: Tokens) -> torch.Tensor:
        setup = self.setup
        # A framework's expert kernels write zeros to the rows that select no local expert. Here they hold NaN.
        is_unused = (dispatched.handle // setup.local_experts != setup.rank).all(dim=1, keepdim=True)
        partial_sums = y.masked_fill(is_unused, 0)
        if not setup.options["use_reduce_scatter"]:
            dist.all_reduce(partial_sums, group=self._group)
            return partial_sums.chunk(setup.ep)[setup.rank]
        combined = y.new_empty(tokens.x.shape)
        dist.reduce_scatter_tensor(combined, partial_sums, group=self._group)
        return combined

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the rows of all ranks. They travel as bytes, since not every backend takes FP8."""
        setup, rows = self.setup, tensor.contiguous().view(torch.uint8)
        gathered = rows.new_empty((setup.ep * len(rows), rows.shape[1]))
        if setup.options["dp_padding_mode"] == "max_len":
            dist.all_gather_into_tensor(gathered, rows, group=self._group)
        else:
            gathered.zero_().chunk(setup.ep)[setup.rank].copy_(rows)
            dist.all_reduce(gathered, group=self._group)
        return gathered.view(tensor.dtype)
