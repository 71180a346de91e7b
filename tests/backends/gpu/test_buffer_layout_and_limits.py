"""Tests the sizes of the kernels' messages and buffers."""

from dataclasses import replace

from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout


def test_message_sizes_match_deepep():
    fp8 = LowLatencyLayout(ep=8, max_tokens=128, hidden=7168, experts=256, topk=8, use_fp8=True)
    bf16 = replace(fp8, use_fp8=False)
    assert (fp8.dispatch_message_bytes, bf16.dispatch_message_bytes) == (16 + 7168 + 224, 16 + 14336)
    assert fp8.buffer_bytes == 128 + 2 * (256 * 8 + 2 * 256 * 128 * 14336)
