"""What differs between the modes in a trial: the buffer, the stand-in for the experts, and the reference."""

from abc import ABC, abstractmethod

import torch

from epsim.backends.gpu.buffer_layout import LowLatencyLayout, NormalLayout
from epsim.backends.gpu.rank import kernel_abi, torch_reference
from epsim.backends.gpu.rank.low_latency_buffer import LowLatencyBuffer, Packed
from epsim.backends.gpu.rank.normal_buffer import NormalBuffer, Received
from epsim.backends.gpu.rank.process_group import ProcessGroup
from epsim.backends.gpu.rank.torch_reference import Inputs


class ModeAdapter(ABC):
    num_sms: int

    @abstractmethod
    def load(self, own: Inputs) -> None:
        """Takes the inputs of the calls that follow, and poisons the outputs."""

    @abstractmethod
    def dispatch(self, stamps: int | None = None) -> None: ...

    @abstractmethod
    def dispatch_error(self, inputs: list[Inputs]) -> str | None:
        """After an error the handle is emptied, since combine would follow it out of its slots."""

    @abstractmethod
    def apply_experts(self) -> None: ...

    @abstractmethod
    def combine(self, stamps: int | None = None) -> None: ...

    @abstractmethod
    def combine_error(self) -> str | None: ...


class LowLatencyAdapter(ModeAdapter):
    def __init__(self, group: ProcessGroup, world: kernel_abi.World, shape: LowLatencyLayout) -> None:
        self._rank, self._shape, self.num_sms = group.rank, shape, world.num_sms
        self._buffer = LowLatencyBuffer(group, world, shape)
        self._packed = Packed.empty(shape, group.device)
        self._expert_x = torch.empty_like(self._packed.x, dtype=torch.bfloat16)

    def load(self, own: Inputs) -> None:
        self._own, self._combined = own, torch.empty_like(own.x)
        torch_reference.poison(*vars(self._packed).values(), self._expert_x, self._combined)

    def dispatch(self, stamps: int | None = None) -> None:
        self._buffer.dispatch(self._own.x, self._own.topk_idx, out=self._packed, stamps=stamps)

    def dispatch_error(self, inputs: list[Inputs]) -> str | None:
        if error := torch_reference.dispatch_error(self._shape, self._rank, inputs, self._packed):
            self._packed.offsets.zero_()
        return error

    def apply_experts(self) -> None:
        packed, first_expert = self._packed, self._rank * self._shape.num_local_experts
        for local, count in enumerate(packed.offsets[:: self._shape.ep].diff().tolist()):
            expert = packed.offsets.new_full((1,), first_expert + local)
            self._expert_x[local, :count] = torch_reference.apply_expert(
                packed.x[local, :count], packed.scales[local, :count], expert
            )

    def combine(self, stamps: int | None = None) -> None:
        own = self._own
        self._buffer.combine(
            self._expert_x, own.topk_idx, own.topk_weights, self._packed, out=self._combined, stamps=stamps
        )

    def combine_error(self) -> str | None:
        return torch_reference.combine_error(self._shape, self._own, self._combined)


class NormalAdapter(ModeAdapter):
    """A rank's experts act as one, numbered as the rank is."""

    def __init__(self, group: ProcessGroup, world: kernel_abi.World, shape: NormalLayout) -> None:
        self._rank, self._shape = group.rank, shape
        self._buffer = NormalBuffer(group, world, shape)
        self._received = Received.empty(shape, group.device)
        self._expert_x = torch.empty_like(self._received.rows.x, dtype=torch.bfloat16)
        self.num_sms = self._buffer.num_sms

    def load(self, own: Inputs) -> None:
        self._own, self._sent, self._combined = own, own.rows(self._shape), torch.empty_like(own.x)
        received = self._received
        torch_reference.poison(*received.rows, received.members, received.offsets, self._expert_x, self._combined)

    def dispatch(self, stamps: int | None = None) -> None:
        self._buffer.dispatch(self._sent, out=self._received, stamps=stamps)

    def dispatch_error(self, inputs: list[Inputs]) -> str | None:
        if error := torch_reference.normal_dispatch_error(self._shape, self._rank, inputs, self._received):
            self._received.offsets.zero_()
        return error

    def apply_experts(self) -> None:
        rows, offsets = self._received.rows, self._received.offsets
        count = int(offsets[:, -1].sum())
        expert = offsets.new_full((1,), self._rank)
        self._expert_x[:count] = torch_reference.apply_expert(rows.x[:count], rows.scales[:count], expert)

    def combine(self, stamps: int | None = None) -> None:
        self._buffer.combine(self._expert_x, self._received, out=self._combined, stamps=stamps)

    def combine_error(self) -> str | None:
        return torch_reference.combine_error(self._shape, self._own.by_rank(self._shape), self._combined)
