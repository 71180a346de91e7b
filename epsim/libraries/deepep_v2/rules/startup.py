"""Checks on import, and in the `ElasticBuffer` constructor."""

from packaging.version import Version

from epsim.libraries.deepep_v2 import layout
from epsim.libraries.deepep_v2.buffers import ALIGNMENT_BYTES, buffer_bytes
from epsim.libraries.deepep_v2.settings import V2Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules, nvlink_domains
from epsim.libraries.shared.deepep_errors import cuda_driver, host, python

rules = Rules[V2Job]("Import and buffer", source="DeepEP dd758ca, csrc/elastic/buffer.hpp and backend/nccl.cu")

_README = "DeepEP dd758ca, README.md"
_NO_GIN = '... != NCCL_GIN_TYPE_NONE and "NCCL GIN is unavailable. ..."'
_GIN_TYPES = ("", "-1", "3")
"""`NCCL_GIN_TYPE` for any backend, and for GDAKI."""

rules.adopt(common_rules.gpu_has_sm90, source=_README)


@rules.add(
    "nccl-too-old",
    verbatim,
    "",
    fix="Install NCCL 2.30.4 or later. torch up to 2.13 pins an older one, so override its pin.",
    source=_README,
)
def _(job: V2Job) -> str | None:
    """NCCL is 2.30.4 or later."""
    oldest = min(job.stack.nccl, _build_nccl(job))
    return f"V2 does not build against NCCL {oldest}" if oldest < Version("2.30.4") else None


@rules.add("torch-too-old", verbatim, "", fix="Install torch 2.10 or later.", source=_README, severity="warning")
def _(job: V2Job) -> str | None:
    """torch is 2.10 or later."""
    torch = job.stated.stack.torch
    return f"V2 asks for torch 2.10, and this is {torch}" if torch and Version(torch).release < (2, 10) else None


rules.adopt(common_rules.pcie_gpus_are_a_pair, python)
rules.adopt(common_rules.pcie_pair_is_bridged, python)
rules.adopt(common_rules.nccl_has_imex)


@rules.add(
    "buffer-not-aligned",
    host,
    "num_buffer_bytes > 0 and num_buffer_bytes % symmetric::kNumAlignmentBytes == 0",
    fix="Take num_bytes from get_buffer_size_hint.",
)
def _(job: V2Job) -> str | None:
    """`num_bytes` is above 0 and a multiple of 2 MiB."""
    size = job.options.num_bytes
    return None if size and size % ALIGNMENT_BYTES == 0 else f"num_bytes is {size}, no positive multiple of 2 MiB"


def _uses_gin(job: V2Job) -> bool:
    return job.workload.mode == "engram" or layout.domain_size(job) < job.workload.ep


def _asks_for_gin(job: V2Job) -> bool:
    skipped = job.stack.switch("EP_DISABLE_GIN") and job.features.honours_disable_gin
    return not skipped and (job.workload.ep > 1 or _uses_gin(job))


@rules.add(
    "gin-unavailable",
    host,
    _NO_GIN,
    fix="Give every rank an RDMA NIC on one network. In one NVLink domain, set EP_DISABLE_GIN=1 instead, with DeepEP"
    " 5616959 or later (features.honours_disable_gin).",
    source="DeepEP dd758ca, backend/nccl.cu; issue 629",
)
def _(job: V2Job) -> str | None:
    """GIN is available, even on one node, unless `EP_DISABLE_GIN=1`."""
    if not _asks_for_gin(job):
        return None
    # In hybrid mode a rank's only peers by RDMA are those of its rail.
    rails = layout.domain_size(job) if job.options.allow_hybrid_mode else 1
    if not all(job.topology.nics) or nvlink_domains.first_off_rail(job, rails):
        return "GIN needs RDMA NICs on one network (in hybrid mode, one for each rail), even for ranks of one node"
    return (
        None if nvlink_domains.has_gpudirect_nics(job) else "GIN needs GPUDirect RDMA: DMA-BUF or a peer-memory module"
    )


@rules.add(
    "nccl-turns-gin-off",
    host,
    _NO_GIN,
    fix="Unset it, or in one NVLink domain set EP_DISABLE_GIN=1 too.",
    source="NCCL 2.30.7's parameters",
    inferred=True,
)
def _(job: V2Job) -> str | None:
    """Where GIN must be available, neither `NCCL_GIN_ENABLE=0` nor `NCCL_IB_DISABLE=1` is set."""
    if not _asks_for_gin(job):
        return None
    if not job.stack.switch("NCCL_GIN_ENABLE", default=True):
        return "NCCL_GIN_ENABLE=0 turns GIN off"
    return "NCCL_IB_DISABLE=1 takes GIN away with InfiniBand" if job.stack.switch("NCCL_IB_DISABLE") else None


@rules.add(
    "gin-disabled",
    verbatim,
    "",
    fix="Unset EP_DISABLE_GIN, or keep to dispatch and combine in one NVLink domain.",
    inferred=True,
)
def _(job: V2Job) -> str | None:
    """`EP_DISABLE_GIN` is set only where nothing goes by RDMA."""
    needed = job.stack.switch("EP_DISABLE_GIN") and _uses_gin(job)
    return "this job sends by RDMA, and EP_DISABLE_GIN=1 leaves it no QPs" if needed else None


@rules.add(
    "gin-backend-not-gdaki",
    verbatim,
    "",
    fix="Leave NCCL_GIN_TYPE unset, or set it to 3.",
    source="DeepEP dd758ca, common/comm.cuh",
    severity="warning",
    inferred=True,
)
def _(job: V2Job) -> str | None:
    """`NCCL_GIN_TYPE` allows GDAKI."""
    other = _uses_gin(job) and job.stack.env.get("NCCL_GIN_TYPE", "") not in _GIN_TYPES
    return "DeepEP's barrier reads GDAKI's structures, and only that backend is modelled" if other else None


@rules.add(
    "nccl-build-runtime-mismatch",
    host,
    '... "Prior to NCCL 2.31, NCCL compile-time and runtime versions must be the same. ..."',
    fix="Rebuild DeepEP against the NCCL that is loaded, or against 2.31 or later.",
)
def _(job: V2Job) -> str | None:
    """A build against NCCL before 2.31 runs with that very version."""
    built, loaded = _build_nccl(job), job.stack.nccl
    return f"built against NCCL {built}, and {loaded} is loaded" if loaded != built < Version("2.31") else None


def _build_nccl(job: V2Job) -> Version:
    return Version(job.features.built_with_nccl) if job.features.built_with_nccl else job.stack.nccl


rules.adopt(common_rules.equal_domains(layout.nvlink_teams), host, "num_ranks % num_nvl_ranks == 0 ...")


@rules.add("windows-disabled", verbatim, "", fix="Unset it.", source="NCCL 2.30.7's parameters", inferred=True)
def _(job: V2Job) -> str | None:
    """Neither `NCCL_CUMEM_ENABLE` nor `NCCL_WIN_ENABLE` is 0."""
    off = [name for name in ("NCCL_CUMEM_ENABLE", "NCCL_WIN_ENABLE") if not job.stack.switch(name, default=True)]
    return f"{off[0]}=0 takes away the symmetric window that holds the buffer" if off else None


def _expert_rows(job: V2Job) -> int:
    return job.workload.tokens * job.workload.topk if job.options.do_expand else common_rules.received_tokens(job)


rules.adopt(common_rules.fits_gpu(buffer_bytes, _expert_rows), cuda_driver)


@rules.add("too-many-ranks", host, "num_ranks <= kNumMaxRanks", fix="Use at most 1024 ranks.")
def _(job: V2Job) -> str | None:
    """`ep` is at most 1024."""
    return f"the workspace has room for 1024 ranks, and not {job.workload.ep}" if job.workload.ep > 1024 else None


@rules.add(
    "nvcc-too-old",
    host,
    '... "NVCC version should be >= 12.3"',
    fix="Install CUDA 12.3 or later on every host, or point EP_JIT_NVCC_COMPILER at it.",
    source=_README,
)
def _(job: V2Job) -> str | None:
    """nvcc is 12.3 or later."""
    nvcc = job.features.nvcc_version
    return f"the kernels are compiled at run time, by nvcc {nvcc}" if nvcc and Version(nvcc) < Version("12.3") else None
