"""The checks that pplx-garden makes, from its build to its first call."""

import numpy as np

from epsim.job.job import AnyJob
from epsim.libraries.pplx import nic_sharing
from epsim.libraries.pplx.buffer_sizes import buffer_bytes
from epsim.libraries.pplx.defaults import NODE_SIZES
from epsim.libraries.pplx.dispatch_combine import THREADS_PER_BLOCK
from epsim.libraries.pplx.options_and_features import PplxJob
from epsim.libraries.rule import Rules, join_numbers, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, rdma_core, workload_rules

_UPSTREAM = "perplexityai/pplx-garden"
_CONSTRUCTOR = f"{_UPSTREAM} 2446003, python/pplx_garden/kernels/p2p_all_to_all.py"
_PUBLISHED_ARCHITECTURES = (90, 100)


def _runtime_error(job: AnyJob, text: str) -> str:
    return f"RuntimeError: {text}"


def _fabric_error(job: AnyJob, text: str) -> str:
    return f"FabricLibError: {text}"


def _failed_assertion(job: AnyJob, text: str) -> str:
    return f"Assertion `{text}' failed."


def _registration_error(job: AnyJob, text: str) -> str:
    if nic_sharing.uses_libfabric(job):
        return "LibfabricError: code <code> (<reason>), context: fi_mr_regattr"
    return f"VerbsError: code <code>, {text}"


build = Rules[PplxJob]("Build", source=f"{_UPSTREAM} 2446003, p2p-all-to-all/a2a-kernels/build.rs")
_ADD_ARCHITECTURE = "Add a -gencode flag for this GPU to p2p-all-to-all/a2a-kernels/build.rs, and build again."


@build.add("needs-sm90", verbatim, "", fix="Use a library that runs on this GPU, such as nccl.", inferred=True)
def check_gpu_has_sm90(job: PplxJob) -> str | None:
    """The GPU is Hopper or later."""
    gpu = job.topology.gpu
    return f"the kernels need sm_90, and the {gpu.name} is sm_{gpu.sm_version}" if gpu.sm_version < 90 else None


def _unlisted_architecture(job: PplxJob) -> str | None:
    gpu = job.topology.gpu
    if gpu.sm_version < 90 or gpu.sm_version in _PUBLISHED_ARCHITECTURES:
        return None
    return f"the published build has kernels for sm_90a and sm_100a only, and the {gpu.name} is sm_{gpu.sm_version}"


@build.add("built-for-wrong-arch", verbatim, "", fix=_ADD_ARCHITECTURE, inferred=True)
def check_build_has_kernels_for_gpu(job: PplxJob) -> str | None:
    """The GPU is sm_90 or sm_100, or the library was `built_for_gpu`."""
    return None if job.features.built_for_gpu else _unlisted_architecture(job)


@build.add("needs-changed-build", verbatim, "", fix=_ADD_ARCHITECTURE, severity="warning", inferred=True)
def check_published_build_suits_gpu(job: PplxJob) -> str | None:
    """The GPU is sm_90 or sm_100, so that the build needs no change."""
    problem = job.features.built_for_gpu and _unlisted_architecture(job)
    return f"{problem}. The prediction assumes a build that adds it, and that this works" if problem else None


nics = Rules[PplxJob]("Finding NICs", source=f"{_UPSTREAM} 2446003, fabric-lib/src/topo.rs and worker.rs")


@nics.add("no-rdma-nic", _fabric_error, "No visible NICs", fix="Use a library that needs no RDMA, such as nccl.")
def check_every_node_has_an_rdma_nic(job: PplxJob) -> str | None:
    """Every node has an RDMA NIC, even if all ranks are on one node."""
    if all(job.topology.nics):
        return None
    return "a rank has no RDMA NIC. The counts and the barriers go through NICs even inside one node"


@nics.add(
    "gpu-without-own-nic",
    _runtime_error,
    "Cannot identify topology group for cuda:",
    fix="Give each GPU a NIC under its own PCIe switch, or use a library whose ranks can share a NIC.",
    inferred=True,
)
def check_each_gpu_has_its_own_nic(job: PplxJob) -> str | None:
    """A node has at least as many NICs as GPUs."""
    if not all(job.topology.nics) or nic_sharing.nics_per_gpu(job):
        return None
    return "a node has fewer NICs than GPUs, and the library gives each NIC to one GPU only"


def _unsupported_nic_count(job: PplxJob) -> str | None:
    used, supported = nic_sharing.nics_in_use(job), nic_sharing.supported_nic_counts(job)
    return f"a rank uses {used} NICs, and not {join_numbers(supported)}" if used and used not in supported else None


@nics.add(
    "unsupported-nic-count", _fabric_error, "Only support 1, 2, or 4 domains per GPU for EFA", fix="Lower nets_per_gpu."
)
def check_efa_nic_count_is_supported(job: PplxJob) -> str | None:
    """On EFA, a rank uses 1, 2 or 4 NICs."""
    return _unsupported_nic_count(job) if nic_sharing.uses_libfabric(job) else None


@nics.add(
    "unsupported-nic-count", _fabric_error, "Only support 1 or 2 domains per GPU for Verbs", fix="Lower nets_per_gpu."
)
def check_verbs_nic_count_is_supported(job: PplxJob) -> str | None:
    """On InfiniBand and RoCE, a rank uses 1 or 2 NICs."""
    return None if nic_sharing.uses_libfabric(job) else _unsupported_nic_count(job)


buffers = Rules[PplxJob]("Buffers", source=_CONSTRUCTOR)
buffers.add_shared(workload_rules.check_dtype_is_bf16_or_fp8, text="assert scale_dtype == torch.float32")
gpu_rules.add_memory_rule(
    buffers,
    lambda _, text: f'CudartError: code 2 ("{text}"), context: cuda_check call failed',
    buffer_bytes,
    lambda job: job.workload.tokens * job.workload.topk,
)


@buffers.add(
    "dma-buf-on-old-kernel",
    _registration_error,
    "context: ibv_reg_dmabuf_mr",
    fix="Use Linux 5.12 or later, or pplx-garden from f84bc41 (2025.12.25) with a peer-memory module.",
    source=f"{_UPSTREAM} f62aac5",
)
def check_dma_buf_is_used_only_where_supported(job: PplxJob) -> str | None:
    """The hosts run Linux 5.12 or later, or the library has f62aac5."""
    if job.features.kernel_has_dma_buf or job.features.checks_kernel_for_dma_buf:
        return None
    return "CUDA exports the buffers as DMA-BUF, which RDMA refuses with EPROTONOSUPPORT before Linux 5.12"


@buffers.add(
    "buffer-not-rdma-capable",
    _registration_error,
    "context: ibv_reg_mr",
    fix="Use pplx-garden from f84bc41 (2025.12.25), or Linux 5.12 or later.",
    source=f"{_UPSTREAM} f84bc41",
)
def check_buffers_can_be_registered_without_dma_buf(job: PplxJob) -> str | None:
    """If the library does without DMA-BUF, it has f84bc41."""
    features = job.features
    if features.kernel_has_dma_buf or not features.checks_kernel_for_dma_buf or features.allocates_rdma_capable:
        return None
    return "the buffers were not allocated for GPUDirect RDMA, so registering them without DMA-BUF fails with EFAULT"


@buffers.add(
    "no-gpudirect-rdma",
    _registration_error,
    "context: ibv_reg_mr",
    fix="Enable DMA-BUF or load nvidia-peermem. The library has no path through host memory.",
    inferred=True,
)
def check_nics_can_reach_gpu_memory(job: PplxJob) -> str | None:
    """GPUDirect RDMA works."""
    return None if job.topology.hosts.gpudirect_rdma else "GPU memory cannot be registered with a NIC"


@buffers.add("node-group-not-mapped", verbatim, "", fix="Lower node_size, or leave it out.", inferred=True)
def check_node_groups_share_memory(job: PplxJob) -> str | None:
    """`node_size` divides `ep`, and the ranks of each group are on one host and have peer access."""
    topology, ep, node_size = job.topology, job.workload.ep, job.options.node_size
    if ep % node_size:
        return f"{ep} ranks do not divide into groups of {node_size}"
    for group_ids, lack in ((topology.node, "are on different hosts"), (topology.peer_domain, "have no peer access")):
        if pair := connectivity.first_split_pair(group_ids, node_size):
            return f"ranks {pair[0]} and {pair[1]} must map each other's buffers, but {lack}"
    return None


calls = Rules[PplxJob]("Calls", source=f"{_UPSTREAM} 2446003, p2p-all-to-all/")
calls.add_shared(
    workload_rules.check_tokens_are_at_most_max_tokens, _runtime_error, "Number of tokens exceeds maximum allowed"
)


@calls.add("too-many-ranks", _failed_assertion, "world_size <= NUM_THREADS", fix="Lower ep.")
def check_ep_is_at_most_512(job: PplxJob) -> str | None:
    """`ep` is at most 512."""
    ep = job.workload.ep
    return f"{ep} ranks are more than a block's {THREADS_PER_BLOCK} threads" if ep > THREADS_PER_BLOCK else None


@calls.add(
    "too-many-experts",
    _failed_assertion,
    "num_experts <= NUM_THREADS",
    fix="Use fewer redundant experts, or another library.",
)
def check_experts_are_at_most_512(job: PplxJob) -> str | None:
    """`experts` is at most 512."""
    experts = job.workload.experts
    return (
        f"one block counts with a thread per expert, and {experts} is too many" if experts > THREADS_PER_BLOCK else None
    )


@calls.add(
    "unsupported-node-size",
    _failed_assertion,
    'false && "Unsupported world size"',
    fix="Set node_size to 1, 2, 4 or 8.",
)
def check_node_size_has_a_kernel(job: PplxJob) -> str | None:
    """`node_size` is 1, 2, 4 or 8."""
    node_size = job.options.node_size
    return None if node_size in NODE_SIZES else f"no kernel is compiled for groups of {node_size} ranks"


@calls.add(
    "nics-not-all-connected",
    verbatim,
    "",
    fix="Join the rails with a spine, or use a library that forwards over NVLink.",
    inferred=True,
)
def check_every_nic_reaches_every_other(job: PplxJob) -> str | None:
    """One network joins the NICs of all ranks, including those of one node."""
    rank = connectivity.first_unreachable_rank(job, np.arange(job.workload.ep)) if all(job.topology.nics) else None
    return f"every rank writes its counts to every other, and no network joins ranks 0 and {rank}" if rank else None


@calls.add(
    "experts-not-divisible",
    verbatim,
    "",
    fix="To get a prediction, change ep, or add redundant experts up to a multiple of it.",
)
def check_ep_divides_experts(job: PplxJob) -> str | None:
    """`ep` divides `experts`. This limit is epsim's, and not the library's."""
    problem = workload_rules.check_ep_divides_experts.find_problem(job)
    return problem and f"{problem}. pplx-garden would give the last ranks fewer, which epsim does not model"


RULES = [*build, *rdma_core.rules, *nics, *buffers, *calls]
