"""What a rank process keeps from one trial to the next."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist

from epsim.backends.gpu.rank import rank_store
from epsim.backends.gpu.rank.gpu_stream import GpuStream
from epsim.backends.gpu.rank.watchdog import RankWatchdog
from epsim.backends.gpu.rank_messages import RunPlan


@dataclass(eq=False)
class RankState:
    plan: RunPlan
    folder: Path
    store: rank_store.RankStore
    watchdog: RankWatchdog
    stream: GpuStream

    @property
    def max_sms(self) -> int:
        return min(self.plan.max_sms, self.stream.num_sms)

    @cached_property
    def gloo_group(self) -> torch.distributed.ProcessGroup:
        store = rank_store.connect(self.plan, self.folder, "gloo")
        dist.init_process_group("gloo", store=store, rank=self.store.rank, world_size=self.store.num_ranks)
        return dist.group.WORLD
