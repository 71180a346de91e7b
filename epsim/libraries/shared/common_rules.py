"""Rules that several libraries have. Each adopts them with the line that it prints."""

from collections.abc import Callable, Sequence

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.sizes import GIB
from epsim.job.job import AnyJob
from epsim.libraries.rule import JobT, Rule, Rules, verbatim
from epsim.libraries.shared import nvlink_domains

_shared = Rules[AnyJob]("", source="")


@_shared.add("experts-not-divisible", verbatim, "", fix="Change ep, or add redundant experts up to a multiple of it.")
def experts_divide(job: AnyJob) -> str | None:
    """`ep` divides `experts`."""
    shape = job.workload
    return f"{shape.experts} experts do not divide among {shape.ep} ranks" if shape.experts % shape.ep else None


@_shared.add("tokens-exceed-max", verbatim, "", fix="Raise max_tokens, and the buffer with it, or split the batch.")
def tokens_fit(job: AnyJob) -> str | None:
    """`tokens` is at most `max_tokens`."""
    shape = job.workload
    return f"{shape.tokens} tokens, with slots for {shape.max_tokens}" if shape.tokens > shape.max_tokens else None


@_shared.add("topk-too-large", verbatim, "", fix="Select at most 32 experts, or use another library.")
def topk_fits_a_warp(job: AnyJob) -> str | None:
    """`topk` is at most 32."""
    return f"top-{job.workload.topk} is above a warp's 32 lanes" if job.workload.topk > 32 else None


@_shared.add("unsupported-dtype", verbatim, "", fix="Dispatch FP8 or BF16, or use trtllm or nccl for NVFP4.")
def dtype_is_bf16_or_fp8(job: AnyJob) -> str | None:
    """`dispatch_dtype` is BF16 or FP8."""
    return f"{job.stack.library} has no NVFP4 dispatch" if job.workload.dispatch_dtype == "nvfp4" else None


@_shared.add("fp8-hidden-not-multiple-of-512", verbatim, "", fix="Pad the hidden size, or dispatch BF16.")
def fp8_hidden_fits(job: AnyJob) -> str | None:
    """With FP8, `hidden` is a multiple of 512."""
    shape = job.workload
    odd = shape.dispatch_dtype == "fp8" and shape.hidden % 512
    return f"FP8 needs a hidden size that is a multiple of 512, not {shape.hidden}" if odd else None


@_shared.add("hidden-not-multiple-of-256", verbatim, "", fix="Pad the hidden size (2880 to 3072).")
def combine_hidden_fits(job: AnyJob) -> str | None:
    """`hidden` is a multiple of 256."""
    hidden = job.workload.hidden
    return f"a warp combines 256 channels at a time, and hidden size {hidden} is no multiple" if hidden % 256 else None


@_shared.add("too-many-sms", verbatim, "", fix="Lower num_sms.")
def sms_exist(job: AnyJob) -> str | None:
    """`num_sms` is at most the SMs that a rank has."""
    asked, present = job.options.num_sms, job.topology.num_sms
    return f"num_sms is {asked}, and a rank has {present} SMs" if asked > present else None


@_shared.add(
    "needs-sm90",
    verbatim,
    "requires .target sm_90 or higher",
    fix="Use nccl; or, on one NVLink node, normal mode of deepep-v1 1.2.1 built with DISABLE_SM90_FEATURES=1.",
)
def gpu_has_sm90(job: AnyJob) -> str | None:
    """The GPU is Hopper or later."""
    gpu = job.topology.gpu
    if gpu.sm_version >= 90:
        return None
    return f"the kernels use TMA and other sm_90 instructions, and the {gpu.name} is sm_{gpu.sm_version}"


@_shared.add(
    "pcie-gpu-limit",
    verbatim,
    "PCIe GPUs only have pairwise NVLink connections",
    fix="Use two ranks on a bridged pair, or nccl.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
)
def pcie_gpus_are_a_pair(job: AnyJob) -> str | None:
    """`ep` is at most 2 if the GPU's name has `PCIE` in it."""
    name, ep = job.topology.gpu.name, job.workload.ep
    return f"{ep} ranks on the {name}, whose NVLink bridges join only pairs" if "PCIE" in name and ep > 2 else None


@_shared.add(
    "pcie-pair-without-nvlink",
    verbatim,
    "GPU 0 and GPU 1 are not connected via NVLink",
    fix="Choose two GPUs that a bridge joins, or use nccl.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
)
def pcie_pair_is_bridged(job: AnyJob) -> str | None:
    """NVLink joins such a pair."""
    topology = job.topology
    unbridged = "PCIE" in topology.gpu.name and job.workload.ep == 2 and np.ptp(topology.nvlink_domain)
    return f"no NVLink bridge joins the two {topology.gpu.name}" if unbridged else None


IMEX_FIX = "Create an IMEX channel (/dev/nvidia-caps-imex-channels/channel0) and pass it into the container"


@_shared.add(
    "mnnvl-without-imex",
    verbatim,
    "is available but not working on this system",
    fix=f"{IMEX_FIX}, or set NCCL_MNNVL_ENABLE=0 to cross hosts by RDMA.",
    source="NCCL 2.30.7, src/mnnvl.cc",
)
def nccl_has_imex(job: AnyJob) -> str | None:
    """There is an IMEX channel where NVLink spans hosts, unless `NCCL_MNNVL_ENABLE=0`."""
    return nvlink_without_imex(job) if job.stack.switch("NCCL_MNNVL_ENABLE", default=True) else None


def nvlink_without_imex(job: AnyJob) -> str | None:
    missing = job.topology.nvlink_spans_nodes and not job.topology.hosts.imex_channel
    return "NVLink between hosts needs fabric handles, and this process has no IMEX channel" if missing else None


def fabric_refusal(job: AnyJob) -> str | None:
    """Why `cuMemCreate` refuses a fabric handle."""
    if job.topology.hosts.imex_channel:
        return None
    return (
        f"the {job.topology.gpu.name} may report fabric handles as supported, but using one also takes an IMEX"
        " channel, and this process has none"
    )


def received_tokens(job: AnyJob) -> int:
    """What a rank gets under an even load, where a token comes once however many of its experts it selects."""
    shape = job.workload
    return round(shape.ep * shape.tokens * (1 - (1 - 1 / shape.ep) ** shape.topk))


def fits_gpu(buffer_bytes: Callable[[JobT], int], expert_rows: Callable[[JobT], int]) -> Rule[JobT]:
    """`expert_rows` are those that combine takes in outside the buffers. In BF16, its tensors outweigh dispatch's."""

    @Rules[JobT]("", source="the buffer and tensor sizes, and the GPU's memory").add(
        "out-of-gpu-memory", verbatim, "out of memory", fix="Lower tokens, max_tokens or ep, or use smaller buffers."
    )
    def rule(job: JobT) -> str | None:
        """The buffers and a call's input and output fit a rank's share of the GPU's memory. Weights are not counted."""
        shape, topology = job.workload, job.topology
        rows = 0 if shape.mode == "engram" else shape.tokens + expert_rows(job)
        buffers_gib, tensors_gib = buffer_bytes(job) / GIB, rows * 2 * shape.hidden / GIB
        if buffers_gib + tensors_gib <= (share_gib := topology.gpu.memory_gib / topology.ranks_per_gpu):
            return None
        return (
            f"the buffers take {buffers_gib:.1f} GiB and a call's input and output {tensors_gib:.1f} GiB, and a rank"
            f" has {share_gib:g} GiB of the {topology.gpu.name}"
        )

    return rule


def equal_domains(domains_of: Callable[[JobT], Ints]) -> Rule[JobT]:
    @Rules[JobT]("", source="").add(
        "unequal-domains", verbatim, "", fix="Choose an ep that fits in one NVLink domain, or fills each that it uses."
    )
    def rule(job: JobT) -> str | None:
        """Every NVLink domain holds the same number of consecutive ranks."""
        sizes = set(nvlink_domains.sizes(domains_of(job)))
        return f"the ranks make NVLink domains of {listed(sorted(sizes), 'and')}" if len(sizes) > 1 else None

    return rule


def listed(values: Sequence[int], conjunction: str = "or") -> str:
    return f"{', '.join(map(str, values[:-1]))} {conjunction} {values[-1]}"
