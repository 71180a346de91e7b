"""The ctypes mirror of the C interface of `kernels/`. Each structure has the name and fields of its C++ struct."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import get_args

from epsim.backends.gpu.rank_messages import Stall, WaitKind

UNIQUE_ID_BYTES = 128
IPC_HANDLE_BYTES = 64
NUM_STALL_WORDS = 4
NUM_TIMESTAMPS = 2  # A kernel records its start and its end, in nanoseconds.


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Watchdog(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "stall cancelled"), ("deadline_ns", c_uint64))


class SendQueues(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "doorbells entries completions"), *_fields(c_int, "num_qps depth"))


class RankContext(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "buffer peer_buffers"),
        ("watchdog", Watchdog),
        ("nic", SendQueues),
        ("num_blocks_done", c_void_p),
        *_fields(c_int, "rank num_ranks num_sms has_remote_peers"),
    )


class BarrierArgs(ctypes.Structure):
    _fields_ = (
        ("ctx", RankContext),
        ("epochs", c_void_p),
        ("epoch", c_int64),
        ("hold_ns", c_uint64),
        ("released_ns", c_void_p),
    )


class LowLatencyCall(ctypes.Structure):
    _fields_ = (
        ("ctx", RankContext),
        *_fields(c_void_p, "signals next_signals send_slots recv_slots num_blocks_sent timestamps topk_idx"),
        *_fields(c_int, "num_tokens max_tokens hidden num_experts num_topk slot_bytes"),
    )


class DispatchArgs(ctypes.Structure):
    _fields_ = (
        ("call", LowLatencyCall),
        *_fields(c_void_p, "x num_sent recv_x recv_scales recv_src_idx recv_offsets"),
    )


class CombineArgs(ctypes.Structure):
    _fields_ = (
        ("call", LowLatencyCall),
        *_fields(c_void_p, "x recv_src_idx recv_offsets topk_weights combined_x"),
    )


class DispatchLayoutArgs(ctypes.Structure):
    _fields_ = (
        ("ctx", RankContext),
        *_fields(c_void_p, "epochs sent_counts recv_counts topk_idx token_masks recv_offsets"),
        ("epoch", c_int64),
        *_fields(c_int, "num_tokens num_topk num_local_experts num_chunks chunk_tokens counts_stride"),
    )


class NormalCall(ctypes.Structure):
    _fields_ = (
        ("ctx", RankContext),
        *_fields(c_void_p, "tails heads rings staging timestamps token_masks recv_offsets"),
        ("first_step", c_int64),
        *_fields(c_int, "num_chunks chunk_tokens num_stages stage_bytes slot_vecs"),
    )


class MetadataColumn(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "sent received"), ("num_words", c_int))


class NormalDispatchArgs(ctypes.Structure):
    _fields_ = (
        ("call", NormalCall),
        *_fields(c_void_p, "x recv_x"),
        ("columns", MetadataColumn * 3),
        *_fields(c_int, "num_tokens num_data_vecs"),
    )


class NormalCombineArgs(ctypes.Structure):
    _fields_ = (("call", NormalCall), *_fields(c_void_p, "x combined_x"), *_fields(c_int, "num_tokens num_vecs"))


class BenchArgs(ctypes.Structure):
    _fields_ = (
        ("ctx", RankContext),
        *_fields(c_void_p, "timestamps src dst words"),
        ("first_round", c_int64),
        *_fields(c_int, "num_vecs count"),
    )


class IbgdaStateArgs(ctypes.Structure):
    _fields_ = (("words", c_void_p),)


def read_stall(words: Sequence[int]) -> Stall | None:
    """Decodes the words of a C++ `Stall`. Returns None if no wait timed out."""
    kind, index, src_rank, seen = words
    return Stall(wait_kind=get_args(WaitKind)[kind - 1], index=index, src_rank=src_rank, seen=seen) if kind else None


class KernelLibrary:
    """The compiled kernels. Its methods name a function without the `epsim_` prefix."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def defines(self, name: str) -> bool:
        return hasattr(self._library, f"epsim_{name}")

    def try_call(self, name: str, *args: object) -> str | None:
        """Calls a function, and returns its error message, or None if it succeeded."""
        function = getattr(self._library, f"epsim_{name}")
        function.restype = c_char_p
        error = function(*args)
        return error.decode() if error else None

    def call(self, name: str, *args: object) -> None:
        """Calls a function, and raises `RuntimeError` if it fails."""
        if error := self.try_call(name, *args):
            raise RuntimeError(f"epsim_{name}: {error}")

    def launch(self, name: str, args: ctypes.Structure, stream: int = 0) -> None:
        """Launches a kernel on a CUDA stream. The library checks the size of `args` against its own struct."""
        self.call(name, ctypes.byref(args), c_size_t(ctypes.sizeof(args)), c_void_p(stream))
