"""Runs trials of dispatch and combine on this machine's GPUs: checks them, builds the kernels and starts the ranks."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from operator import attrgetter

from epsim._util.errors import UnavailableError
from epsim.backends.gpu import build_trial
from epsim.backends.gpu.check_trial import check_ranks, check_resources, check_routing
from epsim.backends.gpu.launch import mps
from epsim.backends.gpu.launch.rank_env import allowed_variables, host_environment, rank_environment
from epsim.backends.gpu.launch.rank_processes import exit_on_sigterm, hold_gpu_lock, launch, temporary_run_folder
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.observed_result import trial_result
from epsim.backends.gpu.rank_messages import (
    MicrobenchmarkSet,
    RankReport,
    RunPlan,
    Trial,
    plan_path,
    report_path,
    unavailable_reason_path,
)
from epsim.backends.gpu.toolchain import vendor_wheels
from epsim.backends.gpu.toolchain.compile_kernels import build
from epsim.formats.result import Finding, Result
from epsim.job.job import AnyJob
from epsim.libraries.gpu_backend_settings import Startup

# -P keeps the working directory, which may be anyone's, out of the ranks' import path.
RANK_COMMAND = (sys.executable, "-P", "-m", "epsim.backends.gpu.rank")

_START_TIMEOUT_S = 180.0
_TRIAL_TIMEOUT_S = 120.0
_RUN_COUNTER = itertools.count()


def run(job: AnyJob, machine: Machine) -> Result:
    """Checks and times the job's dispatch and combine. Raises `UnavailableError` if it cannot run here."""
    env = dict(job.stack.env) | build_trial.nvshmem_settings(job, machine)
    [result] = measure(
        [build_trial.build_trial(job, machine)], machine, startup=build_trial.library_startup(job), env=env
    )
    withheld = sorted(set(job.stated.stack.env) - set(allowed_variables(env)))
    if not withheld:
        return result
    warning = Finding(
        id="gpu-env-withheld",
        severity="warning",
        message=f"The ranks ran without {', '.join(withheld)}. They get only NVSHMEM's tuning variables.",
    )
    return result.model_copy(update={"findings": (*result.findings, warning)})


def measure(
    trials: Sequence[Trial | MicrobenchmarkSet],
    machine: Machine,
    *,
    startup: Startup | None = None,
    env: Mapping[str, object] | None = None,
    command: Sequence[str] = RANK_COMMAND,
) -> list[Result]:
    """Runs the trials, and returns a result for each. By default they use the installed NVSHMEM, if there is one.

    Starting ranks takes seconds, so consecutive trials with the same `ep` share their processes. `env` holds the
    scenario's variables, and `command` starts one rank. Raises `UnavailableError` if a trial cannot run here, and
    `InputError` for bad routing.
    """
    for trial in trials:
        check_ranks(trial.ep, machine)
        if isinstance(trial, Trial):
            check_routing(trial)
            check_resources(trial, machine)
    startup = startup or Startup(nvshmem=machine.nvshmem)
    nvshmem = vendor_wheels.find("nvshmem", startup.nvshmem) if startup.nvshmem else None
    library = build(machine.arch, nvshmem, portable=startup.portable)

    results: list[Result] = []
    # The tasks of a torchrun or Slurm job take no lock: they must all run at once, and have been given the GPUs.
    with exit_on_sigterm(), nullcontext() if machine.launcher else hold_gpu_lock():
        while pending := trials[len(results) :]:
            ep, same_ep_trials = next(itertools.groupby(pending, attrgetter("ep")))
            plan = RunPlan(
                library=library,
                startup=startup,
                gpu_by_rank=machine.gpu_by_rank(ep),
                max_sms=machine.sms_per_rank(ep),
                trials=list(same_ep_trials),
                launcher=machine.launcher,
                run_idx=next(_RUN_COUNTER),
            )
            results += _run_plan(plan, machine, rank_environment(machine, env or {}), command)
    return results


def _run_plan(plan: RunPlan, machine: Machine, env: dict[str, str], command: Sequence[str]) -> list[Result]:
    """Starts the ranks once, and returns the results up to and including the trial, if any, that stopped them."""
    ep = len(plan.gpu_by_rank)
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_run_folder())
        plan_path(folder).write_text(plan.model_dump_json())
        if machine.ranks_per_gpu(ep) > 1 and not machine.launcher:
            env |= stack.enter_context(mps.private_daemon(host_environment(machine)))
        # Only a heap that cannot grow, which NVSHMEM_DISABLE_CUDA_VMM selects, needs its size in advance.
        env["NVSHMEM_SYMMETRIC_SIZE"] = str(max(trial.buffer_bytes for trial in plan.trials) + 2**20)
        timeout_s = _START_TIMEOUT_S + _TRIAL_TIMEOUT_S * len(plan.trials)
        ranks = [machine.launcher.rank] if machine.launcher else range(ep)
        failure = launch([*command, str(folder)], ranks=ranks, env=env, folder=folder, timeout_s=timeout_s)
        if failure and (reason := unavailable_reason_path(folder, failure.rank)).exists():
            raise UnavailableError(reason.read_text())

        results = []
        for trial_idx, trial in enumerate(plan.trials):
            paths = [report_path(folder, trial_idx, rank) for rank in range(ep)]
            reports = [RankReport.model_validate_json(path.read_text()) for path in paths if path.exists()]
            results.append(trial_result(trial, plan.startup, machine, reports, failure))
            if results[-1].outcome in ("abort", "timeout"):
                break
        return results
