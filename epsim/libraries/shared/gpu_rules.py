"""Rules about the GPU's architecture, SMs and memory that several libraries share."""

from collections.abc import Callable
from typing import Any

from packaging.version import Version

from epsim._util.units_and_rounding import GIB
from epsim.job.job import AnyJob
from epsim.libraries.rule import JobT, Printer, Rules, shared_rules, verbatim

_MULTI_RANK_NCCL = Version("2.30")
_MULTI_RANK_LINE = "Multiple Ranks are using the same GPU/Partition. ..."

_shared = shared_rules()


@_shared.add("too-many-sms", verbatim, "", fix="Lower num_sms.")
def check_num_sms_fits_gpu(job: AnyJob) -> str | None:
    """`num_sms` is at most the number of SMs that a rank has."""
    requested, available = job.options.num_sms, job.topology.num_sms
    return f"num_sms is {requested}, and a rank has {available} SMs" if requested > available else None


@_shared.add(
    "needs-sm90",
    verbatim,
    "requires .target sm_90 or higher",
    fix="Use nccl. On one NVLink node, normal mode of deepep-v1 1.2.1 also runs if built with DISABLE_SM90_FEATURES=1.",
)
def check_gpu_has_sm90(job: AnyJob) -> str | None:
    """The GPU is Hopper or later."""
    gpu = job.topology.gpu
    if gpu.sm_version >= 90:
        return None
    return f"the kernels use TMA and other sm_90 instructions, and the {gpu.name} is sm_{gpu.sm_version}"


@_shared.add(
    "untested-gpu",
    verbatim,
    "",
    fix="Try the job on one node before you rely on it. nccl and nccl-agrs run on this GPU.",
    source="a limit of what is known, not a check of the library",
    severity="warning",
)
def check_gpu_is_for_data_centres(job: AnyJob) -> str | None:
    """The GPU is not of the sm_120 family, which has less shared memory and no NVLink."""
    gpu = job.topology.gpu
    return f"it is not known whether {job.stack.library} runs on the {gpu.name}" if gpu.sm_version >= 120 else None


@_shared.add(
    "nccl-duplicate-gpu",
    lambda job, _: _MULTI_RANK_LINE if job.stack.nccl >= _MULTI_RANK_NCCL else "Duplicate GPU detected : ...",
    "",
    fix="Give each rank its own GPU. From NCCL 2.30 on, the experimental NCCL_MULTI_RANK_GPU_ENABLE=1 allows sharing.",
    source="NCCL 2.29.7 and 2.30.7, src/init.cc",
)
def check_nccl_ranks_have_own_gpus(job: AnyJob) -> str | None:
    """No two ranks share a GPU, unless NCCL is 2.30 or later and `NCCL_MULTI_RANK_GPU_ENABLE` is set."""
    is_enabled = job.stack.nccl >= _MULTI_RANK_NCCL and job.stack.env_flag("NCCL_MULTI_RANK_GPU_ENABLE")
    if is_enabled or job.may_share_gpu or not job.topology.ranks_share_gpu:
        return None
    return f"ranks 0 and 1 share a GPU, which NCCL {job.stack.nccl} refuses"


def mean_received_tokens(job: AnyJob) -> int:
    """Returns the tokens that a rank receives under an even load, counting each once per rank and not per expert."""
    shape = job.workload
    return round(shape.ep * shape.tokens * (1 - (1 - 1 / shape.ep) ** shape.topk))


def available_bytes(job: AnyJob) -> float:
    """Returns a rank's share of `cluster.free_memory_gib`, or else of the GPU's whole memory."""
    free_gib = job.topology.hosts.free_memory_gib
    return (job.topology.gpu.memory_gib if free_gib is None else free_gib) * GIB / job.topology.ranks_per_gpu


def torch_out_of_memory(job: AnyJob, text: str) -> str:
    """The `Printer` for a tensor that PyTorch cannot allocate."""
    return f"torch.OutOfMemoryError: {'HIP' if job.topology.gpu.vendor == 'amd' else 'CUDA'} {text}"


def add_memory_rule(
    rules: Rules[JobT],
    printer: Printer,
    buffer_bytes: Callable[[JobT], int],
    expert_rows: Callable[[JobT], int],
    *,
    inferred: bool = False,
) -> None:
    """Adds the rule that a library's buffers and tensors fit in the free GPU memory.

    `printer` gives the line for buffers that do not fit. If they do, it is PyTorch that fails to allocate a tensor.
    `expert_rows` gives the rows of combine's input that lie outside the library's buffers. Only combine's tensors are
    counted, because they are BF16 and so at least as large as those of dispatch.
    """

    def print_first_failure(job: Any, text: str) -> str:
        return (printer if buffer_bytes(job) > available_bytes(job) else torch_out_of_memory)(job, text)

    @rules.add(
        "out-of-gpu-memory",
        print_first_failure,
        "out of memory",
        fix="Lower tokens, max_tokens or ep, use smaller buffers, or leave more memory free with a smaller KV cache.",
        source="the buffer and tensor sizes, and the GPU's memory",
        inferred=inferred,
    )
    def check_buffers_fit_gpu_memory(job: JobT) -> str | None:
        """The buffers and a call's input and output fit a rank's share of `free_memory_gib`, or else of the GPU."""
        shape, topology = job.workload, job.topology
        tensor_bytes = 0 if shape.mode == "engram" else (shape.tokens + expert_rows(job)) * 2 * shape.hidden
        if buffer_bytes(job) + tensor_bytes <= available_bytes(job):
            return None
        memory = "memory" if topology.hosts.free_memory_gib is None else "free memory"
        return (
            f"the buffers take {buffer_bytes(job) / GIB:.1f} GiB and a call's input and output"
            f" {tensor_bytes / GIB:.1f} GiB, and a rank has {available_bytes(job) / GIB:g} GiB of {memory} on the"
            f" {topology.gpu.name}"
        )
