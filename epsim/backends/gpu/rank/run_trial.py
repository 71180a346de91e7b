"""Runs one trial on one rank, through an adapter: it checks the outputs, times the calls, and checks them again."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from epsim._util.errors import UnavailableError
from epsim.adapter import Adapter, Setup, Tokens
from epsim.backends.gpu.nic.software_nic import SoftwareNic, payload_bytes_by_peer
from epsim.backends.gpu.rank import torch_reference
from epsim.backends.gpu.rank.load_adapter import load_adapter
from epsim.backends.gpu.rank.own_kernels.adapter import OwnKernels, open_own_kernels
from epsim.backends.gpu.rank.rank_state import RankState
from epsim.backends.gpu.rank_messages import CALLS, CallTimes, RankFault, Trial

T = TypeVar("T")

_QUEUE_ONE_CALL_S = 0.0005
"""This is ample for Python to queue a call. A repeat's calls are queued before the first runs, if none waits."""
_DRAIN_TIMEOUT_S = 30.0


class TrialRunner:
    """The steps of one trial on one rank. What it observes goes into the watchdog's report as soon as it is known."""

    def __init__(self, state: RankState, trial: Trial) -> None:
        self.trial, self._state, self._watchdog, self._rank = trial, state, state.watchdog, state.store.rank
        self._adapter: Adapter | None = None
        self._nic: SoftwareNic | None = None
        self._call_name, self._has_faults = "set-up", False
        self._timed_calls: dict[str, Callable[[], object]] = {}
        self._wrong: dict[str, str] = {}
        self._nic_bytes: dict[str, list[int]] = {}
        self._watchdog.observed |= {"wrong": self._wrong, "nic_bytes": self._nic_bytes}

    def run(self) -> None:
        trial = self.trial
        with self._watchdog.step("set-up"):
            adapter = self._adapter = self._set_up()
        # Each round has other data than the one before it, so that stale outputs cannot pass.
        is_right = self._check(adapter, round_idx=0)
        self._has_faults = bool(trial.faults)
        if is_right and trial.faults:
            is_right = self._check(adapter, round_idx=1)
        if is_right and trial.num_repeats and not adapter.why_untimed:
            self._watchdog.observed["times"] = {name: self._time(name) for name in CALLS}
        if (
            is_right
            and trial.check_again
            and self._check(adapter, round_idx=2, shift=1 + trial.shape.experts // trial.ep)
        ):
            self._check(adapter, round_idx=3)
        untimed = f"the calls were not timed, because {adapter.why_untimed}" if adapter.why_untimed else ""
        self._watchdog.observed["notes"] = list(filter(None, [adapter.note or f"the adapter {trial.adapter}", untimed]))
        self.close()

    def close(self) -> None:
        self._call_name, self._has_faults = "clean-up", False
        self._timed_calls.clear()
        with self._watchdog.step("clean-up"):
            self._barrier()
            if self._nic:
                self._nic.drain(_DRAIN_TIMEOUT_S)
                self._barrier()
                self._nic.close()
            if self._adapter:
                self._adapter.close()

    def _set_up(self) -> Adapter:
        state, trial = self._state, self.trial
        if trial.nic:
            assert state.plan.nic_library is not None
            self._nic = self._watchdog.nic = SoftwareNic(state.plan.nic_library, trial.nic)
        state.stream.hold(1e-6)  # Its first use waits for the stream, which must not happen between timed calls.
        setup = Setup(
            **dict(trial.shape),
            rank=self._rank,
            device=state.stream.device,
            group=None if trial.runs_own_kernels else state.gloo_group,
            options=trial.options,
            ranks_per_gpu=state.plan.ranks_per_gpu,
            max_sms=state.max_sms,
            p2p_groups=trial.p2p_groups or [0] * trial.ep,
            nic=self._nic,
            barrier=self._barrier,
        )
        if trial.runs_own_kernels:
            return open_own_kernels(setup, state, trial, self._nic)
        adapter = load_adapter(trial.adapter)(setup)
        if trial.is_emulated and self._nic and not self._nic.counters():
            raise UnavailableError(
                f"The scenario's nodes are joined by NICs that this machine lacks, and {trial.adapter} did not attach "
                "the software NIC. Call setup.nic.attach_nvshmem, or use a scenario with one node."
            )
        return adapter

    def _tokens(self, rank: int, *, round_idx: int, shift: int) -> Tokens:
        """Returns a rank's input, with each token sent `shift` experts further than the trial says."""
        shape, routes = self.trial.shape, self.trial.topk_idx[rank]
        topk_idx = torch.tensor(routes, dtype=torch.int64, device=self._state.stream.device)
        topk_idx = topk_idx.reshape(len(routes), shape.topk)
        topk_idx = torch.where(topk_idx < 0, topk_idx, (topk_idx + shift) % shape.experts)
        seed = hash((self.trial.seed, round_idx, rank))  # Integers have the same hash in every process.
        return torch_reference.random_tokens(shape, topk_idx, seed=seed)

    def _check(self, adapter: Adapter, round_idx: int, *, shift: int = 0) -> bool:
        """Dispatches, applies the experts and combines. Returns whether the outputs of all ranks were right."""
        shape, tokens_of = self.trial.shape, partial(self._tokens, round_idx=round_idx, shift=shift)
        tokens = tokens_of(self._rank)
        tokens = replace(tokens, topk_idx=tokens.topk_idx.to(getattr(torch, adapter.index_dtype)))
        self._watchdog.barrier()
        if self._fault("dispatch").skips_call:
            return self._are_all_ranks_right()
        dispatch = partial(adapter.dispatch, tokens)
        dispatched = self._call("dispatch", dispatch, is_first_round=round_idx == 0)
        received = torch_reference.ReceivedRows.select(dispatched, shape, self._rank)
        self._record_error("dispatch", torch_reference.dispatch_error(received, shape, self._rank, tokens_of))
        combine = partial(adapter.combine, torch_reference.apply_experts(received), dispatched, tokens)
        # With a wrong handle, combine could write anywhere. But with faults, no barrier stands between the calls.
        if not (self._has_faults or self._are_all_ranks_right()):
            return False
        if not self._fault("combine").skips_call:
            combined = self._call("combine", combine, is_first_round=round_idx == 0)
            self._record_error("combine", torch_reference.combine_error(tokens, combined, adapter.combine_tolerance))
        self._timed_calls = {"dispatch": dispatch, "combine": combine}
        return self._are_all_ranks_right()

    def _call(self, name: str, call: Callable[[], T], *, is_first_round: bool = False) -> T:
        """Makes a call with its fault, and waits for its kernels.

        The first round makes each call twice. The second is like the timed ones, and its traffic is the one recorded.
        """
        if is_first_round:
            self._call(name, call)
        time.sleep(self._start_call(name).delay_s)
        with self._watchdog.step(name):
            result = call()
            self._synchronize()
            if self._nic and not self._has_faults:
                self._nic.drain(_DRAIN_TIMEOUT_S)
                requests = self._nic.take_requests()
                if is_first_round:
                    self._nic_bytes[name] = payload_bytes_by_peer(requests, self.trial.ep)
        return result

    def _time(self, name: str) -> CallTimes:
        """Times back-to-back calls between two CUDA events. An untimed call before them lines the ranks up."""
        stream, adapter, count = self._state.stream, self._adapter, self.trial.calls_per_repeat
        delay_s, call_us, kernel_us = self._start_call(name).delay_s, [], []

        def queue_calls(count: int) -> None:
            for _ in range(count):
                stream.hold(delay_s)
                self._timed_calls[name]()

        for _ in range(self.trial.num_repeats):
            self._watchdog.barrier()
            with self._watchdog.step(name):
                stream.hold((count + 1) * _QUEUE_ONE_CALL_S)
                queue_calls(1)
                call_us.append(stream.time_us(partial(queue_calls, count)) / count)
                self._synchronize()
            if isinstance(adapter, OwnKernels):
                kernel_us.append(adapter.last_kernel_us())
        late_us = stream.time_us(partial(stream.hold, delay_s)) if delay_s else 0.0
        return CallTimes(call_us=call_us, kernel_us=kernel_us, late_us=late_us)

    def _start_call(self, name: str) -> RankFault:
        self._call_name, fault = name, self._fault(name)
        if self._nic:
            self._nic.set_faults(fault.nic)
        return fault

    def _fault(self, name: str, rank: int | None = None) -> RankFault:
        faults = self.trial.faults.get(self._rank if rank is None else rank, {}) if self._has_faults else {}
        return faults.get(name, RankFault())

    def _barrier(self) -> None:
        """This is `Setup.barrier`."""
        self._synchronize()
        ranks = [rank for rank in range(self.trial.ep) if not self._fault(self._call_name, rank).skips_call]
        self._state.store.barrier(self._call_name, ranks=ranks)

    def _synchronize(self) -> None:
        self._state.stream.synchronize()
        if isinstance(self._adapter, OwnKernels):
            self._adapter.raise_if_stalled()

    def _record_error(self, call_name: str, error: str | None) -> None:
        if error:
            self._wrong.setdefault(call_name, error)

    def _are_all_ranks_right(self) -> bool:
        self._state.stream.synchronize()
        return b"wrong" not in self._watchdog.gather(b"wrong" if self._wrong else b"right")
