"""A rank from start to end: carry out the plan in the run's folder, and leave a report of each trial."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
from torch.distributed import FileStore

from epsim.errors import UnavailableError
from epsim.gpu.rank.exchange import run_trial
from epsim.gpu.rank.group import Group, StalledError
from epsim.gpu.trial import Plan, Report, plan_path, refusal_path, report_path

_MEETING_TIMEOUT = timedelta(minutes=5)
_CANCEL_TIMEOUT_S = 5
_LINGER_S = 1.0
_STOPPING = threading.Event()


def main(folder: Path) -> NoReturn:
    rank, num_ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    plan = Plan.model_validate_json(plan_path(folder).read_text())
    store = FileStore(str(folder / "store"), num_ranks)
    store.set_timeout(_MEETING_TIMEOUT)
    status = 1
    try:
        group = Group(plan, store, rank=rank, num_ranks=num_ranks)
        threading.Thread(target=_stop_with_launcher, args=(group.cancel,), daemon=True).start()
        status = _carry_out(plan, group, folder)
    except UnavailableError as error:
        refusal_path(folder, rank).write_text(str(error))
    except torch.OutOfMemoryError as error:
        refusal_path(folder, rank).write_text(f"Too little GPU memory is free for this job. {error}")
    except Exception:
        traceback.print_exc()
    # An ordinary exit would run NVSHMEM's clean-up, which waits for ranks that may be gone.
    os._exit(status)


def _carry_out(plan: Plan, group: Group, folder: Path) -> int:
    group.join()
    for trial_idx, trial in enumerate(plan.trials):
        path = report_path(folder, trial_idx, group.rank)
        try:
            _write(path, run_trial(group, trial))
        except StalledError as error:
            if not _STOPPING.is_set():  # A cancelled wait is no finding.
                _write(path, Report(rank=group.rank, num_sms=group.num_sms, stall=error.stall))
            time.sleep(_LINGER_S)  # The first exit stops all ranks, so let the others' deadlines pass too.
            return 1
        torch.cuda.empty_cache()
    group.leave()
    return 0


def _write(path: Path, report: Report) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(report.model_dump_json())
    partial.replace(path)


def _stop_with_launcher(cancel: Callable[[], None]) -> None:
    """Lets the kernels end first: an MPS client that dies in mid-kernel can take the server down."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    _STOPPING.set()
    signal.alarm(_CANCEL_TIMEOUT_S)
    try:
        cancel()
    finally:
        os._exit(1)
