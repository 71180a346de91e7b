"""Computes the message sizes of each mode, and the offset of each part of the symmetric buffer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from epsim._util.errors import UnavailableError
from epsim._util.units_and_rounding import ceil_div, round_up

CHANNELS_PER_SCALE = 128
VEC_BYTES = 16
SIGNAL_BYTES = 8
MAX_CHUNK_TOKENS = 32  # A chunk's token mask is one 32-bit word.
_BF16_PER_VEC = 8
_CACHE_LINE_BYTES = 128

# A block claims a token's slots with one thread each, and keeps an entry per expert or rank in shared memory.
_MAX_TOPK = 1024
_MAX_EXPERTS = 4096
_MAX_NORMAL_RANKS = 64


@dataclass(frozen=True, kw_only=True)
class BufferLayout(ABC):
    """The sizes that both modes have. `max_tokens` is per rank."""

    ep: int
    max_tokens: int
    hidden: int
    experts: int
    topk: int
    use_fp8: bool

    def check(self) -> None:
        """Raises `UnavailableError` for sizes that the kernels do not support."""
        for is_met, requirement in self._requirements():
            if not is_met:
                raise UnavailableError(f"The GPU kernels need {requirement}. Change it, or use the simulator.")

    @property
    def num_local_experts(self) -> int:
        return self.experts // self.ep

    @property
    def num_scales(self) -> int:
        return self.hidden // CHANNELS_PER_SCALE if self.use_fp8 else 0

    @property
    def token_bytes(self) -> int:
        """The size of a token in BF16, which is also that of a combine message."""
        return 2 * self.hidden

    @property
    def data_bytes(self) -> int:
        """The size of a dispatched token, without its scales."""
        return self.hidden if self.use_fp8 else self.token_bytes

    @property
    def dispatch_message_bytes(self) -> int:
        return self.data_bytes + round_up(4 * (self.num_scales + self._num_header_words), VEC_BYTES)

    @property
    def dispatch_slot_bytes(self) -> int:
        return round_up(self.dispatch_message_bytes, _CACHE_LINE_BYTES)

    @property
    def combine_slot_bytes(self) -> int:
        return round_up(self.token_bytes, _CACHE_LINE_BYTES)

    @property
    def output_bytes(self) -> int:
        """The size of dispatch's output and combine's input together. Both are sized for the worst case."""
        return self.max_rows * (self.dispatch_message_bytes + self.token_bytes)

    @property
    @abstractmethod
    def max_rows(self) -> int:
        """The most messages that a rank can receive."""

    @property
    @abstractmethod
    def buffer_bytes(self) -> int:
        """The size of each rank's symmetric buffer."""

    @property
    @abstractmethod
    def _num_header_words(self) -> int:
        """The number of 32-bit words that a dispatch message holds after its data and scales."""

    @property
    def _slot_bytes(self) -> int:
        return max(self.dispatch_slot_bytes, self.combine_slot_bytes)

    def _aligned_offsets(self, *sizes_bytes: int) -> list[int]:
        """Returns the offset of each part, and then the end of the last.

        The words that `RankContext` reserves come first.
        """
        reserved_bytes = (self.ep + 1) * SIGNAL_BYTES
        return list(accumulate(round_up(size, _CACHE_LINE_BYTES) for size in (reserved_bytes, *sizes_bytes)))

    def _requirements(self) -> list[tuple[bool, str]]:
        """Returns whether each limit of the kernels is met, and its description."""
        dtype, multiple = ("FP8", CHANNELS_PER_SCALE) if self.use_fp8 else ("BF16", _BF16_PER_VEC)
        return [
            (self.hidden % multiple == 0, f"hidden ({self.hidden}) to be a multiple of {multiple} for {dtype}"),
            (self.experts % self.ep == 0, f"ep ({self.ep}) to divide experts ({self.experts})"),
            (self.experts <= _MAX_EXPERTS, f"experts ({self.experts}) to be at most {_MAX_EXPERTS}"),
            (self.topk <= _MAX_TOPK, f"topk ({self.topk}) to be at most {_MAX_TOPK}"),
        ]


class BufferSet(NamedTuple):
    """The offsets, in bytes, of one of the two buffer sets that low-latency calls alternate between."""

    signals: int
    send_slots: int
    recv_slots: int


@dataclass(frozen=True, kw_only=True)
class LowLatencyLayout(BufferLayout):
    """The low-latency buffer, which has a slot for every (expert, token) pair."""

    @property
    def max_rows(self) -> int:
        return self.experts * self.max_tokens

    @property
    def buffer_sets(self) -> list[BufferSet]:
        return [BufferSet(*self._offsets[:3]), BufferSet(*self._offsets[3:6])]

    @property
    def buffer_bytes(self) -> int:
        return self._offsets[-1]

    @property
    def _num_header_words(self) -> int:
        return 1  # The source token's index.

    @property
    def _offsets(self) -> list[int]:
        slots_bytes = self.max_rows * self._slot_bytes
        return self._aligned_offsets(*2 * [self.experts * SIGNAL_BYTES, slots_bytes, slots_bytes])


class NormalOffsets(NamedTuple):
    """The offsets, in bytes, of the parts of the normal-mode buffer.

    There are two sets of counts, which the layout kernel alternates between.
    """

    epochs: int
    sent_counts: int
    recv_counts: int
    tails: int
    heads: int
    rings: int
    staging: int
    end: int


@dataclass(frozen=True, kw_only=True)
class NormalLayout(BufferLayout):
    """The normal-mode buffer, which has a ring for every (channel, peer) pair."""

    num_channels: int
    """Each channel takes two SMs, one to send and one to receive."""
    chunk_tokens: int
    num_stages: int
    """The number of chunks that a ring holds."""

    @property
    def max_rows(self) -> int:
        return self.ep * self.max_tokens

    @property
    def num_steps(self) -> int:
        """The number of chunks that each channel sends per call."""
        return ceil_div(self.max_tokens, self.chunk_tokens * self.num_channels)

    @property
    def num_chunks(self) -> int:
        return self.num_steps * self.num_channels

    @property
    def counts_bytes(self) -> int:
        """The size of the per-chunk token counts that are sent to one peer."""
        return round_up(4 * self.num_chunks, VEC_BYTES)

    @property
    def stage_bytes(self) -> int:
        return self.chunk_tokens * self._slot_bytes

    @property
    def offsets(self) -> NormalOffsets:
        num_rings, counts_bytes = self.num_channels * self.ep, 2 * self.ep * self.counts_bytes
        signals_bytes, rings_bytes = num_rings * SIGNAL_BYTES, num_rings * self.num_stages * self.stage_bytes
        sizes = (
            self.ep * SIGNAL_BYTES,
            counts_bytes,
            counts_bytes,
            signals_bytes,
            signals_bytes,
            rings_bytes,
            rings_bytes,
        )
        return NormalOffsets(*self._aligned_offsets(*sizes))

    @property
    def buffer_bytes(self) -> int:
        return self.offsets.end

    @property
    def _num_header_words(self) -> int:
        return 2 * self.topk  # The token's expert indices and weights.

    def _requirements(self) -> list[tuple[bool, str]]:
        return [
            *super()._requirements(),
            (self.ep <= _MAX_NORMAL_RANKS, f"ep ({self.ep}) to be at most {_MAX_NORMAL_RANKS} in normal mode"),
            (
                0 < self.chunk_tokens <= MAX_CHUNK_TOKENS,
                f"a chunk ({self.chunk_tokens}) of 1 to {MAX_CHUNK_TOKENS} tokens",
            ),
            (self.num_stages > 0, "a ring that holds a chunk"),
            (self.num_channels > 0, "at least 2 SMs in normal mode"),
        ]
