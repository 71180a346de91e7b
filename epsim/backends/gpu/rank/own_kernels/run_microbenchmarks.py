"""Runs the micro-benchmarks on one rank, and times them by the GPU's own clock, since many last only microseconds."""

import torch

from epsim.backends.gpu.buffer_layout_and_limits import VEC_BYTES
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.own_kernels.process_group import ProcessGroup, process_group
from epsim.backends.gpu.rank.rank_state import RankState
from epsim.backends.gpu.rank_messages import CallTimes, Microbenchmark, MicrobenchmarkSet

# This is ample for Python to queue one call. All calls are queued before the first runs, so no time includes Python.
_QUEUE_ONE_CALL_S = 0.0005


def run_microbenchmarks(state: RankState, benchmarks: MicrobenchmarkSet) -> None:
    with state.watchdog.step("the micro-benchmarks"):
        group = process_group(state)
        ctx = group.allocate_buffer(benchmarks.buffer_bytes, deadline_s=benchmarks.wait_deadline_s)
        kernels = _BenchmarkKernels(group, ctx, benchmarks)
        group.host_barrier()
        state.watchdog.observed["times"] = {name: kernels.time(point) for name, point in benchmarks.points.items()}
        group.free_buffer()


class _BenchmarkKernels:
    """Launches the micro-benchmark kernels, and owns the memory that they read and write."""

    def __init__(self, group: ProcessGroup, ctx: kernel_abi.RankContext, benchmarks: MicrobenchmarkSet) -> None:
        self._group, self._ctx, self._benchmarks = group, ctx, benchmarks
        size_bytes = max(VEC_BYTES, *(benchmark.size_bytes for benchmark in benchmarks.points.values()))
        self._src, self._dst = torch.randint(256, (2, size_bytes), dtype=torch.uint8, device=group.device)
        self._words = ctx.buffer + benchmarks.buffer_bytes // 2  # This keeps them clear of the barrier's words.
        self._next_round = 1

    def time(self, benchmark: Microbenchmark) -> CallTimes:
        """A call's time runs from the release of a barrier of all ranks to the kernel's end."""
        group, num_warmups = self._group, self._benchmarks.num_warmups
        # Each call has the time of the barrier's release, and then the kernel's own timestamps.
        size = (num_warmups + self._benchmarks.num_repeats, 1 + kernel_abi.NUM_TIMESTAMPS)
        timestamps = torch.zeros(size, dtype=torch.int64, device=group.device)
        group.device_barrier(hold_s=len(timestamps) * _QUEUE_ONE_CALL_S)
        for row in timestamps:
            group.device_barrier(released_ns=row.data_ptr())
            self._launch(benchmark, row.data_ptr() + row.itemsize)
        group.synchronize()
        released_ns, start_ns, end_ns = timestamps[num_warmups:].cpu().T
        return CallTimes(
            call_us=((end_ns - released_ns) / 1e3).tolist(), kernel_us=((end_ns - start_ns) / 1e3).tolist()
        )

    def _launch(self, benchmark: Microbenchmark, timestamps: int) -> None:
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
