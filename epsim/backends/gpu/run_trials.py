"""Runs trials of dispatch and combine on this machine's GPUs: checks them, builds the kernels and starts the ranks."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from operator import attrgetter

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import build_trial
from epsim.backends.gpu.buffer_layout import NormalLayout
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
from epsim.backends.gpu.toolchain.compile_kernels import OLDEST_ARCH, build
from epsim.formats.result import Finding, Result
from epsim.job.job import AnyJob
from epsim.libraries.gpu_backend_settings import Startup

# -P keeps the working directory, which may be anyone's, out of the ranks' import path.
RANK_COMMAND = (sys.executable, "-P", "-m", "epsim.backends.gpu.rank")

_MAX_RANKS_PER_GPU = 8
_GIB = 2**30
# This covers a CUDA context, the heap's rounding to 512 MiB, and the torch reference.
_RANK_OVERHEAD_BYTES = 3 * _GIB // 2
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
        _check_ranks(trial.ep, machine)
        if isinstance(trial, Trial):
            _check_routing(trial)
            _check_resources(trial, machine)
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


def _check_routing(trial: Trial) -> None:
    """Refuses routing that would make the kernels write outside their slots, since they do not check it."""
    layout = trial.layout
    if len(trial.topk_idx) != layout.ep:
        raise InputError(f"There are routes for {len(trial.topk_idx)} ranks, but ep is {layout.ep}.")
    for rank, tokens in enumerate(trial.topk_idx):
        if len(tokens) > layout.max_tokens:
            raise UnavailableError(
                f"The GPU kernels need tokens ({len(tokens)}) to be at most max_tokens ({layout.max_tokens})."
            )
        for token, route in enumerate(tokens):
            chosen = [expert for expert in route if expert != -1]
            distinct = {expert for expert in chosen if 0 <= expert < layout.experts}
            if len(route) != layout.topk or len(distinct) != len(chosen):
                raise InputError(
                    f"Token {token} of rank {rank} is routed to {route}. A route has {layout.topk} entries, "
                    f"each -1 or a different expert below {layout.experts}."
                )


def _check_ranks(ep: int, machine: Machine) -> None:
    """Checks that this machine's GPUs can run `ep` ranks."""
    if int(machine.arch.removeprefix("sm_")) < OLDEST_ARCH:
        raise UnavailableError(
            f"The GPU kernels need sm_{OLDEST_ARCH} or later, and {machine.gpu_name} is {machine.arch}."
        )
    if machine.launcher and machine.launcher.num_ranks != ep:
        raise InputError(f"workload.ep = {ep}, but {machine.launcher.num_ranks} tasks were started; make them equal")
    ranks_on_gpu = machine.ranks_per_gpu(ep)
    if ranks_on_gpu > (limit := min(_MAX_RANKS_PER_GPU, machine.num_sms // 2)):
        raise UnavailableError(
            f"ep {ep} would put {ranks_on_gpu} ranks on one GPU, and at most {limit} can share one. "
            f"Lower ep to {limit * machine.num_gpus} or less, or use the simulator."
        )


def _check_resources(trial: Trial, machine: Machine) -> None:
    """Checks that the kernels support the trial's sizes, and that it fits the GPU's SMs and memory."""
    layout, nic = trial.layout, trial.nic
    layout.check()
    num_sms = (2 * layout.num_channels if isinstance(layout, NormalLayout) else 1) + (nic.num_sms if nic else 0)
    if num_sms > (share := machine.sms_per_rank(layout.ep)):
        raise UnavailableError(f"The job needs {num_sms} SMs per rank, and each of {layout.ep} ranks has {share}.")
    if nic and nic.qps_per_peer * layout.ep > nic.num_sms * build_trial.THREADS_PER_SM:
        raise UnavailableError(f"A software NIC serves at most {build_trial.THREADS_PER_SM} QPs per SM.")
    ranks_on_gpu = machine.ranks_per_gpu(layout.ep)
    rank_bytes = layout.buffer_bytes + layout.output_bytes + _RANK_OVERHEAD_BYTES
    if ranks_on_gpu * rank_bytes > machine.memory_bytes:
        raise UnavailableError(
            f"The job needs {ranks_on_gpu} x {rank_bytes / _GIB:.1f} GiB on one GPU, and {machine.gpu_name} has "
            f"{machine.memory_bytes / _GIB:.1f} GiB. Lower tokens and max_tokens ({layout.max_tokens}), or ep."
        )
