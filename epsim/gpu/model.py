"""Predicts the times of epsim's own kernels on one GPU, from that GPU's micro-benchmarks and nothing else.

The libraries' programs describe other kernels, on links. Here every byte goes through one GPU's memory, so a
call is a few stages, each priced as plain streams of as many bytes on as many SMs, plus the waits between them.
"""

from dataclasses import dataclass

import numpy as np

from epsim.arrays import Floats, Ints
from epsim.gpu.machine import Machine
from epsim.gpu.microbenchmarks import GpuCalibration, Stream
from epsim.gpu.shape import NormalShape
from epsim.gpu.trial import Trial
from epsim.result import Phase
from epsim.workload.copies import copies_of, firsts


def covers(trial: Trial, machine: Machine) -> bool:
    return machine.num_gpus == 1 and not (machine.cohort or trial.lapses) and len(set(trial.islands or [0])) == 1


@dataclass(frozen=True)
class Traffic:
    """By rank. Every rank has as many tokens."""

    num_tokens: int
    sent: Ints
    received: Ints
    input_bytes: int
    message_bytes: int
    result_bytes: int

    @classmethod
    def of(cls, trial: Trial) -> "Traffic":
        shape = trial.shape
        ranks, is_normal = np.array(trial.topk_idx) // shape.num_local_experts, isinstance(shape, NormalShape)
        counts = copies_of(ranks, (ranks >= 0) & (firsts(ranks) if is_normal else True)).counts
        message_bytes = shape.dispatch_message_bytes
        input_bytes = message_bytes if is_normal else shape.token_bytes  # In normal mode the caller casts.
        return cls(
            ranks.shape[1], counts.sum(axis=1), counts.sum(axis=0), input_bytes, message_bytes, shape.token_bytes
        )

    @property
    def moved_bytes(self) -> dict[str, int]:
        """By all ranks. A token is read or written once; a message goes into a slot, out of it, and to its place."""
        tokens, messages = self.num_tokens * len(self.sent), int(self.sent.sum())
        return {
            "dispatch": tokens * self.input_bytes + 3 * messages * self.message_bytes,
            "combine": (tokens + 3 * messages) * self.result_bytes,
        }


class Memory:
    """Rates for a working set of one size, which decides how much of it the L2 cache serves."""

    def __init__(self, calibration: GpuCalibration, working_set_bytes: float) -> None:
        self._log_sms = np.log(calibration.num_sms)
        self._log_us_per_byte: dict[Stream, Floats] = {}
        sizes = np.array(calibration.sizes_bytes, float)
        for kind, table in calibration.stream_us.items():
            times_us = np.array(table)
            size = np.clip(working_set_bytes / (2 if kind == "copy" else 1), sizes[6], sizes[-1])
            at_size = np.array([np.interp(size, sizes, row) for row in times_us])
            self._log_us_per_byte[kind] = np.log((at_size - times_us[-1, 0]) / size)
        self.latency_us = calibration.stream_us["copy"][-1][0]

    def time_us(self, read_bytes: float, written_bytes: float, num_sms: float) -> float:
        copied = min(read_bytes, written_bytes)
        sizes: dict[Stream, float] = {"copy": copied, "read": read_bytes - copied, "write": written_bytes - copied}
        return sum(size * self._us_per_byte(kind, num_sms) for kind, size in sizes.items())

    def shared_us(self, read_bytes: Floats, written_bytes: Floats, sms_per_rank: int) -> float:
        """Ranks start together, and those with more to do speed up as the others finish."""
        order = np.argsort(read_bytes + written_bytes)
        reads, writes = (np.diff(sizes[order], prepend=0).clip(0) for sizes in (read_bytes, written_bytes))
        busy = range(len(order), 0, -1)
        return sum(self.time_us(n * r, n * w, n * sms_per_rank) for n, r, w in zip(busy, reads, writes, strict=True))

    def _us_per_byte(self, kind: Stream, num_sms: float) -> float:
        fewest = np.exp(self._log_sms[0])
        per_byte = np.exp(np.interp(np.log(num_sms), self._log_sms, self._log_us_per_byte[kind]))
        return float(per_byte * max(fewest / num_sms, 1))


def predict(trial: Trial, machine: Machine, calibration: GpuCalibration) -> dict[str, Phase]:
    traffic, shape = Traffic.of(trial), trial.shape
    memory = Memory(calibration, sum(traffic.moved_bytes.values()) * 2 / 3)
    widths = sorted(calibration.launch_us)
    launch_us = float(np.interp(shape.ep, widths, [calibration.launch_us[width] for width in widths]))
    num_sms = 2 * shape.num_channels if isinstance(shape, NormalShape) else machine.sms_per_rank(shape.ep)
    own = np.full(shape.ep, float(traffic.num_tokens))
    stages = {
        "dispatch": [
            (own * traffic.input_bytes, traffic.sent * float(traffic.message_bytes)),
            (traffic.received * float(traffic.message_bytes),) * 2,
        ],
        "combine": [
            (traffic.received * float(traffic.result_bytes),) * 2,
            (traffic.sent * float(traffic.result_bytes), own * traffic.result_bytes),
        ],
    }
    return {
        name: Phase(
            time_us=launch_us
            + calibration.signal_us
            + sum(memory.latency_us + memory.shared_us(r, w, num_sms) for r, w in both)
        )
        for name, both in stages.items()
    }
