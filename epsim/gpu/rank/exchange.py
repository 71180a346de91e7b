"""One trial on one rank: check, time, and check again."""

import torch

from epsim.gpu.rank import abi, reference
from epsim.gpu.rank.group import Group
from epsim.gpu.rank.low_latency import NUM_STAMPS, LowLatencyBuffer, Packed
from epsim.gpu.rank.reference import Inputs
from epsim.gpu.trial import Report, Times, Trial

# Ample for Python to queue one repeat. All are queued before the first runs, so no time includes Python.
_QUEUEING_S = 0.001


def run_trial(group: Group, trial: Trial) -> Report:
    """Raises `StalledError` if a wait on the device reaches its deadline."""
    size_bytes = trial.shape.buffer_bytes
    with group.symmetric_buffer(size_bytes, deadline_s=trial.deadline_s, map_peers=trial.map_peers) as world:
        return _Exchange(group, world, trial).report()


class _Exchange:
    def __init__(self, group: Group, world: abi.World, trial: Trial) -> None:
        self.group, self.world, self.trial, self.shape = group, world, trial, trial.shape
        self.buffer = LowLatencyBuffer(group, world, trial.shape)
        self.packed = Packed.empty(trial.shape, group.device)
        self.expert_x = torch.empty_like(self.packed.x, dtype=torch.bfloat16)
        num_tokens = len(trial.topk_idx[group.rank])
        self.combined = self.expert_x.new_empty((num_tokens, trial.shape.hidden))
        self.wrong: dict[str, str] = {}

    def report(self) -> Report:
        # Each check has new data and other counts than the call before, so that nothing stale can pass.
        own = self.check(self.draw(round_idx=0, shift=0))
        times = self.time(own)
        # An odd number of calls moves dispatch and combine to each other's buffer set.
        self.buffer.dispatch(own.x, own.topk_idx, out=self.packed)
        self.check(self.draw(round_idx=1, shift=1))
        self.check(self.draw(round_idx=2, shift=0))
        return Report(rank=self.group.rank, num_sms=self.group.num_sms, wrong=self.wrong, times=times)

    def draw(self, *, round_idx: int, shift: int) -> list[Inputs]:
        """The inputs of all ranks, with each token sent `shift` experts further than the trial says."""
        inputs = []
        for rank, routes in enumerate(self.trial.topk_idx):
            shifted = [[e if e < 0 else (e + shift) % self.shape.experts for e in route] for route in routes]
            seed = hash((self.trial.seed, round_idx, rank))  # Integers hash alike in every process.
            inputs.append(Inputs.random(self.shape, shifted, seed=seed, device=self.group.device))
        return inputs

    def check(self, inputs: list[Inputs]) -> Inputs:
        """Dispatches, applies the experts and combines, noting wrong outputs. Returns this rank's inputs."""
        group, packed, own = self.group, self.packed, inputs[self.group.rank]
        reference.poison(packed.x, packed.scales, packed.src_idx, packed.offsets, self.expert_x, self.combined)

        group.meet()  # So that a deadline measures the exchange, and not a peer's reference.
        self.buffer.dispatch(own.x, own.topk_idx, out=packed)
        group.synchronize()
        if error := reference.dispatch_error(self.shape, group.rank, inputs, packed):
            self.wrong.setdefault("dispatch", error)
            packed.offsets.zero_()  # Combine would follow a wrong handle out of its slots.

        for local, count in enumerate(packed.offsets[:: self.shape.ep].diff().tolist()):
            expert = torch.tensor([group.rank * self.shape.num_local_experts + local], device=group.device)
            self.expert_x[local, :count] = reference.apply_expert(
                packed.x[local, :count], packed.scales[local, :count], expert
            )

        group.meet()
        self.buffer.combine(self.expert_x, own.topk_idx, own.topk_weights, packed, out=self.combined)
        group.synchronize()
        if error := reference.combine_error(self.shape, own, self.combined):
            self.wrong.setdefault("combine", error)
        return own

    def time(self, own: Inputs) -> dict[str, Times]:
        """By the GPU's own clock. CUDA events would add their own cost, which grows with the MPS clients."""
        group, buffer = self.group, self.buffer
        num_calls = self.trial.num_warmups + self.trial.num_repeats
        # For each call: when the barrier released this rank, then the kernel's own stamps.
        stamps = torch.zeros((2, num_calls, 1 + NUM_STAMPS), dtype=torch.int64, device=group.device)

        group.meet()
        group.barrier(self.world, hold_s=num_calls * _QUEUEING_S)
        for dispatch, combine in zip(*stamps, strict=True):
            group.barrier(self.world, released_ns=dispatch[0])
            buffer.dispatch(own.x, own.topk_idx, out=self.packed, stamps=dispatch[1:])
            group.barrier(self.world, released_ns=combine[0])
            buffer.combine(
                self.expert_x,
                own.topk_idx,
                own.topk_weights,
                self.packed,
                out=self.combined,
                stamps=combine[1:],
            )
        group.synchronize()
        dispatch, combine = stamps[:, self.trial.num_warmups :].cpu()
        return {"dispatch": _times(dispatch), "combine": _times(combine)}


def _times(stamps: torch.Tensor) -> Times:
    released_us, start_us, sent_us, end_us = (stamps - stamps[0, 0]).double().T / 1e3
    return Times(
        call_us=(end_us - released_us).tolist(),
        kernel_us=(end_us - start_us).tolist(),
        send_us=(sent_us - start_us).tolist(),
    )
