"""Runs and times the micro-benchmarks on one rank."""

from functools import partial

import torch

from epsim.backends.gpu.buffer_layout_and_limits import VEC_BYTES
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.process_group import ProcessGroup
from epsim.backends.gpu.rank.timing import time_calls
from epsim.backends.gpu.rank_messages import CallTimes, Microbenchmark, MicrobenchmarkSet, RankReport


def run_microbenchmarks(group: ProcessGroup, benchmarks: MicrobenchmarkSet) -> RankReport:
    with group.symmetric_buffer(benchmarks.buffer_bytes, deadline_s=benchmarks.deadline_s) as ctx:
        kernels = _BenchmarkKernels(group, ctx, benchmarks)
        times: dict[str, CallTimes] = {}
        group.host_barrier()
        for name, benchmark in benchmarks.points.items():
            calls = {name: partial(kernels.launch, benchmark)}
            times |= time_calls(group, calls, num_warmups=benchmarks.num_warmups, num_repeats=benchmarks.num_repeats)
        return RankReport(rank=group.rank, times=times)


class _BenchmarkKernels:
    """Launches the micro-benchmark kernels, and owns the memory that they read and write."""

    def __init__(self, group: ProcessGroup, ctx: kernel_abi.RankContext, benchmarks: MicrobenchmarkSet) -> None:
        self._group, self._ctx = group, ctx
        size_bytes = max(VEC_BYTES, *(benchmark.size_bytes for benchmark in benchmarks.points.values()))
        self._src, self._dst = torch.randint(256, (2, size_bytes), dtype=torch.uint8, device=group.device)
        self._words = ctx.buffer + benchmarks.buffer_bytes // 2  # This keeps them clear of the barrier's words.
        self._next_round = 1

    def launch(self, benchmark: Microbenchmark, timestamps: int) -> None:
        args = kernel_abi.BenchArgs(
            ctx=self._ctx,
            timestamps=timestamps,
            src=self._src.data_ptr(),
            dst=self._dst.data_ptr(),
            words=self._words,
            first_round=self._next_round,
            num_vecs=benchmark.size_bytes // VEC_BYTES,
            count=benchmark.count,
        )
        args.ctx.num_sms = benchmark.num_sms
        self._next_round += benchmark.count
        self._group.launch(f"bench_{benchmark.kind}", args)
