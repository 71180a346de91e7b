"""The C interface of `kernels/`. Each structure mirrors the one of the same name there."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

UNIQUE_ID_BYTES = 128
STALL_PHASES = (None, "barrier", "dispatch", "combine")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Watchdog(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "stall cancelled"), ("deadline_ns", c_uint64))


class World(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "buffer peer_buffers"),
        ("watchdog", Watchdog),
        *_fields(c_int, "rank num_ranks num_sms has_remote_peers"),
    )


class BarrierArgs(ctypes.Structure):
    _fields_ = (
        ("world", World),
        ("epochs", c_void_p),
        ("epoch", c_int64),
        ("hold_ns", c_uint64),
        ("released_ns", c_void_p),
    )


class LowLatencyCall(ctypes.Structure):
    _fields_ = (
        ("world", World),
        *_fields(c_void_p, "signals next_signals send_slots recv_slots num_blocks_sent stamps topk_idx"),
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


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def call(self, name: str, *args: object) -> None:
        function = getattr(self._library, f"epsim_{name}")
        function.restype = c_char_p
        if error := function(*args):
            raise RuntimeError(f"epsim_{name}: {error.decode()}")

    def launch(self, name: str, args: ctypes.Structure, stream: int) -> None:
        self.call(name, ctypes.byref(args), c_size_t(ctypes.sizeof(args)), c_void_p(stream))
