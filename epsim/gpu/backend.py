"""Runs a job on this host's GPUs."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from epsim.errors import InputError, UnavailableError
from epsim.gpu import mps
from epsim.gpu.cache import OLDEST_ARCH, build
from epsim.gpu.environment import host_environment, passed_on, rank_environment
from epsim.gpu.launch import exclusive_turn, launch, unwinding_on_sigterm
from epsim.gpu.machine import Machine
from epsim.gpu.shape import Shape
from epsim.gpu.trial import Plan, Report, Trial, plan_path, refusal_path, report_path
from epsim.gpu.verdict import verdict
from epsim.job import AnyJob
from epsim.result import Finding, Result

# -P keeps the working directory, which may be anyone's, out of the ranks' import path.
RANK_COMMAND = (sys.executable, "-P", "-m", "epsim.gpu.rank")

_MAX_RANKS_PER_GPU = 16
_GIB = 2**30
_RANK_OVERHEAD_BYTES = 3 * _GIB // 2  # A CUDA context, the heap's rounding to 512 MiB, and the reference.
_START_TIMEOUT_S = 180.0
_TRIAL_TIMEOUT_S = 120.0


def run(job: AnyJob, machine: Machine) -> Result:
    """Checks and times the job's dispatch and combine. Raises `UnavailableError` if it cannot run here."""
    [result] = measure([_trial(job)], machine, env=job.stack.env)
    withheld = sorted(set(job.stack.env) - set(passed_on(job.stack.env)))
    if not withheld:
        return result
    note = Finding(
        id="gpu-env-withheld",
        severity="warning",
        message=f"The ranks ran without {', '.join(withheld)}. They get only NVSHMEM's tuning variables.",
    )
    return result.model_copy(update={"findings": (*result.findings, note)})


def measure(
    trials: Sequence[Trial],
    machine: Machine,
    *,
    env: Mapping[str, object] | None = None,
    command: Sequence[str] = RANK_COMMAND,
) -> list[Result]:
    """A result for each trial. Starting ranks takes seconds, so neighbours with one `ep` share a start."""
    for trial in trials:
        _check_routes(trial)
        _check_fit(trial.shape, machine)
    [library] = build(machine.arch)

    results: list[Result] = []
    with unwinding_on_sigterm(), exclusive_turn():
        while pending := trials[len(results) :]:
            ep = pending[0].shape.ep
            batch_size = next((i for i, trial in enumerate(pending) if trial.shape.ep != ep), len(pending))
            plan = Plan(
                library=library,
                gpus_of_ranks=machine.gpus_of_ranks(ep),
                max_sms=machine.num_sms // machine.ranks_per_gpu(ep),
                trials=list(pending[:batch_size]),
            )
            results += _carry_out(plan, machine, rank_environment(machine, env or {}), command)
    return results


def _carry_out(plan: Plan, machine: Machine, env: dict[str, str], command: Sequence[str]) -> list[Result]:
    """Results up to and including the trial, if any, that ended the ranks."""
    ep = len(plan.gpus_of_ranks)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="epsim-run-")))
        plan_path(folder).write_text(plan.model_dump_json())
        if machine.ranks_per_gpu(ep) > 1:
            env |= stack.enter_context(mps.private_daemon(host_environment(machine)))
        # Only a heap that cannot grow, which NVSHMEM_DISABLE_CUDA_VMM selects, needs its size in advance.
        env["NVSHMEM_SYMMETRIC_SIZE"] = str(max(trial.shape.buffer_bytes for trial in plan.trials) + 2**20)
        timeout_s = _START_TIMEOUT_S + _TRIAL_TIMEOUT_S * len(plan.trials)
        failure = launch([*command, str(folder)], num_ranks=ep, env=env, folder=folder, timeout_s=timeout_s)
        if failure and (reason := refusal_path(folder, failure.rank)).exists():
            raise UnavailableError(reason.read_text())

        results = []
        for trial_idx, trial in enumerate(plan.trials):
            paths = [report_path(folder, trial_idx, rank) for rank in range(ep)]
            reports = [Report.model_validate_json(path.read_text()) for path in paths if path.exists()]
            results.append(verdict(trial, machine, reports, failure))
            if results[-1].outcome in ("abort", "timeout"):
                break
        return results


def _trial(job: AnyJob) -> Trial:
    workload = job.workload
    if workload.mode != "low_latency":
        raise UnavailableError(
            f"The GPU kernels run mode 'low_latency', not {workload.mode!r}. The simulator needs no kernels."
        )
    if workload.dispatch_dtype not in ("bf16", "fp8"):
        raise UnavailableError(
            f"The GPU kernels dispatch 'bf16' or 'fp8', not {workload.dispatch_dtype!r}. "
            "Change workload.dispatch_dtype, or use the simulator."
        )
    shape = Shape(
        ep=workload.ep,
        max_tokens=max(workload.max_tokens, 1),
        hidden=workload.hidden,
        experts=workload.experts,
        topk=workload.topk,
        use_fp8=workload.dispatch_dtype == "fp8",
    )
    return Trial(shape=shape, topk_idx=job.routing.topk_idx.tolist(), seed=workload.seed)


def _check_routes(trial: Trial) -> None:
    """The kernels trust their routes, and would write outside their slots for these."""
    shape = trial.shape
    if len(trial.topk_idx) != shape.ep:
        raise InputError(f"There are routes for {len(trial.topk_idx)} ranks, but ep is {shape.ep}.")
    for rank, tokens in enumerate(trial.topk_idx):
        if len(tokens) > shape.max_tokens:
            raise UnavailableError(
                f"The GPU kernels need tokens ({len(tokens)}) to be at most max_tokens ({shape.max_tokens})."
            )
        for token, route in enumerate(tokens):
            chosen = [expert for expert in route if expert != -1]
            distinct = {expert for expert in chosen if 0 <= expert < shape.experts}
            if len(route) != shape.topk or len(distinct) != len(chosen):
                raise InputError(
                    f"Token {token} of rank {rank} is routed to {route}. A route has {shape.topk} entries, "
                    f"each -1 or a different expert below {shape.experts}."
                )


def _check_fit(shape: Shape, machine: Machine) -> None:
    shape.check()
    if int(machine.arch.removeprefix("sm_")) < OLDEST_ARCH:
        raise UnavailableError(
            f"The GPU kernels need sm_{OLDEST_ARCH} or later, and {machine.gpu_name} is {machine.arch}."
        )
    sharers = machine.ranks_per_gpu(shape.ep)
    if sharers > (limit := min(_MAX_RANKS_PER_GPU, machine.num_sms // 2)):
        raise UnavailableError(
            f"ep {shape.ep} would put {sharers} ranks on a GPU, and at most {limit} can share one. "
            f"Lower ep to {limit * machine.num_gpus} or less, or use the simulator."
        )
    rank_bytes = shape.buffer_bytes + shape.packed_bytes + _RANK_OVERHEAD_BYTES
    if sharers * rank_bytes > machine.memory_bytes:
        raise UnavailableError(
            f"The job needs {sharers} x {rank_bytes / _GIB:.1f} GiB on a GPU, and {machine.gpu_name} has "
            f"{machine.memory_bytes / _GIB:.1f} GiB. Lower tokens and max_tokens ({shape.max_tokens}), or ep."
        )
