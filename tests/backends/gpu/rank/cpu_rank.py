"""A rank process that runs the real harness on the CPU. Its argument is the run's folder."""

import sys
import time
from pathlib import Path

import torch

from epsim.backends.gpu.rank import main_loop, watchdog
from epsim.backends.gpu.rank_messages import RunPlan, plan_path


class CpuStream:
    device, num_sms, handle = torch.device("cpu"), 132, 0

    def __init__(self, _gpu_idx=0):
        pass

    def synchronize(self):
        pass

    def hold(self, time_s):
        time.sleep(time_s)

    def time_us(self, queue_work):
        start_s = time.perf_counter()
        queue_work()
        return 1e6 * (time.perf_counter() - start_s)


if __name__ == "__main__":
    watchdog.WAIT_FOR_PEERS_S = 0.3
    folder = Path(sys.argv[1])
    main_loop.main(folder, RunPlan.model_validate_json(plan_path(folder).read_text()), CpuStream)
