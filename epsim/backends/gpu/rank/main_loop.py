"""A rank from start to end: carry out the plan in the run's folder, and leave a report of each trial."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from torch.distributed import FileStore, PrefixStore, Store, TCPStore

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.rank.process_group import ProcessGroup, StoppedError
from epsim.backends.gpu.rank.run_microbenchmarks import run_survey
from epsim.backends.gpu.rank.run_trial import run_trial
from epsim.backends.gpu.rank_messages import (
    MicrobenchmarkSet,
    RankReport,
    RunPlan,
    plan_path,
    refusal_path,
    report_path,
)

_MEETING_TIMEOUT = timedelta(minutes=5)
_CANCEL_TIMEOUT_S = 5
_LINGER_S = 1.0
_STOPPING = threading.Event()


def main(folder: Path) -> NoReturn:
    rank = int(os.environ["RANK"])
    plan = RunPlan.model_validate_json(plan_path(folder).read_text())
    status = 1
    try:
        store = _store(plan, folder)
        store.set_timeout(_MEETING_TIMEOUT)
        group = ProcessGroup(plan, store, rank=rank)
        threading.Thread(target=_stop_with_launcher, args=(group.cancel,), daemon=True).start()
        status = _carry_out(plan, group, partial(_publish, plan, store, folder))
    except UnavailableError as error:
        refusal_path(folder, rank).write_text(str(error))
    except torch.OutOfMemoryError as error:
        refusal_path(folder, rank).write_text(f"Too little GPU memory is free for this job. {error}")
    except Exception:
        traceback.print_exc()
    # An ordinary exit would run NVSHMEM's clean-up, which waits for ranks that may be gone.
    os._exit(status)


def _store(plan: RunPlan, folder: Path) -> Store:
    if not (launcher := plan.launcher):
        return FileStore(str(folder / "store"), len(plan.gpus_of_ranks))
    # A store that rank 0 serves ends with the run, so each run has a port of its own.
    port = launcher.port if launcher.has_store else launcher.port + plan.run_idx
    serves = launcher.rank == 0 and not launcher.has_store
    store = TCPStore(launcher.address, port, is_master=serves, timeout=_MEETING_TIMEOUT, wait_for_workers=False)
    return PrefixStore(f"epsim/{plan.run_idx}", store)


def _carry_out(plan: RunPlan, group: ProcessGroup, publish: Callable[[int, RankReport], None]) -> int:
    trial_idx = 0
    try:
        group.join()
        for trial_idx, trial in enumerate(plan.trials):
            publish(
                trial_idx, run_survey(group, trial) if isinstance(trial, MicrobenchmarkSet) else run_trial(group, trial)
            )
            torch.cuda.empty_cache()
    except StoppedError as error:
        if not _STOPPING.is_set():  # A cancelled wait is no finding.
            report = RankReport(rank=group.rank, stall=error.stall, stranded=group.stranded(), abort=error.abort)
            publish(trial_idx, report)
        time.sleep(_LINGER_S)  # The first exit stops all ranks, so let the others' deadlines pass too.
        return 1
    group.leave()
    return 0


def _publish(plan: RunPlan, store: Store, folder: Path, trial_idx: int, report: RankReport) -> None:
    """In a cohort each rank has a launcher and a folder of its own, and all get every report."""
    _write(report_path(folder, trial_idx, report.rank), report.model_dump_json().encode())
    if not plan.launcher:
        return
    keys = [f"report{trial_idx}/{rank}" for rank in range(plan.launcher.num_ranks)]
    store.set(keys[report.rank], report.model_dump_json())
    if report.stall or report.abort:
        time.sleep(_LINGER_S)  # The others may never report, so take only what comes.
    for rank, key in enumerate(keys):
        if not (report.stall or report.abort) or store.check([key]):
            _write(report_path(folder, trial_idx, rank), store.get(key))


def _write(path: Path, content: bytes) -> None:
    unfinished = path.with_suffix(".partial")
    unfinished.write_bytes(content)
    unfinished.replace(path)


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
