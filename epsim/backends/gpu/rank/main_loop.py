"""The main loop of a rank: it runs the plan in the run's folder, and writes a report for each trial."""

import os
import traceback
from pathlib import Path
from typing import NoReturn

import torch

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu.rank import rank_store
from epsim.backends.gpu.rank.gpu_stream import GpuStream
from epsim.backends.gpu.rank.own_kernels.process_group import TrialStoppedError
from epsim.backends.gpu.rank.own_kernels.run_microbenchmarks import run_microbenchmarks
from epsim.backends.gpu.rank.rank_state import RankState
from epsim.backends.gpu.rank.run_trial import TrialRunner
from epsim.backends.gpu.rank.watchdog import WAIT_FOR_PEERS_S, RankWatchdog
from epsim.backends.gpu.rank_messages import (
    MicrobenchmarkSet,
    RunPlan,
    Trial,
    bad_input_reason_path,
    unavailable_reason_path,
)

_MAX_EXCEPTION_LINES = 4


def main(folder: Path, plan: RunPlan, open_stream: type[GpuStream] = GpuStream) -> NoReturn:
    """Runs the rank that RANK names, and exits with status 0 unless a trial left the ranks stuck."""
    rank = int(os.environ["RANK"])
    try:
        connection = rank_store.connect(plan, folder, "harness", may_serve=True)
        store = rank_store.RankStore(connection, rank=rank, num_ranks=len(plan.gpu_by_rank))
        watchdog = RankWatchdog(folder, store, shares_reports=plan.launcher is not None)
        state = RankState(plan, folder, store, watchdog, open_stream(plan.gpu_by_rank[rank]))
        for trial_idx, trial in enumerate(plan.trials):
            watchdog.start_trial(trial_idx, deadline_s=trial.deadline_s)
            _run_or_exit(state, trial)
            watchdog.publish()
            watchdog.barrier()  # No rank's failure in the next trial may stop another before it has reported this one.
            if watchdog.observed.get("is_last"):
                break
            torch.cuda.empty_cache()
        store.wait_for_clients()
        os._exit(0)  # An ordinary exit would run the libraries' clean-up, which waits for ranks that may be gone.
    except InputError as error:
        bad_input_reason_path(folder, rank).write_text(str(error))
    except UnavailableError as error:
        unavailable_reason_path(folder, rank).write_text(str(error))
    except torch.OutOfMemoryError as error:
        unavailable_reason_path(folder, rank).write_text(f"Too little GPU memory is free for this job. {error}")
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _run_or_exit(state: RankState, trial: Trial | MicrobenchmarkSet) -> None:
    """Runs a trial. If it fails in a way that leaves the ranks unfit for another, this reports and exits."""
    runner = TrialRunner(state, trial) if isinstance(trial, Trial) else None
    try:
        if isinstance(trial, MicrobenchmarkSet):
            run_microbenchmarks(state, trial)
        elif runner:
            runner.run()
        return
    except (InputError, UnavailableError, torch.OutOfMemoryError):
        raise
    except TrialStoppedError as error:
        state.watchdog.record_failure(stall=error.stall, abort=error.abort)
    except Exception as error:
        state.watchdog.record_failure(exception=_describe(error))
        if runner and _recover(state, runner, error):
            return
    state.watchdog.report_and_exit("failed")


def _describe(error: Exception) -> list[str]:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    return [f"{Path(frame.filename).name}, line {frame.lineno}: {frame.line}", *lines[:_MAX_EXCEPTION_LINES]]


def _recover(state: RankState, runner: TrialRunner, error: Exception) -> bool:
    """Closes the adapter and returns True if all ranks raised the same error, as a check of the arguments does.

    That saves starting the ranks again. A CUDA error is not recovered from, because it can outlast its call.
    """
    if "CUDA" in str(error) or runner.trial.runs_own_kernels:
        return False
    errors = state.store.gather("error", repr(error).encode(), timeout_s=WAIT_FOR_PEERS_S)
    if len(errors) < state.store.num_ranks or len(set(errors.values())) > 1:
        return False
    try:
        runner.close()
    except Exception:
        return False
    return True
