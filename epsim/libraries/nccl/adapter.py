"""Dispatch and combine by `torch.distributed`'s all-to-all, in the steps that `dispatch_combine.py` simulates."""

import functools
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from epsim._util.errors import UnavailableError
from epsim.adapter import Adapter, Dispatched, Setup, Tokens


@dataclass(frozen=True)
class _Permutations:
    tokens: Tokens
    sent_tokens: torch.Tensor
    """The token of each row that is sent. There is a row per selected expert, and rows are sorted by expert."""
    slots: torch.Tensor
    """For each [token][k], its row among those that are sent. A slot with no expert has the row after the last."""
    send_counts: list[int]
    recv_counts: list[int]
    by_expert: torch.Tensor
    """The order that sorts the received rows by expert."""
    by_rank: torch.Tensor
    """The inverse of that order."""
    experts: torch.Tensor


class NcclAdapter(Adapter):
    """An adapter that calls the collectives of `torch.distributed`. Ranks without a GPU use the default gloo group."""

    collectives: str
    """The collectives that it calls, in words."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._group = (
            _nccl_group(setup.rank, shares_gpu=setup.ranks_per_gpu > 1) if setup.device.type == "cuda" else None
        )
        self.note = f"the {self.collectives} of torch {torch.__version__}"
        if self._group:
            self.note += f" over NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
        if setup.ranks_per_gpu > 1:
            self.note += (
                ". NCCL takes one rank per GPU and host, so each rank passed for a host of its own. They exchanged"
                " data over the network transport, and the times say nothing about NVLink or PCIe"
            )


class AllToAll(NcclAdapter):
    collectives = "all-to-all"
    _last: _Permutations | None = None

    def dispatch(self, tokens: Tokens) -> Dispatched:
        if not (self.setup.cached_handle and self._last and self._last.tokens is tokens):
            self._last = self._exchange_counts(tokens)
        order = self._last

        def send(rows: torch.Tensor) -> torch.Tensor:
            sent = rows.view(torch.uint8).index_select(0, order.sent_tokens)
            received = self._all_to_all(sent, order.send_counts, order.recv_counts)
            return received.index_select(0, order.by_expert).view(rows.dtype)

        x, scales = map(send, tokens.fp8) if tokens.fp8 else (send(tokens.x), None)
        return Dispatched(x, order.experts, scales=scales, handle=order)

    def combine(self, y: torch.Tensor, dispatched: Dispatched, tokens: Tokens) -> torch.Tensor:
        order: _Permutations = dispatched.handle
        rows = y.new_empty((len(order.sent_tokens) + 1, y.shape[1]))
        rows[-1] = 0
        sent = y.index_select(0, order.by_rank).view(torch.uint8)
        self._all_to_all(sent, order.recv_counts, order.send_counts, out=rows[:-1].view(torch.uint8))
        weights = tokens.topk_weights.bfloat16()
        return torch.nn.functional.embedding_bag(order.slots, rows, mode="sum", per_sample_weights=weights)

    def _exchange_counts(self, tokens: Tokens) -> _Permutations:
        setup = self.setup
        selections = tokens.topk_idx.flatten()
        selections = selections.where(selections >= 0, setup.experts)
        sorted_experts, order = selections.sort(stable=True)
        sent = torch.searchsorted(sorted_experts, torch.arange(setup.experts + 1, device=setup.device)).diff()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        # The host needs the counts to size the all-to-all, so it waits here.
        send_counts, recv_counts = torch.stack([sent, received]).view(2, setup.ep, -1).sum(dim=2).tolist()
        local = torch.arange(setup.experts, device=setup.device) % setup.local_experts
        local, by_expert = local.repeat_interleave(received, output_size=sum(recv_counts)).sort(stable=True)
        return _Permutations(
            tokens=tokens,
            sent_tokens=order[: sum(send_counts)] // setup.topk,
            slots=order.argsort().clamp(max=sum(send_counts)).view(tokens.topk_idx.shape),
            send_counts=send_counts,
            recv_counts=recv_counts,
            by_expert=by_expert,
            by_rank=by_expert.argsort(),
            experts=(setup.rank * setup.local_experts + local).unsqueeze(1),
        )

    def _all_to_all(
        self, rows: torch.Tensor, send_counts: list[int], recv_counts: list[int], *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = rows.new_empty((sum(recv_counts), rows.shape[1])) if out is None else out
        dist.all_to_all_single(out, rows, recv_counts, send_counts, group=self._group)
        return out


@functools.cache
def _nccl_group(rank: int, *, shares_gpu: bool) -> dist.ProcessGroup:
    if not dist.is_nccl_available():
        raise UnavailableError(f"torch {torch.__version__} was built without NCCL. Install a CUDA build for Linux.")
    if shares_gpu:
        os.environ["NCCL_HOSTID"] = f"epsim-rank{rank}"
        if "GLOO_SOCKET_IFNAME" in os.environ:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"])
    return dist.new_group(backend="nccl")
