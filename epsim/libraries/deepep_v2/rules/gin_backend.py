"""The checks of GIN and its backend that DeepEP V2 and NCCL make in the buffer's constructor."""

from packaging.version import Version

from epsim.libraries.deepep_v2 import kernel_config, scale_out
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, nccl_gin
from epsim.libraries.shared.deepep_errors import host_assert

rules = Rules[V2Job]("Import and buffer", source="DeepEP dd758ca, csrc/elastic/buffer.hpp and backend/nccl.cu")

_NO_GIN = '... != NCCL_GIN_TYPE_NONE and "NCCL GIN is unavailable. ..."'
_EFA_GUIDE = "aws-ofi-nccl 2daf7d3, doc/gin-getting-started.md"


def _requires_gin(job: V2Job) -> bool:
    """Returns whether DeepEP asserts that GIN is available, which it does even if nothing is sent by RDMA."""
    skipped = job.stack.env_flag("EP_DISABLE_GIN") and job.features.honours_disable_gin
    return not skipped and (job.workload.ep > 1 or job.stack.version >= Version("2.5") or scale_out.uses_gin(job))


@rules.add(
    "gin-unavailable",
    host_assert,
    _NO_GIN,
    fix="Give every rank an RDMA NIC on one network. In one NVLink domain, set EP_DISABLE_GIN=1 instead, with DeepEP"
    " 5616959 or later (stack.features.honours_disable_gin).",
    source="DeepEP dd758ca, backend/nccl.cu; issue 629",
)
def check_gin_is_available(job: V2Job) -> str | None:
    """GIN is available, even on one node, unless `EP_DISABLE_GIN=1`."""
    if not _requires_gin(job):
        return None
    # In hybrid mode, a rank uses RDMA only with the ranks on its own rail.
    num_rails = kernel_config.domain_size(job) if job.options.allow_hybrid_mode else 1
    if not all(job.topology.nics) or connectivity.first_disconnected_rail_pair(job, num_rails):
        return "GIN needs RDMA NICs on one network (in hybrid mode, one for each rail), even for ranks of one node"
    if not (job.topology.network.atomics or nccl_gin.needs_plugin(job)):
        return "NCCL's own GIN backends signal by RDMA atomics, which these NICs lack"
    return None if connectivity.has_gpudirect_nics(job) else "GIN needs GPUDirect RDMA: DMA-BUF or a peer-memory module"


@rules.add(
    "nccl-turns-gin-off",
    host_assert,
    _NO_GIN,
    fix="Unset NCCL_GIN_ENABLE and NCCL_IB_DISABLE. In one NVLink domain, you can set EP_DISABLE_GIN=1 instead.",
    source="NCCL 2.30.7's parameters",
    inferred=True,
)
def check_nccl_leaves_gin_enabled(job: V2Job) -> str | None:
    """Where GIN must be available, neither `NCCL_GIN_ENABLE=0` nor `NCCL_IB_DISABLE=1` is set."""
    if not _requires_gin(job):
        return None
    if not job.stack.env_flag("NCCL_GIN_ENABLE", default=True):
        return "NCCL_GIN_ENABLE=0 turns GIN off"
    loses_nics = job.stack.env_flag("NCCL_IB_DISABLE") and not nccl_gin.needs_plugin(job)
    return "NCCL_IB_DISABLE=1 takes GIN away with InfiniBand" if loses_nics else None


@rules.add(
    "nccl-too-old-for-efa",
    host_assert,
    _NO_GIN,
    fix="Install NCCL 2.31.2, aws-ofi-nccl 1.21 and GDRCopy 2.5, or later ones.",
    source=_EFA_GUIDE,
    inferred=True,
)
def check_nccl_has_gin_on_efa(job: V2Job) -> str | None:
    """Where GIN must be available on EFA, NCCL is 2.31.2 or later."""
    is_too_old = _requires_gin(job) and nccl_gin.needs_plugin(job) and job.stack.nccl < nccl_gin.NCCL_FOR_EFA
    return f"GIN on EFA needs NCCL {nccl_gin.NCCL_FOR_EFA}, and this is {job.stack.nccl}" if is_too_old else None


@rules.add(
    "gin-type-unavailable",
    host_assert,
    _NO_GIN,
    fix="Unset NCCL_GIN_TYPE. GDAKI (3) needs ConnectX NICs, and EFA-GDA (5) needs p5en, p6 or later, not p5.",
    source=f"NCCL 5067397, plugin/gin.cc; {_EFA_GUIDE}",
    inferred=True,
)
def check_gin_type_exists(job: V2Job) -> str | None:
    """`NCCL_GIN_TYPE`, if it is set, names a backend that the NICs have."""
    if not (_requires_gin(job) and (available := nccl_gin.available_backends(job))) or nccl_gin.backend(job):
        return None
    types = " and ".join(f"{nccl_gin.GIN_TYPES[name]} ({name})" for name in available)
    return f"NCCL_GIN_TYPE is {job.stack.env['NCCL_GIN_TYPE']}, and these NICs have only {types}"


@rules.add(
    "gdaki-unavailable",
    host_assert,
    '... and "NCCL GDAKI is unavailable for this communicator."',
    fix="Use ConnectX NICs and leave NCCL_GIN_TYPE unset, or on EFA use whn09/DeepEP's branch amazon-v2.5"
    " (stack.features.unordered_kernels). In one NVLink domain, you can set EP_DISABLE_GIN=1 instead.",
    source="sgl-deep-ep-v25 0.1.0rc0, csrc/kernels/comm/context.cpp",
)
def check_gdaki_is_available(job: V2Job) -> str | None:
    """From 2.5, GIN's backend is GDAKI."""
    if not (job.features.requires_gdaki and _requires_gin(job)) or (backend := nccl_gin.backend(job)) in (
        None,
        "gdaki",
    ):
        return None
    return f"this DeepEP accepts only GIN's GDAKI backend, and the job gets the {backend} backend"


@rules.add(
    "gin-lacks-strong-signals",
    verbatim,
    "GIN strong signals are required, but the GIN plugin does not support them",
    fix="Set NCCL_SYM_GIN_KERNELS_ENABLE=0.",
    source="NCCL 5067397, gin/gin_host.cc; whn09/ep-benchmarks-efa 22d1b37",
)
def check_nccl_kernels_avoid_efa_gda(job: V2Job) -> str | None:
    """On EFA-GDA, `NCCL_SYM_GIN_KERNELS_ENABLE` is 0."""
    conflicts = scale_out.uses_gin(job) and nccl_gin.backend(job) == "efa-gda"
    if conflicts and job.stack.env_flag("NCCL_SYM_GIN_KERNELS_ENABLE", default=True):
        return "NCCL's own kernels need signals that stay behind earlier puts, and EFA-GDA has none"
    return None


@rules.add(
    "gin-disabled",
    verbatim,
    "",
    fix="Unset EP_DISABLE_GIN, or keep to dispatch and combine in one NVLink domain.",
    inferred=True,
)
def check_gin_is_enabled_for_rdma(job: V2Job) -> str | None:
    """`EP_DISABLE_GIN` is set only where nothing goes by RDMA."""
    conflicts = job.stack.env_flag("EP_DISABLE_GIN") and scale_out.uses_gin(job)
    return "this job sends by RDMA, and EP_DISABLE_GIN=1 leaves it no QPs" if conflicts else None


@rules.add(
    "gin-backend-not-gdaki",
    verbatim,
    "",
    fix="On ConnectX NICs, leave NCCL_GIN_TYPE unset. On EFA, dispatch and combine with amazon-contributing/DeepEP"
    " (stack.features.unordered_kernels).",
    source="DeepEP dd758ca, common/comm.cuh",
    severity="warning",
    inferred=True,
)
def check_gin_backend_is_gdaki(job: V2Job) -> str | None:
    """GIN's backend is GDAKI, unless the unordered kernels dispatch and combine."""
    is_ported = job.features.unordered_kernels and job.workload.mode != "engram"
    if is_ported or not scale_out.uses_gin(job) or (backend := nccl_gin.backend(job)) in (None, "gdaki"):
        return None
    return (
        f"the job gets GIN's {backend} backend. DeepEP's barrier reads GDAKI's structures, and only patched builds are"
        " known to run on another backend, so this result is for such a build"
    )
