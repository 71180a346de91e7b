"""Refuses a trial that the kernels or this machine cannot run, before any rank starts."""

from epsim._util.errors import InputError, UnavailableError
from epsim._util.units_and_rounding import GIB
from epsim.backends.gpu.buffer_layout_and_limits import NormalLayout
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import Trial
from epsim.backends.gpu.toolchain.compile_kernels import OLDEST_ARCH

_MAX_RANKS_PER_GPU = 16
# This covers a CUDA context, the heap's rounding to 512 MiB, and the torch reference.
_RANK_OVERHEAD_BYTES = 3 * GIB // 2


def check_architecture(machine: Machine) -> None:
    """Checks that epsim's own kernels compile for this machine's GPUs."""
    if machine.sm_version < OLDEST_ARCH:
        raise UnavailableError(
            f"The GPU kernels need sm_{OLDEST_ARCH} or later, and {machine.gpu_name} is {machine.arch}."
        )


def check_ranks(ep: int, machine: Machine) -> None:
    """Checks that this machine's GPUs can run `ep` ranks."""
    if machine.launcher and machine.launcher.num_ranks != ep:
        raise InputError(f"workload.ep = {ep}, but {machine.launcher.num_ranks} tasks were started; make them equal")
    ranks_on_gpu = machine.ranks_per_gpu(ep)
    if ranks_on_gpu > (limit := min(_MAX_RANKS_PER_GPU, machine.num_sms // 2)):
        raise UnavailableError(
            f"ep {ep} would put {ranks_on_gpu} ranks on one GPU, and at most {limit} can share one. "
            f"Lower ep to {limit * machine.num_gpus} or less, or use the simulator."
        )


def check_own_kernels(trial: Trial, machine: Machine) -> None:
    """Checks that epsim's kernels support the trial, and that it fits the GPU's SMs and memory."""
    _check_routing(trial)
    layout = trial.layout
    layout.check()
    num_sms = 2 * layout.num_channels if isinstance(layout, NormalLayout) else 1
    if num_sms > (share := machine.sms_per_rank(layout.ep)):
        raise UnavailableError(f"The job needs {num_sms} SMs per rank, and each of {layout.ep} ranks has {share}.")
    ranks_on_gpu = machine.ranks_per_gpu(layout.ep)
    rank_bytes = layout.buffer_bytes + layout.output_bytes + _RANK_OVERHEAD_BYTES
    if ranks_on_gpu * rank_bytes > machine.memory_bytes:
        raise UnavailableError(
            f"The job needs {ranks_on_gpu} x {rank_bytes / GIB:.1f} GiB on one GPU, and {machine.gpu_name} has "
            f"{machine.memory_bytes / GIB:.1f} GiB. Lower tokens and max_tokens ({layout.max_tokens}), or ep."
        )


def _check_routing(trial: Trial) -> None:
    """Refuses routing that would make the kernels write outside their slots, since they do not check it."""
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
