"""A closed-form formula for the times of epsim's own kernels, with all ranks on one GPU. It is not the simulator.

Every byte goes through the one GPU's memory. So a call costs its launch, its dependent memory accesses, and its
stages, each of which is priced as a micro-benchmark that moves as many bytes on as many SMs.
"""

import math
from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.units_and_rounding import round_up
from epsim.backends.gpu.buffer_layout_and_limits import NormalLayout
from epsim.backends.gpu.build_trial import THREADS_PER_SM
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import Trial
from epsim.backends.gpu.time_formula_costs import GpuCosts
from epsim.formats.gpu_calibration import GpuCalibration
from epsim.formats.result import Phase
from epsim.job.workload.token_copies import make_deduplicated_copies

_PIECE_BYTES = 2048  # A warp loads this much before it stores.
_SMOOTH_MAX_EXPONENT = 2.5  # This is empirical, and was chosen on measured shapes.

# These count the memory accesses that a block makes one after another, whatever the size of the call.
_DISPATCH_ACCESSES = 7  # The stall word, route, slot and token; then the counts, their prefix sum and the message.
_COMBINE_ACCESSES = 6  # The offsets, stall word, source index and result; then the route and the terms.
_LAYOUT_ACCESSES = 3  # The stall word; then the counts, twice.
_STEP_ACCESSES = 2  # The chunk's offsets, and the first piece.


def covers(trial: Trial, machine: Machine) -> bool:
    """Returns whether the formula applies: one GPU, no faults and no software NIC."""
    return machine.num_gpus == 1 and not (machine.launcher or trial.faults) and len(set(trial.p2p_groups or [0])) == 1


@dataclass(frozen=True)
class TrialTraffic:
    """The messages of a trial. `sent` and `received` are per rank, and all ranks have `num_tokens`."""

    num_tokens: int
    sent: Ints
    received: Ints
    input_bytes: int
    message_bytes: int
    result_bytes: int

    @classmethod
    def of(cls, trial: Trial) -> "TrialTraffic":
        layout = trial.layout
        topk_idx, is_normal = np.array(trial.topk_idx), isinstance(layout, NormalLayout)
        if is_normal:
            counts = make_deduplicated_copies(topk_idx, layout.num_local_experts).counts
        else:
            counts = np.array(
                [np.bincount(own[own >= 0] // layout.num_local_experts, minlength=layout.ep) for own in topk_idx]
            )
        message_bytes = layout.dispatch_message_bytes
        input_bytes = message_bytes if is_normal else layout.token_bytes  # In normal mode the caller casts.
        return cls(
            topk_idx.shape[1], counts.sum(axis=1), counts.sum(axis=0), input_bytes, message_bytes, layout.token_bytes
        )

    @property
    def moved_bytes(self) -> dict[str, int]:
        """The bytes that all ranks read and write in each call.

        A token is read or written once. A message is written to a slot, read from it, and written to the output.
        """
        tokens, messages = self.num_tokens * len(self.sent), int(self.sent.sum())
        return {
            "dispatch": tokens * self.input_bytes + 3 * messages * self.message_bytes,
            "combine": (tokens + 3 * messages) * self.result_bytes,
        }


def predict(trial: Trial, machine: Machine, calibration: GpuCalibration) -> dict[str, Phase]:
    traffic, layout = TrialTraffic.of(trial), trial.layout
    # Of a message's three passes through memory, two are over its slot.
    costs = GpuCosts(calibration, num_ranks=layout.ep, working_set_bytes=sum(traffic.moved_bytes.values()) * 2 / 3)
    if isinstance(layout, NormalLayout):
        dispatch_us, combine_us = _normal_us(layout, traffic, costs)
    else:
        dispatch_us, combine_us = _low_latency_us(layout.topk, machine.sms_per_rank(layout.ep), traffic, costs)
    return {"dispatch": Phase(time_us=dispatch_us), "combine": Phase(time_us=combine_us)}


def _low_latency_us(topk: int, num_sms: int, traffic: TrialTraffic, costs: GpuCosts) -> tuple[float, float]:
    """Returns the dispatch and combine times. All ranks send, wait for each other, and then receive."""
    tokens, ep = traffic.num_tokens, len(traffic.sent)
    messages, sent, received = int(traffic.sent.sum()), int(traffic.sent.max()), int(traffic.received.max())
    message, result = traffic.message_bytes, traffic.result_bytes

    def forwarding_us(size_bytes: int) -> float:
        """A warp takes as long over a message's last few bytes as over a whole piece."""
        in_pieces = received * round_up(size_bytes, _PIECE_BYTES) / num_sms
        return _smooth_max_us(costs.sm_us(in_pieces, in_pieces), costs.memory_us(*2 * [messages * size_bytes]))

    token_share = math.ceil(tokens / num_sms) / max(tokens, 1)  # A block takes whole tokens.
    casting_us = _smooth_max_us(
        costs.sm_us(tokens * traffic.input_bytes * token_share, sent * message * token_share),
        costs.memory_us(ep * tokens * traffic.input_bytes, messages * message),
    )
    summing_us = _smooth_max_us(
        costs.sum_us(tokens * result / num_sms, topk), costs.memory_us(messages * result, ep * tokens * result)
    )
    return (
        costs.rendezvous_us + _DISPATCH_ACCESSES * costs.latency_us + casting_us + forwarding_us(message),
        costs.rendezvous_us + _COMBINE_ACCESSES * costs.latency_us + forwarding_us(result) + summing_us,
    )


def _normal_us(layout: NormalLayout, traffic: TrialTraffic, costs: GpuCosts) -> tuple[float, float]:
    """Returns the dispatch and combine times of the first channel, which has the most tokens.

    A channel's sender and receiver run at the same time, one chunk apart.
    """
    steps, message, result = layout.num_steps, traffic.message_bytes, traffic.result_bytes
    rounds, rest = divmod(traffic.num_tokens, layout.num_channels * layout.chunk_tokens)
    tokens = rounds * layout.chunk_tokens + min(rest, layout.chunk_tokens)
    sent, received = (
        tokens * int(counts.max()) / max(traffic.num_tokens, 1) for counts in (traffic.sent, traffic.received)
    )

    def call_us(name: str, sender_us: float, receiver_us: float) -> float:
        step_us = costs.signal_us + _STEP_ACCESSES * costs.latency_us
        channel_us = max(sender_us, receiver_us) + min(sender_us, receiver_us) / steps + (steps + 1) * step_us
        return costs.launch_us + _smooth_max_us(channel_us, costs.memory_us(*2 * [traffic.moved_bytes[name] / 2]))

    accesses = _LAYOUT_ACCESSES + math.ceil(traffic.num_tokens / THREADS_PER_SM)
    layout_us = costs.rendezvous_us + accesses * costs.latency_us
    scatter_us, gather_us = costs.sm_us(tokens * message, sent * message), costs.sm_us(*2 * [received * message])
    return (
        layout_us + call_us("dispatch", scatter_us, gather_us),
        call_us("combine", costs.sm_us(*2 * [received * result]), costs.sum_us(tokens * result, layout.ep)),
    )


def _smooth_max_us(sm_us: float, memory_us: float) -> float:
    """Returns a little more than the larger time, because accesses queue for longer as the memory nears its rate."""
    return (sm_us**_SMOOTH_MAX_EXPONENT + memory_us**_SMOOTH_MAX_EXPONENT) ** (1 / _SMOOTH_MAX_EXPONENT)
