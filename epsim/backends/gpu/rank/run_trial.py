"""Runs one trial on one rank, through an adapter: rounds of dispatch and combine, all checked and one timed."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from epsim._util.errors import UnavailableError
from epsim.adapter import Adapter, Setup, Tokens
from epsim.backends.gpu.nic.software_nic import SoftwareNic, payload_bytes_by_peer
from epsim.backends.gpu.rank import torch_reference
from epsim.backends.gpu.rank.load_adapter import load_adapter
from epsim.backends.gpu.rank.own_kernels.adapter import OwnKernels, open_own_kernels
from epsim.backends.gpu.rank.rank_state import RankState
from epsim.backends.gpu.rank_messages import CallTimes, RankFault, Trial

_Caller = Callable[[str, Callable[[], Any]], Any]
"""Takes a call's name and a function that makes it, and returns the output to check."""

_QUEUE_ONE_CALL_S = 0.0005
"""This is ample for Python to queue a call. A repeat's calls are queued before the first runs, if none waits."""
_DRAIN_TIMEOUT_S = 30.0


class _Round(NamedTuple):
    """Chooses the inputs of one checked dispatch and combine."""

    data_idx: int = 0
    shift: int = 0
    """Each token is sent this many experts further than the trial says."""


class TrialRunner:
    """The steps of one trial on one rank. What it observes goes into the watchdog's report as soon as it is known."""

    def __init__(self, state: RankState, trial: Trial) -> None:
        self.trial, self._state, self._watchdog, self._rank = trial, state, state.watchdog, state.store.rank
        self._adapter: Adapter | None = None
        self._nic: SoftwareNic | None = None
        self._call_name, self._has_faults = "set-up", False
        self._wrong: dict[str, str] = {}
        self._watchdog.observed |= {"wrong": self._wrong, "nic_bytes": {}, "times": {}}

    def run(self) -> None:
        with self._watchdog.step("set-up"):
            adapter = self._adapter = self._set_up()
        untimed = f"the calls were not timed, because {adapter.why_untimed}" if adapter.why_untimed else ""
        notes = [adapter.note or f"the adapter {self.trial.adapter}", untimed]
        self._watchdog.observed["notes"] = list(filter(None, notes))
        if not self._run_rounds(adapter) and self.trial.is_emulated:
            self._watchdog.observed["is_last"] = True  # An adapter may keep its buffers, which are now suspect.
        self.close()

    def _run_rounds(self, adapter: Adapter) -> bool:
        """Returns whether all outputs were right. Each round has new data, so that stale outputs cannot pass."""
        trial = self.trial
        tokens = self._new_tokens(adapter, _Round())
        if not self._check(adapter, tokens, _Round(), self._call):
            return False
        # The same `Tokens` with other values let a dispatch reuse its handle, as the timed ones do.
        second = _Round(data_idx=1)
        torch_reference.overwrite_values(tokens, self._tokens(self._rank, second))
        if not self._check(adapter, tokens, second, self._call_and_count_traffic):
            return False
        self._has_faults = self._watchdog.observed["has_faults"] = bool(trial.faults)
        rounds: list[tuple[_Round, _Caller]] = []
        if trial.faults:
            rounds.append((_Round(data_idx=2), self._call))
        if trial.num_repeats and not adapter.why_untimed:
            rounds.append((_Round(data_idx=3), self._time))
        if trial.check_again:
            rounds.append((_Round(data_idx=4, shift=1 + adapter.setup.local_experts), self._call))
        return all(self._check(adapter, self._new_tokens(adapter, each), each, caller) for each, caller in rounds)

    def close(self) -> None:
        self._call_name, self._has_faults = "clean-up", False
        with self._watchdog.step("clean-up"):
            self._barrier()
            if self._nic:
                self._nic.drain(_DRAIN_TIMEOUT_S)
                self._barrier()
                self._nic.close()
            if self._adapter:
                self._adapter.close()
        self._adapter = None  # It refers back to this runner, and that cycle would keep its GPU memory.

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

    def _tokens(self, rank: int, inputs: _Round) -> Tokens:
        shape, routes = self.trial.shape, self.trial.topk_idx[rank]
        topk_idx = torch.tensor(routes, dtype=torch.int64, device=self._state.stream.device)
        topk_idx = topk_idx.reshape(len(routes), shape.topk)
        topk_idx = torch.where(topk_idx < 0, topk_idx, (topk_idx + inputs.shift) % shape.experts)
        # Integers have the same hash in every process. The first two rounds have the same weights.
        seeds = (hash((self.trial.seed, rank, idx)) for idx in (inputs.data_idx, max(inputs.data_idx, 1) + 100))
        return torch_reference.random_tokens(shape, topk_idx, *seeds)

    def _new_tokens(self, adapter: Adapter, inputs: _Round) -> Tokens:
        tokens = self._tokens(self._rank, inputs)
        return replace(tokens, topk_idx=tokens.topk_idx.to(getattr(torch, adapter.index_dtype)))

    def _check(self, adapter: Adapter, tokens: Tokens, inputs: _Round, make_call: _Caller) -> bool:
        """Dispatches, applies the experts and combines. Returns whether the outputs of all ranks were right."""
        # The reference makes its own copy of the inputs, since an adapter could change those that it is given.
        shape, tokens_of = self.trial.shape, partial(self._tokens, inputs=inputs)
        self._watchdog.barrier()
        if self._fault("dispatch").skips_call:
            return self._are_all_ranks_right()
        dispatched = make_call("dispatch", partial(adapter.dispatch, tokens))
        received = torch_reference.ReceivedRows.select(dispatched, shape, self._rank)
        self._record_error("dispatch", torch_reference.dispatch_error(received, shape, self._rank, tokens_of))
        y = torch_reference.apply_experts(received)
        # With a wrong handle, combine could write anywhere. But with faults, no barrier stands between the calls.
        if not (self._has_faults or self._are_all_ranks_right()):
            return False
        if not self._fault("combine").skips_call:
            combined = make_call("combine", partial(adapter.combine, y, dispatched, tokens))
            error = torch_reference.combine_error(tokens_of(self._rank), combined, adapter.combine_tolerance)
            self._record_error("combine", error)
        return self._are_all_ranks_right()

    def _call(self, name: str, call: Callable[[], Any]) -> Any:
        """Makes a call with its fault, and waits for its kernels."""
        time.sleep(self._start_call(name).delay_s)
        with self._watchdog.step(name):
            result = call()
            self._synchronize()
        return result

    def _call_and_count_traffic(self, name: str, call: Callable[[], Any]) -> Any:
        if not self._nic:
            return self._call(name, call)
        self._nic.drain(_DRAIN_TIMEOUT_S)
        self._nic.take_requests()
        result = self._call(name, call)
        self._nic.drain(_DRAIN_TIMEOUT_S)
        self._watchdog.observed["nic_bytes"][name] = payload_bytes_by_peer(self._nic.take_requests(), self.trial.ep)
        return result

    def _time(self, name: str, call: Callable[[], Any]) -> Any:
        """Times back-to-back calls between two CUDA events, and returns the result of the last.

        An untimed call before them lines the ranks up.
        """
        stream, adapter, count = self._state.stream, self._adapter, self.trial.calls_per_repeat
        delay_s, call_us, kernel_us, result = self._start_call(name).delay_s, [], [], None

        def queue_calls(count: int) -> None:
            nonlocal result
            for _ in range(count):
                stream.hold(delay_s)
                result = None  # This lets the call reuse the memory of the last result.
                result = call()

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
        self._watchdog.observed["times"][name] = CallTimes(call_us=call_us, kernel_us=kernel_us, late_us=late_us)
        return result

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
        # Waiting here for a rank that never comes in time would keep the library from reaching its own timeout.
        faults = [self._fault(self._call_name, rank) for rank in range(self.trial.ep)]
        ranks = [rank for rank, fault in enumerate(faults) if not (fault.skips_call or fault.passes_deadline)]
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
