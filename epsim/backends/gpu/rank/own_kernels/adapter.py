"""The adapter of epsim's own kernels."""

import torch

from epsim.adapter import Adapter, Dispatched, Setup, Tokens
from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout, NormalLayout
from epsim.backends.gpu.nic.software_nic import SoftwareNic
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.own_kernels.ibgda_checks import check_ibgda
from epsim.backends.gpu.rank.own_kernels.low_latency_buffer import LowLatencyBuffer, LowLatencyDispatchOutput
from epsim.backends.gpu.rank.own_kernels.normal_buffer import NormalBuffer, NormalDispatchOutput, TokenTensors
from epsim.backends.gpu.rank.own_kernels.process_group import process_group
from epsim.backends.gpu.rank.rank_state import RankState
from epsim.backends.gpu.rank_messages import Trial


def open_own_kernels(setup: Setup, state: RankState, trial: Trial, nic: SoftwareNic | None) -> "OwnKernels":
    """Raises `TrialStoppedError` if one of the library's start-up steps or checks fails."""
    return (_NormalKernels if trial.own.rings else _LowLatencyKernels)(setup, state, trial, nic)


class OwnKernels(Adapter):
    """What both modes share. Unlike other kernels, these give their waits a deadline, and record their own times."""

    index_dtype = "int32"
    combine_tolerance = 2**-7 + 2**-14  # Only the experts' results and the final sum are rounded to BF16.

    def __init__(self, setup: Setup, state: RankState, trial: Trial, nic: SoftwareNic | None) -> None:
        super().__init__(setup)
        own, startup = trial.own, state.plan.startup
        self._group = group = process_group(state)
        self._ctx = group.allocate_buffer(
            trial.layout.buffer_bytes,
            deadline_s=own.wait_deadline_s,
            p2p_groups=trial.p2p_groups,
            nic=nic,
            qps_per_peer=own.qps_per_peer,
        )
        self._timestamps = torch.zeros(kernel_abi.NUM_TIMESTAMPS, dtype=torch.int64, device=setup.device)
        self._combined = torch.empty((setup.max_tokens, setup.hidden), dtype=torch.bfloat16, device=setup.device)
        kernels = "portable kernels" if startup.portable else "kernels"
        transport = f"NVSHMEM {startup.nvshmem}" if startup.nvshmem else "CUDA IPC"
        num_sms = 2 * own.rings.num_channels if own.rings else self._ctx.num_sms
        checks = check_ibgda(group, own, has_remote_peers=self._ctx.has_remote_peers, local_experts=setup.local_experts)
        self.note = "; ".join(
            [*group.notes, *checks, f"epsim's own {kernels} over {transport}, on {num_sms} SMs per rank"]
        )

    def raise_if_stalled(self) -> None:
        """Raises `TrialStoppedError` if a wait on the device reached its deadline."""
        self._group.synchronize()

    def last_kernel_us(self) -> float:
        start_ns, end_ns = self._timestamps.tolist()
        return (end_ns - start_ns) / 1e3

    def close(self) -> None:
        self._group.free_buffer()


class _LowLatencyKernels(OwnKernels):
    def __init__(self, setup: Setup, state: RankState, trial: Trial, nic: SoftwareNic | None) -> None:
        super().__init__(setup, state, trial, nic)
        layout = trial.layout
        assert isinstance(layout, LowLatencyLayout)
        self._buffer = LowLatencyBuffer(self._group, self._ctx, layout)
        self._packed = LowLatencyDispatchOutput.empty(layout, setup.device)

    def dispatch(self, tokens: Tokens) -> Dispatched:
        packed, setup = self._packed, self.setup
        self._buffer.dispatch(tokens.x, tokens.topk_idx, out=packed, timestamps=self._timestamps.data_ptr())
        return Dispatched(
            packed.x,
            lambda: setup.experts_of_padded_rows(packed.offsets[:: setup.ep].diff(), packed.x.shape[1]),
            scales=packed.scales,
        )

    def combine(self, y: torch.Tensor, dispatched: Dispatched, tokens: Tokens) -> torch.Tensor:
        out, timestamps = self._combined[: len(tokens.x)], self._timestamps.data_ptr()
        self._buffer.combine(y, tokens.topk_idx, tokens.topk_weights, self._packed, out=out, timestamps=timestamps)
        return out


class _NormalKernels(OwnKernels):
    def __init__(self, setup: Setup, state: RankState, trial: Trial, nic: SoftwareNic | None) -> None:
        super().__init__(setup, state, trial, nic)
        layout = trial.layout
        assert isinstance(layout, NormalLayout)
        self._buffer = NormalBuffer(self._group, self._ctx, layout)
        self._received = NormalDispatchOutput.empty(layout, setup.device)
        self._last_tokens: Tokens | None = None

    def dispatch(self, tokens: Tokens) -> Dispatched:
        received, rows = self._received, self._received.rows
        if not (self.setup.cached_handle and tokens is self._last_tokens):
            self._buffer.compute_dispatch_layout(tokens.topk_idx, received)
            if self._last_tokens is None:
                # CUDA loads a kernel at its first launch, which would block the NIC's thread while the layout runs.
                self._group.synchronize()
        self._last_tokens = tokens
        x, scales = tokens.fp8 or (tokens.x, rows.scales[: len(tokens.x)])
        sent = TokenTensors(x, scales, tokens.topk_idx, tokens.topk_weights)
        self._buffer.dispatch(sent, out=received, timestamps=self._timestamps.data_ptr())
        return Dispatched(rows.x, self._experts_of_received_rows, rows.topk_weights, rows.scales)

    def combine(self, y: torch.Tensor, dispatched: Dispatched, tokens: Tokens) -> torch.Tensor:
        out = self._combined[: len(tokens.x)]
        self._buffer.combine(y, self._received, out=out, timestamps=self._timestamps.data_ptr())
        return out

    def _experts_of_received_rows(self) -> torch.Tensor:
        topk_idx = self._received.rows.topk_idx.clone()
        topk_idx[int(self._received.offsets[:, -1].sum()) :] = -1
        return topk_idx
