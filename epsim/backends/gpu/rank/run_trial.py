"""One trial on one rank: check, time, and check again."""

from collections.abc import Callable

import torch

from epsim.backends.gpu.buffer_layout import NormalLayout
from epsim.backends.gpu.rank import kernel_abi, mode_adapters
from epsim.backends.gpu.rank.process_group import ProcessGroup, StoppedError
from epsim.backends.gpu.rank.timing import time_calls
from epsim.backends.gpu.rank.torch_reference import Inputs
from epsim.backends.gpu.rank_messages import Abort, QpCheck, RankFault, RankReport, Trial


def run_trial(group: ProcessGroup, trial: Trial) -> RankReport:
    """Raises `StoppedError` if a wait on the device reaches its deadline, or the library's own check fails."""
    with group.symmetric_buffer(
        trial.buffer_bytes, deadline_s=trial.deadline_s, p2p_groups=trial.p2p_groups, nic=trial.nic
    ) as world:
        observed = list(group.observed)
        if trial.qp_check and (world.has_remote_peers or not trial.qp_check.only_with_rdma):
            observed.append(_check_qps(group, trial.qp_check, trial.shape.num_local_experts))
        return _Exchange(group, world, trial).report(observed)


def _check_qps(group: ProcessGroup, check: QpCheck, num_local_experts: int) -> str:
    if check.num_emulated_qps is None:
        word = torch.full((1,), -1, dtype=torch.int64, device=group.device)
        group.launch("read_ibgda_state", kernel_abi.IbgdaStateArgs(word.data_ptr()))
        num_qps = int(word)
        found = f"a kernel read NVSHMEM's num_rc_per_pe as {num_qps:#x}"
    else:
        num_qps = check.num_emulated_qps
        found = f"no real NIC started IBGDA, so num_rc_per_pe is taken as the {num_qps} asked for"
    if num_qps < num_local_experts:
        raise StoppedError(abort=Abort(step="qp-check", message=f"{found}, for {num_local_experts} local experts"))
    return found


class _Exchange:
    def __init__(self, group: ProcessGroup, world: kernel_abi.World, trial: Trial) -> None:
        self.group, self.world, self.trial, shape = group, world, trial, trial.shape
        self.faults = {"dispatch": RankFault(), "combine": RankFault()} | trial.faults.get(group.rank, {})
        self.mode: mode_adapters.ModeAdapter = (
            mode_adapters.NormalAdapter(group, world, shape)
            if isinstance(shape, NormalLayout)
            else mode_adapters.LowLatencyAdapter(group, world, shape)
        )
        self.wrong: dict[str, str] = {}

    def report(self, observed: list[str]) -> RankReport:
        group, mode, trial = self.group, self.mode, self.trial
        # Each check has new data and other counts than the call before, so that nothing stale can pass.
        self.check(self.draw(round_idx=0, shift=0))
        if trial.faults:
            self.check_with_lapses(self.draw(round_idx=1, shift=0))
        group.meet()
        times = time_calls(
            group,
            {"dispatch": mode.dispatch, "combine": mode.combine},
            num_warmups=trial.num_warmups,
            num_repeats=trial.num_repeats,
            delays_s={call: fault.delay_s for call, fault in self.faults.items()},
        )
        if trial.check_again:
            mode.dispatch()  # An odd number of calls moves dispatch and combine to each other's buffers.
            self.check(self.draw(round_idx=1, shift=1 + trial.shape.num_local_experts))
            self.check(self.draw(round_idx=2, shift=0))
        return RankReport(rank=group.rank, num_sms=mode.num_sms, wrong=self.wrong, times=times, observed=observed)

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
        fault, nic = self.faults[name], self.world.nic
        if fault.is_absent:
            return False
        self.group.pause(fault.delay_s)
        nic.mutes_writes, nic.mutes_atomics = fault.mutes_puts, fault.mutes_signals
        call()
        nic.mutes_writes = nic.mutes_atomics = False
        return self.group.stall() is None

    def note(self, phase: str, error: str | None) -> None:
        if error:
            self.wrong.setdefault(phase, error)
