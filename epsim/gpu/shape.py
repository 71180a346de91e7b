"""The sizes of a low-latency exchange, and where each part lies in the symmetric buffer."""

from dataclasses import dataclass
from typing import NamedTuple

from epsim.errors import UnavailableError

CHANNELS_PER_SCALE = 128
_BF16_PER_VEC = 8
_VEC_BYTES = 16
_LINE_BYTES = 128
_SIGNAL_BYTES = 8

# A block draws a token's slots with a thread each, and keeps an offset per expert in shared memory.
_MAX_TOPK = 1024
_MAX_EXPERTS = 4096


class BufferSet(NamedTuple):
    """Offsets in bytes."""

    signals: int
    send_slots: int
    recv_slots: int


@dataclass(frozen=True, kw_only=True)
class Shape:
    ep: int
    max_tokens: int
    hidden: int
    experts: int
    topk: int
    use_fp8: bool

    def check(self) -> None:
        """Raises `UnavailableError` for a shape that the kernels lack."""
        dtype, step = ("FP8", CHANNELS_PER_SCALE) if self.use_fp8 else ("BF16", _BF16_PER_VEC)
        for holds, rule in (
            (self.hidden % step == 0, f"hidden ({self.hidden}) to be a multiple of {step} for {dtype}"),
            (self.experts % self.ep == 0, f"ep ({self.ep}) to divide experts ({self.experts})"),
            (self.experts <= _MAX_EXPERTS, f"experts ({self.experts}) to be at most {_MAX_EXPERTS}"),
            (self.topk <= _MAX_TOPK, f"topk ({self.topk}) to be at most {_MAX_TOPK}"),
        ):
            if not holds:
                raise UnavailableError(f"The GPU kernels need {rule}. Change it, or use the simulator.")

    @property
    def num_local_experts(self) -> int:
        return self.experts // self.ep

    @property
    def num_scales(self) -> int:
        return self.hidden // CHANNELS_PER_SCALE if self.use_fp8 else 0

    @property
    def token_bytes(self) -> int:
        """A token in BF16, which is also a combine message."""
        return 2 * self.hidden

    @property
    def dispatch_message_bytes(self) -> int:
        """Data, then scales and the source token's index."""
        data_bytes = self.hidden if self.use_fp8 else self.token_bytes
        return data_bytes + _round_up(4 * self.num_scales + 4, _VEC_BYTES)

    @property
    def dispatch_slot_bytes(self) -> int:
        return _round_up(self.dispatch_message_bytes, _LINE_BYTES)

    @property
    def combine_slot_bytes(self) -> int:
        return _round_up(self.token_bytes, _LINE_BYTES)

    def buffer_set(self, index: int) -> BufferSet:
        """Set 0 or 1. The barrier's words come before both, at offset 0."""
        signals_bytes = _round_up(self.experts * _SIGNAL_BYTES, _LINE_BYTES)
        slots_bytes = self.experts * self.max_tokens * max(self.dispatch_slot_bytes, self.combine_slot_bytes)
        start = _round_up(self.ep * _SIGNAL_BYTES, _LINE_BYTES) + index * (signals_bytes + 2 * slots_bytes)
        return BufferSet(start, start + signals_bytes, start + signals_bytes + slots_bytes)

    @property
    def buffer_bytes(self) -> int:
        return self.buffer_set(2).signals

    @property
    def packed_bytes(self) -> int:
        """Dispatch's output and combine's input, which are sized for the worst case."""
        return self.experts * self.max_tokens * (self.dispatch_message_bytes + self.token_bytes)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
