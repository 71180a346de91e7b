"""Micro-benchmarks on one rank."""

from functools import partial

import torch

from epsim.backends.gpu.buffer_layout import VEC_BYTES
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.process_group import ProcessGroup
from epsim.backends.gpu.rank.timing import time_calls
from epsim.backends.gpu.rank_messages import Microbenchmark, MicrobenchmarkSet, RankReport, Times


def run_survey(group: ProcessGroup, benchmarks: MicrobenchmarkSet) -> RankReport:
    with group.symmetric_buffer(benchmarks.buffer_bytes, deadline_s=benchmarks.deadline_s) as world:
        bench = _Bench(group, world, benchmarks)
        times: dict[str, Times] = {}
        group.meet()
        for name, point in benchmarks.points.items():
            calls = {name: partial(bench.launch, point)}
            times |= time_calls(group, calls, num_warmups=benchmarks.num_warmups, num_repeats=benchmarks.num_repeats)
        return RankReport(rank=group.rank, times=times)


class _Bench:
    def __init__(self, group: ProcessGroup, world: kernel_abi.World, benchmarks: MicrobenchmarkSet) -> None:
        self._group, self._world = group, world
        size_bytes = max(VEC_BYTES, *(point.size_bytes for point in benchmarks.points.values()))
        self._src, self._dst = torch.randint(256, (2, size_bytes), dtype=torch.uint8, device=group.device)
        self._words = world.buffer + benchmarks.buffer_bytes // 2  # Clear of the barrier's.
        self._next_turn = 1

    def launch(self, point: Microbenchmark, stamps: int) -> None:
        args = kernel_abi.BenchArgs(
            world=self._world,
            stamps=stamps,
            src=self._src.data_ptr(),
            dst=self._dst.data_ptr(),
            words=self._words,
            first_turn=self._next_turn,
            num_vecs=point.size_bytes // VEC_BYTES,
            count=point.count,
        )
        args.world.num_sms = point.num_sms
        self._next_turn += point.count
        self._group.launch(f"bench_{point.kind}", args)
