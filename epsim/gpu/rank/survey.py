"""Micro-benchmarks on one rank."""

from functools import partial

import torch

from epsim.gpu.rank import abi
from epsim.gpu.rank.group import Group
from epsim.gpu.rank.timing import time_calls
from epsim.gpu.shape import VEC_BYTES
from epsim.gpu.trial import Point, Report, Survey, Times


def run_survey(group: Group, survey: Survey) -> Report:
    with group.symmetric_buffer(survey.buffer_bytes, deadline_s=survey.deadline_s) as world:
        bench = _Bench(group, world, survey)
        times: dict[str, Times] = {}
        group.meet()
        for name, point in survey.points.items():
            calls = {name: partial(bench.launch, point)}
            times |= time_calls(group, calls, num_warmups=survey.num_warmups, num_repeats=survey.num_repeats)
        return Report(rank=group.rank, times=times)


class _Bench:
    def __init__(self, group: Group, world: abi.World, survey: Survey) -> None:
        self._group, self._world = group, world
        size_bytes = max(VEC_BYTES, *(point.size_bytes for point in survey.points.values()))
        self._src, self._dst = torch.randint(256, (2, size_bytes), dtype=torch.uint8, device=group.device)
        self._words = world.buffer + survey.buffer_bytes // 2  # Clear of the barrier's.
        self._next_turn = 1

    def launch(self, point: Point, stamps: int) -> None:
        args = abi.BenchArgs(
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
