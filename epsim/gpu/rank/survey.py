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
        self._ball = world.buffer + survey.buffer_bytes // 2
        self._next_turn = 1

    def launch(self, point: Point, stamps: int) -> None:
        first_turn = self._next_turn
        self._next_turn += point.num_turns
        if self._group.rank >= point.num_ranks:
            return
        if point.kind == "signal":
            self._group.launch(
                "ping_pong", abi.PingPongArgs(self._world, stamps, self._ball, first_turn, point.num_turns)
            )
            return
        src = None if point.kind == "write" else self._src.data_ptr()
        args = abi.StreamArgs(
            self._world, stamps, src, self._dst.data_ptr(), point.size_bytes // VEC_BYTES, point.kind == "read"
        )
        args.world.num_sms = point.num_sms
        self._group.launch("stream_bytes", args)
