"""Gives both modes one interface for a trial: the buffer, a dummy expert computation, and the output checks."""

from abc import ABC, abstractmethod

import torch

from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout, NormalLayout
from epsim.backends.gpu.rank import kernel_abi, torch_reference
from epsim.backends.gpu.rank.low_latency_buffer import LowLatencyBuffer, LowLatencyDispatchOutput
from epsim.backends.gpu.rank.normal_buffer import NormalBuffer, NormalDispatchOutput
from epsim.backends.gpu.rank.process_group import ProcessGroup
from epsim.backends.gpu.rank.torch_reference import RankInputs


class TrialSteps(ABC):
    """One rank's dispatch and combine in one mode, with their inputs and outputs."""

    num_sms: int

    @abstractmethod
    def set_inputs(self, local_inputs: RankInputs) -> None:
        """Sets this rank's inputs for the calls that follow, and poisons the outputs."""

    @abstractmethod
    def dispatch(self, timestamps: int | None = None) -> None: ...

    @abstractmethod
    def dispatch_error(self, inputs: list[RankInputs]) -> str | None:
        """Returns the first difference from the reference, given the inputs of all ranks.

        After an error it zeroes dispatch's offsets, because combine could otherwise write outside its slots.
        """

    @abstractmethod
    def apply_experts(self) -> None:
        """Computes combine's input from dispatch's output."""

    @abstractmethod
    def combine(self, timestamps: int | None = None) -> None: ...

    @abstractmethod
    def combine_error(self) -> str | None:
        """Returns the first difference from the reference, if there is one."""


class LowLatencySteps(TrialSteps):
    """Low-latency mode, in which each expert has its own rows."""

    def __init__(self, group: ProcessGroup, ctx: kernel_abi.RankContext, layout: LowLatencyLayout) -> None:
        self._rank, self._layout, self.num_sms = group.rank, layout, ctx.num_sms
        self._buffer = LowLatencyBuffer(group, ctx, layout)
        self._packed = LowLatencyDispatchOutput.empty(layout, group.device)
        self._expert_x = torch.empty_like(self._packed.x, dtype=torch.bfloat16)

    def set_inputs(self, local_inputs: RankInputs) -> None:
        self._inputs, self._combined = local_inputs, torch.empty_like(local_inputs.x)
        torch_reference.poison(*vars(self._packed).values(), self._expert_x, self._combined)

    def dispatch(self, timestamps: int | None = None) -> None:
        self._buffer.dispatch(self._inputs.x, self._inputs.topk_idx, out=self._packed, timestamps=timestamps)

    def dispatch_error(self, inputs: list[RankInputs]) -> str | None:
        if error := torch_reference.low_latency_dispatch_error(self._layout, self._rank, inputs, self._packed):
            self._packed.offsets.zero_()
        return error

    def apply_experts(self) -> None:
        packed, first_expert = self._packed, self._rank * self._layout.num_local_experts
        for local, count in enumerate(packed.offsets[:: self._layout.ep].diff().tolist()):
            expert = packed.offsets.new_full((1,), first_expert + local)
            self._expert_x[local, :count] = torch_reference.apply_expert(
                packed.x[local, :count], packed.scales[local, :count], expert
            )

    def combine(self, timestamps: int | None = None) -> None:
        local_inputs = self._inputs
        self._buffer.combine(
            self._expert_x,
            local_inputs.topk_idx,
            local_inputs.topk_weights,
            self._packed,
            out=self._combined,
            timestamps=timestamps,
        )

    def combine_error(self) -> str | None:
        return torch_reference.combine_error(self._layout, self._inputs, self._combined)


class NormalSteps(TrialSteps):
    """Normal mode, in which all of a rank's experts act as one expert that has the rank's number."""

    def __init__(self, group: ProcessGroup, ctx: kernel_abi.RankContext, layout: NormalLayout) -> None:
        self._rank, self._layout = group.rank, layout
        self._buffer = NormalBuffer(group, ctx, layout)
        self._received = NormalDispatchOutput.empty(layout, group.device)
        self._expert_x = torch.empty_like(self._received.rows.x, dtype=torch.bfloat16)
        self.num_sms = self._buffer.num_sms

    def set_inputs(self, local_inputs: RankInputs) -> None:
        self._inputs, self._combined = local_inputs, torch.empty_like(local_inputs.x)
        self._sent = local_inputs.rows(self._layout)
        received = self._received
        torch_reference.poison(*received.rows, received.token_masks, received.offsets, self._expert_x, self._combined)

    def dispatch(self, timestamps: int | None = None) -> None:
        self._buffer.dispatch(self._sent, out=self._received, timestamps=timestamps)

    def dispatch_error(self, inputs: list[RankInputs]) -> str | None:
        if error := torch_reference.normal_dispatch_error(self._layout, self._rank, inputs, self._received):
            self._received.offsets.zero_()
        return error

    def apply_experts(self) -> None:
        rows, offsets = self._received.rows, self._received.offsets
        count = int(offsets[:, -1].sum())
        expert = offsets.new_full((1,), self._rank)
        self._expert_x[:count] = torch_reference.apply_expert(rows.x[:count], rows.scales[:count], expert)

    def combine(self, timestamps: int | None = None) -> None:
        self._buffer.combine(self._expert_x, self._received, out=self._combined, timestamps=timestamps)

    def combine_error(self) -> str | None:
        return torch_reference.combine_error(
            self._layout, self._inputs.with_ranks_as_experts(self._layout), self._combined
        )
