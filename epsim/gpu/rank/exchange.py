"""One trial on one rank: check, time, and check again."""

from collections.abc import Callable

import torch

from epsim.gpu.rank import abi, modes
from epsim.gpu.rank.group import Group, StoppedError
from epsim.gpu.rank.reference import Inputs
from epsim.gpu.rank.timing import time_calls
from epsim.gpu.shape import NormalShape
from epsim.gpu.trial import Abort, Lapse, QpCheck, Report, Trial


def run_trial(group: Group, trial: Trial) -> Report:
    """Raises `StoppedError` if a wait on the device reaches its deadline, or the library's own check fails."""
    with group.symmetric_buffer(
        trial.buffer_bytes, deadline_s=trial.deadline_s, islands=trial.islands, nic=trial.nic
    ) as world:
        observed = list(group.observed)
        if trial.qp_check and (world.has_remote_peers or not trial.qp_check.only_with_rdma):
            observed.append(_check_qps(group, trial.qp_check, trial.shape.num_local_experts))
        return _Exchange(group, world, trial).report(observed)


def _check_qps(group: Group, check: QpCheck, num_local_experts: int) -> str:
    if check.num_emulated_qps is None:
        word = torch.full((1,), -1, dtype=torch.int64, device=group.device)
        group.launch("read_ibgda_state", abi.IbgdaStateArgs(word.data_ptr()))
        num_qps = int(word)
        found = f"a kernel read NVSHMEM's num_rc_per_pe as {num_qps:#x}"
    else:
        num_qps = check.num_emulated_qps
        found = f"no real NIC started IBGDA, so num_rc_per_pe is taken as the {num_qps} asked for"
    if num_qps < num_local_experts:
        raise StoppedError(abort=Abort(step="qp-check", message=f"{found}, for {num_local_experts} local experts"))
    return found


class _Exchange:
    def __init__(self, group: Group, world: abi.World, trial: Trial) -> None:
        self.group, self.world, self.trial, shape = group, world, trial, trial.shape
        self.lapses = {"dispatch": Lapse(), "combine": Lapse()} | trial.lapses.get(group.rank, {})
        self.mode: modes.Mode = (
            modes.Normal(group, world, shape)
            if isinstance(shape, NormalShape)
            else modes.LowLatency(group, world, shape)
        )
        self.wrong: dict[str, str] = {}

    def report(self, observed: list[str]) -> Report:
        group, mode, trial = self.group, self.mode, self.trial
        # Each check has new data and other counts than the call before, so that nothing stale can pass.
        self.check(self.draw(round_idx=0, shift=0))
        if trial.lapses:
            self.check_with_lapses(self.draw(round_idx=1, shift=0))
        group.meet()
        times = time_calls(
            group,
            {"dispatch": mode.dispatch, "combine": mode.combine},
            num_warmups=trial.num_warmups,
            num_repeats=trial.num_repeats,
            delays_s={call: lapse.delay_s for call, lapse in self.lapses.items()},
        )
        if trial.check_again:
            mode.dispatch()  # An odd number of calls moves dispatch and combine to each other's buffers.
            self.check(self.draw(round_idx=1, shift=1 + trial.shape.num_local_experts))
            self.check(self.draw(round_idx=2, shift=0))
        return Report(rank=group.rank, num_sms=mode.num_sms, wrong=self.wrong, times=times, observed=observed)

    def draw(self, *, round_idx: int, shift: int) -> list[Inputs]:
        """The inputs of all ranks, with each token sent `shift` experts further than the trial says."""
        shape, inputs = self.trial.shape, []
        for rank, routes in enumerate(self.trial.topk_idx):
            seed = hash((self.trial.seed, round_idx, rank))  # Integers hash alike in every process.
            inputs.append(Inputs.random(shape, routes, seed=seed, device=self.group.device))
            topk_idx = inputs[-1].topk_idx
            topk_idx.copy_(torch.where(topk_idx < 0, topk_idx, (topk_idx + shift) % shape.experts))
        return inputs

    def check(self, inputs: list[Inputs]) -> None:
        """Dispatches, applies the experts and combines, noting wrong outputs."""
        group, mode = self.group, self.mode
        mode.load(inputs[group.rank])
        group.meet()  # So that a deadline measures the exchange, and not a peer's reference.
        mode.dispatch()
        group.synchronize()
        self.note("dispatch", mode.dispatch_error(inputs))
        mode.apply_experts()
        group.meet()
        mode.combine()
        group.synchronize()
        self.note("combine", mode.combine_error())

    def check_with_lapses(self, inputs: list[Inputs]) -> None:
        """Likewise, but each rank goes from dispatch to combine at its own pace, as in a model."""
        group, mode = self.group, self.mode
        mode.load(inputs[group.rank])
        group.meet()
        group.barrier()
        if self.attempt("dispatch", mode.dispatch):
            self.note("dispatch", mode.dispatch_error(inputs))
            mode.apply_experts()
            if self.attempt("combine", mode.combine):
                self.note("combine", mode.combine_error())
        group.stop_if_any_stalled()

    def attempt(self, name: str, call: Callable[[], None]) -> bool:
        """Whether this rank made the call, and it finished."""
        lapse, nic = self.lapses[name], self.world.nic
        if lapse.is_absent:
            return False
        self.group.pause(lapse.delay_s)
        nic.mutes_writes, nic.mutes_atomics = lapse.mutes_puts, lapse.mutes_signals
        call()
        nic.mutes_writes = nic.mutes_atomics = False
        return self.group.stall() is None

    def note(self, phase: str, error: str | None) -> None:
        if error:
            self.wrong.setdefault(phase, error)
