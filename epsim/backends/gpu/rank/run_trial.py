"""Runs one trial on one rank: it checks the outputs, times the calls, and checks the outputs again."""

from collections.abc import Callable

import torch

from epsim.backends.gpu.buffer_layout_and_limits import NormalLayout
from epsim.backends.gpu.rank import kernel_abi, trial_steps
from epsim.backends.gpu.rank.process_group import ProcessGroup, TrialStoppedError
from epsim.backends.gpu.rank.timing import time_calls
from epsim.backends.gpu.rank.torch_reference import RankInputs
from epsim.backends.gpu.rank_messages import Abort, QpCheck, RankFault, RankReport, Trial


def run_trial(group: ProcessGroup, trial: Trial) -> RankReport:
    """Runs the trial, and returns this rank's report.

    Raises `TrialStoppedError` if a wait on the device reaches its deadline, or if the library's QP check fails.
    """
    with group.symmetric_buffer(
        trial.buffer_bytes, deadline_s=trial.deadline_s, p2p_groups=trial.p2p_groups, nic=trial.nic
    ) as ctx:
        observed = list(group.observed)
        if trial.qp_check and (ctx.has_remote_peers or not trial.qp_check.only_with_rdma):
            observed.append(_check_qps(group, trial.qp_check, trial.layout.num_local_experts))
        return _TrialRunner(group, ctx, trial).run(observed)


def _check_qps(group: ProcessGroup, check: QpCheck, num_local_experts: int) -> str:
    """Makes DeepEP's check of the QP count, and returns a note of what it found."""
    if check.num_emulated_qps is None:
        word = torch.full((1,), -1, dtype=torch.int64, device=group.device)
        group.launch("read_ibgda_state", kernel_abi.IbgdaStateArgs(word.data_ptr()))
        num_qps = int(word)
        note = f"a kernel read NVSHMEM's num_rc_per_pe as {num_qps:#x}"
    else:
        num_qps = check.num_emulated_qps
        note = f"no real NIC started IBGDA, so num_rc_per_pe is taken as the {num_qps} asked for"
    if num_qps < num_local_experts:
        raise TrialStoppedError(abort=Abort(step="qp-check", message=f"{note}, for {num_local_experts} local experts"))
    return note


class _TrialRunner:
    """The steps of one trial on one rank."""

    def __init__(self, group: ProcessGroup, ctx: kernel_abi.RankContext, trial: Trial) -> None:
        self.group, self.ctx, self.trial = group, ctx, trial
        layout = trial.layout
        self.faults = {"dispatch": RankFault(), "combine": RankFault()} | trial.faults.get(group.rank, {})
        self.steps: trial_steps.TrialSteps = (
            trial_steps.NormalSteps(group, ctx, layout)
            if isinstance(layout, NormalLayout)
            else trial_steps.LowLatencySteps(group, ctx, layout)
        )
        self.wrong: dict[str, str] = {}

    def run(self, observed: list[str]) -> RankReport:
        group, steps, trial = self.group, self.steps, self.trial
        # Each check has other data and counts than the call before it, so that stale outputs cannot pass.
        self.check(self.random_inputs(round_idx=0, shift=0))
        if trial.faults:
            self.check_with_faults(self.random_inputs(round_idx=1, shift=0))
        group.host_barrier()
        times = time_calls(
            group,
            {"dispatch": steps.dispatch, "combine": steps.combine},
            num_warmups=trial.num_warmups,
            num_repeats=trial.num_repeats,
            delays_s={call: fault.delay_s for call, fault in self.faults.items()},
        )
        if trial.check_again:
            steps.dispatch()  # One extra call swaps the buffer sets that dispatch and combine use.
            self.check(self.random_inputs(round_idx=1, shift=1 + trial.layout.num_local_experts))
            self.check(self.random_inputs(round_idx=2, shift=0))
        return RankReport(rank=group.rank, num_sms=steps.num_sms, wrong=self.wrong, times=times, observed=observed)

    def random_inputs(self, *, round_idx: int, shift: int) -> list[RankInputs]:
        """Returns random inputs for all ranks, with each token sent `shift` experts further than the trial says."""
        layout, inputs = self.trial.layout, []
        for rank, routes in enumerate(self.trial.topk_idx):
            seed = hash((self.trial.seed, round_idx, rank))  # Integers have the same hash in every process.
            inputs.append(RankInputs.random(layout, routes, seed=seed, device=self.group.device))
            topk_idx = inputs[-1].topk_idx
            topk_idx.copy_(torch.where(topk_idx < 0, topk_idx, (topk_idx + shift) % layout.experts))
        return inputs

    def check(self, inputs: list[RankInputs]) -> None:
        """Dispatches, applies the experts and combines, and records any wrong output."""
        group, steps = self.group, self.steps
        steps.set_inputs(inputs[group.rank])
        group.host_barrier()  # A deadline must cover only the call, and not a peer's computation of the reference.
        steps.dispatch()
        group.synchronize()
        self.record_error("dispatch", steps.dispatch_error(inputs))
        steps.apply_experts()
        group.host_barrier()
        steps.combine()
        group.synchronize()
        self.record_error("combine", steps.combine_error())

    def check_with_faults(self, inputs: list[RankInputs]) -> None:
        """Does what `check` does, with the faults injected and, as in a model, no barrier between the two calls."""
        group, steps = self.group, self.steps
        steps.set_inputs(inputs[group.rank])
        group.host_barrier()
        group.device_barrier()
        if self.call_with_fault("dispatch", steps.dispatch):
            self.record_error("dispatch", steps.dispatch_error(inputs))
            steps.apply_experts()
            if self.call_with_fault("combine", steps.combine):
                self.record_error("combine", steps.combine_error())
        group.stop_if_any_stalled()

    def call_with_fault(self, name: str, call: Callable[[], None]) -> bool:
        """Makes the call with its fault injected. Returns whether this rank made the call and it finished."""
        fault, nic = self.faults[name], self.ctx.nic
        if fault.skips_call:
            return False
        self.group.delay_stream(fault.delay_s)
        nic.drop_write_doorbell, nic.drop_atomic_doorbell = fault.drop_put_doorbell, fault.drop_signal_doorbell
        call()
        nic.drop_write_doorbell = nic.drop_atomic_doorbell = False
        return self.group.read_stall() is None

    def record_error(self, call_name: str, error: str | None) -> None:
        if error:
            self.wrong.setdefault(call_name, error)
