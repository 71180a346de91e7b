"""The main loop of a rank: it runs the plan in the run's folder, and writes a report for each trial."""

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
from epsim.backends.gpu.rank.process_group import ProcessGroup, TrialStoppedError
from epsim.backends.gpu.rank.run_microbenchmarks import run_microbenchmarks
from epsim.backends.gpu.rank.run_trial import run_trial
from epsim.backends.gpu.rank_messages import (
    MicrobenchmarkSet,
    RankReport,
    RunPlan,
    plan_path,
    report_path,
    unavailable_reason_path,
)

_STORE_TIMEOUT = timedelta(minutes=5)
_CANCEL_TIMEOUT_S = 5
_WAIT_FOR_PEERS_S = 1.0
"""How long a rank that stopped waits for the other ranks to time out and report."""
_STOPPING = threading.Event()


def main(folder: Path) -> NoReturn:
    """Runs the rank that RANK names, and exits with status 0 only if every trial ran to its end."""
    rank = int(os.environ["RANK"])
    plan = RunPlan.model_validate_json(plan_path(folder).read_text())
    status = 1
    try:
        store = _connect_store(plan, folder)
        store.set_timeout(_STORE_TIMEOUT)
        group = ProcessGroup(plan, store, rank=rank)
        threading.Thread(target=_exit_when_stdin_closes, args=(group.cancel,), daemon=True).start()
        status = _run_trials(plan, group, partial(_publish_report, plan, store, folder))
    except UnavailableError as error:
        unavailable_reason_path(folder, rank).write_text(str(error))
    except torch.OutOfMemoryError as error:
        unavailable_reason_path(folder, rank).write_text(f"Too little GPU memory is free for this job. {error}")
    except Exception:
        traceback.print_exc()
    # An ordinary exit would run NVSHMEM's clean-up, which waits for ranks that may be gone.
    os._exit(status)


def _connect_store(plan: RunPlan, folder: Path) -> Store:
    """Connects to the key-value store through which the ranks synchronize on the host."""
    if not (launcher := plan.launcher):
        return FileStore(str(folder / "store"), len(plan.gpu_by_rank))
    # A store that rank 0 serves ends with the run, so each run needs its own port.
    port = launcher.port if launcher.has_store else launcher.port + plan.run_idx
    is_server = launcher.rank == 0 and not launcher.has_store
    store = TCPStore(launcher.address, port, is_master=is_server, timeout=_STORE_TIMEOUT, wait_for_workers=False)
    return PrefixStore(f"epsim/{plan.run_idx}", store)


def _run_trials(plan: RunPlan, group: ProcessGroup, publish: Callable[[int, RankReport], None]) -> int:
    """Runs the trials until one stalls or aborts, and returns the exit status."""
    trial_idx = 0
    try:
        group.initialize()
        for trial_idx, trial in enumerate(plan.trials):
            if isinstance(trial, MicrobenchmarkSet):
                publish(trial_idx, run_microbenchmarks(group, trial))
            else:
                publish(trial_idx, run_trial(group, trial))
            torch.cuda.empty_cache()
    except TrialStoppedError as error:
        if not _STOPPING.is_set():  # A wait that the parent cancelled is not a finding.
            report = RankReport(rank=group.rank, stall=error.stall, stranded=group.unrung_qps(), abort=error.abort)
            publish(trial_idx, report)
        time.sleep(_WAIT_FOR_PEERS_S)  # The first exit stops all ranks, so let the others reach their deadlines.
        return 1
    group.shutdown()
    return 0


def _publish_report(plan: RunPlan, store: Store, folder: Path, trial_idx: int, report: RankReport) -> None:
    """Writes a report.

    Under torchrun or Slurm, each rank has its own parent process and folder, so the ranks also exchange their reports
    through the store.
    """
    _write_atomically(report_path(folder, trial_idx, report.rank), report.model_dump_json().encode())
    if not plan.launcher:
        return
    keys = [f"report{trial_idx}/{rank}" for rank in range(plan.launcher.num_ranks)]
    store.set(keys[report.rank], report.model_dump_json())
    if report.stall or report.abort:
        time.sleep(_WAIT_FOR_PEERS_S)  # The others may never report, so take only the reports that arrive.
    for rank, key in enumerate(keys):
        if not (report.stall or report.abort) or store.check([key]):
            _write_atomically(report_path(folder, trial_idx, rank), store.get(key))


def _write_atomically(path: Path, content: bytes) -> None:
    temporary = path.with_suffix(".partial")
    temporary.write_bytes(content)
    temporary.replace(path)


def _exit_when_stdin_closes(cancel: Callable[[], None]) -> None:
    """Exits once the parent closes standard input.

    It lets the kernels end first, because an MPS client that dies during a kernel can take the server down.
    """
    while os.read(sys.stdin.fileno(), 1):
        pass
    _STOPPING.set()
    signal.alarm(_CANCEL_TIMEOUT_S)
    try:
        cancel()
    finally:
        os._exit(1)
