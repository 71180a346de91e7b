"""Runs trials on this machine's GPUs: checks them, builds what they need and starts the ranks."""

import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from operator import attrgetter
from pathlib import Path

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import build_trial
from epsim.backends.gpu.check_trial import check_architecture, check_own_kernels, check_ranks
from epsim.backends.gpu.gpu_job import GpuJob
from epsim.backends.gpu.launch import mps
from epsim.backends.gpu.launch.launcher_env import cpu_binding_warning
from epsim.backends.gpu.launch.rank_env import (
    allowed_variables,
    dropped_shell_variables_warning,
    host_environment,
    rank_environment,
)
from epsim.backends.gpu.launch.rank_processes import clean_up_on_sigterm, hold_gpu_lock, launch, temporary_run_folder
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.observed_result import Observation, observe_trial
from epsim.backends.gpu.rank_messages import (
    MicrobenchmarkSet,
    RankReport,
    RunPlan,
    Trial,
    bad_input_reason_path,
    plan_path,
    report_path,
    unavailable_reason_path,
)
from epsim.backends.gpu.toolchain import vendor_wheels
from epsim.backends.gpu.toolchain.compile_kernels import build, build_nic
from epsim.formats.result import Finding, Result
from epsim.libraries.gpu_backend_settings import Startup

# -P keeps the working directory, which may be anyone's, out of the ranks' import path.
RANK_COMMAND = (sys.executable, "-P", "-m", "epsim.backends.gpu.rank")

_INSIDE_RANK_VARIABLE = "EPSIM_RUN_FOLDER"
_START_TIMEOUT_S = 180.0
_DEADLINES_PER_TRIAL = 3
"""The ranks keep their own deadlines. This many of them is the parent's limit, for a rank that cannot."""
_MPS_CONNECTIONS = 64
"""The hardware queues that the ranks of a GPU share. MPS refuses 16 clients with 8 each."""
_RUN_COUNTER = itertools.count()


def run_all(gpu_jobs: Sequence[GpuJob], *, timed: bool = True) -> list[Observation]:
    """Checks and times each job's dispatch and combine. Raises `UnavailableError` if one cannot run here."""
    observations: list[Observation] = []

    def launch_settings(job: GpuJob) -> tuple[Machine, Startup, dict[str, str]]:
        return job.machine, build_trial.library_startup(job), build_trial.rank_variables(job)

    for (machine, startup, env), group in itertools.groupby(gpu_jobs, launch_settings):
        jobs = list(group)
        trials = [build_trial.build_trial(job, timed=timed) for job in jobs]
        for job, observation in zip(jobs, observe(trials, machine, startup=startup, env=env), strict=True):
            observations.append(observation.with_findings(_environment_warnings(job, env)))
    return observations


def measure(trials: Sequence[Trial | MicrobenchmarkSet], machine: Machine) -> list[Result]:
    return [observation.result for observation in observe(trials, machine)]


def observe(
    trials: Sequence[Trial | MicrobenchmarkSet],
    machine: Machine,
    *,
    startup: Startup | None = None,
    env: Mapping[str, object] | None = None,
    command: Sequence[str] | None = None,
) -> list[Observation]:
    """Runs the trials, and returns what each showed. By default they use the installed NVSHMEM, if there is one.

    Starting ranks takes seconds, so consecutive trials with the same `ep` share their processes. `env` holds the
    scenario's variables, and `command` starts one rank. Raises `UnavailableError` if a trial cannot run here, and
    `InputError` for bad routing or a bad adapter.
    """
    if _INSIDE_RANK_VARIABLE in os.environ:
        raise InputError('Importing the adapter starts a GPU run. Put that call under `if __name__ == "__main__":`.')
    for trial in trials:
        check_ranks(trial.ep, machine)
        if isinstance(trial, Trial) and trial.runs_own_kernels:
            check_own_kernels(trial, machine)
    startup = startup or Startup(nvshmem=machine.nvshmem)
    library, nic_library = _build_libraries(trials, machine, startup)

    observations: list[Observation] = []
    # The tasks of a torchrun or Slurm job take no lock: they must all run at once, and have been given the GPUs.
    with clean_up_on_sigterm(), nullcontext() if machine.launcher else hold_gpu_lock():
        while pending := trials[len(observations) :]:
            ep, same_ep_trials = next(itertools.groupby(pending, attrgetter("ep")))
            plan = RunPlan(
                trials=list(same_ep_trials),
                gpu_by_rank=machine.gpu_by_rank(ep),
                ranks_per_gpu=machine.ranks_per_gpu(ep),
                max_sms=machine.sms_per_rank(ep),
                startup=startup,
                library=library,
                nic_library=nic_library,
                launcher=machine.launcher,
                run_idx=next(_RUN_COUNTER),
            )
            observations += _run_plan(
                plan, machine, _plan_environment(plan, machine, env or {}), command or RANK_COMMAND
            )
    return observations


def _build_libraries(
    trials: Sequence[Trial | MicrobenchmarkSet], machine: Machine, startup: Startup
) -> tuple[Path | None, Path | None]:
    """Returns epsim's kernels and the software NIC. Neither is built, and no compiler is needed, unless it is used."""
    uses_own_kernels = any(not isinstance(trial, Trial) or trial.runs_own_kernels for trial in trials)
    if uses_own_kernels:
        check_architecture(machine)
    with_nic = [trial for trial in trials if isinstance(trial, Trial) and trial.nic]
    attaches_to_nvshmem = not all(trial.runs_own_kernels for trial in with_nic)
    needs_nvshmem = startup.nvshmem and (uses_own_kernels or attaches_to_nvshmem)
    nvshmem = vendor_wheels.find("nvshmem", startup.nvshmem or "") if needs_nvshmem else None
    return (
        build(machine.arch, nvshmem, portable=startup.portable) if uses_own_kernels else None,
        build_nic(nvshmem if attaches_to_nvshmem else None) if with_nic else None,
    )


def _plan_environment(plan: RunPlan, machine: Machine, scenario_env: Mapping[str, object]) -> dict[str, str]:
    trials = [trial for trial in plan.trials if isinstance(trial, Trial)]
    uses_real_nics = any(trial.has_remote_peers and not trial.nic for trial in trials)
    env = rank_environment(machine, scenario_env, has_remote_peers=uses_real_nics or machine.num_hosts > 1)
    if plan.library:
        # Only a heap that cannot grow, which NVSHMEM_DISABLE_CUDA_VMM selects, needs its size in advance.
        env["NVSHMEM_SYMMETRIC_SIZE"] = str(max(trial.buffer_bytes or 0 for trial in plan.trials) + 2**20)
    if plan.nic_library:
        # An MPS client has two hardware queues by default, and the NIC's copies must not wait in a kernel's.
        env["CUDA_DEVICE_MAX_CONNECTIONS"] = str(min(8, _MPS_CONNECTIONS // plan.ranks_per_gpu))
    return env


def _run_plan(plan: RunPlan, machine: Machine, env: dict[str, str], command: Sequence[str]) -> list[Observation]:
    """Starts the ranks once, and returns the observations up to and including the trial, if any, that stopped them."""
    ep = len(plan.gpu_by_rank)
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_run_folder())
        plan_path(folder).write_text(plan.model_dump_json())
        env[_INSIDE_RANK_VARIABLE] = str(folder)
        if plan.ranks_per_gpu > 1 and not machine.launcher:
            # An MPS daemon renumbers the GPUs for its clients, so indices would be applied twice and UUIDs are not.
            visible = {"CUDA_VISIBLE_DEVICES": ",".join(machine.gpu_uuids)} if machine.gpu_uuids else {}
            env |= visible | stack.enter_context(mps.private_daemon(host_environment() | visible))
        timeout_s = _START_TIMEOUT_S + _DEADLINES_PER_TRIAL * sum(trial.deadline_s for trial in plan.trials)
        ranks = [machine.launcher.rank] if machine.launcher else range(ep)
        failure = launch([*command, str(folder)], ranks=ranks, env=env, folder=folder, timeout_s=timeout_s)
        for reason_path, error in ((bad_input_reason_path, InputError), (unavailable_reason_path, UnavailableError)):
            for rank in ranks:
                if (reason := reason_path(folder, rank)).exists():
                    raise error(reason.read_text())

        observations = []
        for trial_idx, trial in enumerate(plan.trials):
            paths = [report_path(folder, trial_idx, rank) for rank in range(ep)]
            reports = [RankReport.model_validate_json(path.read_text()) for path in paths if path.exists()]
            observations.append(observe_trial(trial, machine, reports, failure))
            if len(reports) < ep or any(report.is_last for report in reports):
                break
        return observations


def _environment_warnings(gpu_job: GpuJob, env: Mapping[str, str]) -> list[Finding]:
    stated = gpu_job.job.stated.stack.env
    withheld = ", ".join(sorted(set(stated) - set(allowed_variables(env))))
    messages = {
        "gpu-env-withheld": withheld
        and f"The ranks ran without {withheld}. They get only the tuning variables of NVSHMEM and NCCL.",
        "gpu-shell-env-dropped": dropped_shell_variables_warning(env),
        "gpu-one-cpu": cpu_binding_warning(),
    }
    return [Finding(id=name, severity="warning", message=message) for name, message in messages.items() if message]
