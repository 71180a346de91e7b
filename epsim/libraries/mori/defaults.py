"""The settings that epsim chooses for MORI-EP where a scenario leaves them out."""

from dataclasses import replace

from epsim._util.units_and_rounding import GIB, ceil_div, round_up
from epsim.libraries.mori import buffer_sizes, kernel_config
from epsim.libraries.mori.options_and_features import KernelType, MoriJob

# These are what MORI_EP_LAUNCH_CONFIG_MODE=AUTO launches where it has no tuning file.
_BLOCKS = {"InterNodeV1": 96, "InterNodeV1LL": 256}
_RDMA_BLOCK_SHARE = {"InterNodeV1": 2 / 3, "InterNodeV1LL": 1 / 2}


def apply_defaults(job: MoriJob) -> MoriJob:
    """Returns the job with the kernels that suit its mode and nodes, and with buffers and a heap that fit it."""
    job = job.fill_dtype("bf16" if job.workload.hidden % 128 else "fp8").fill_options(kernel_type=_kernel_type(job))
    job = job.fill_options(**launch_defaults(job), num_qp_per_pe=job.topology.hosts.ports_per_nic)
    job = job.fill_features(asserts_receive_fits=job.options.kernel_type != "IntraNode")
    if job.stated.workload.max_tokens is None:
        max_tokens = max(round_up(job.workload.tokens, kernel_config.CHUNK_TOKENS), kernel_config.SAFE_MAX_TOKENS)
        job = replace(job, workload=replace(job.workload, max_tokens=max_tokens))
    if (needed_bytes := buffer_sizes.symmetric_bytes(job)) > buffer_sizes.DEFAULT_HEAP_BYTES:
        job = job.fill_env(**{buffer_sizes.HEAP_SIZE: f"{ceil_div(needed_bytes, GIB)}G"})
    return job


def launch_defaults(job: MoriJob) -> dict[str, int]:
    """Returns the default numbers of blocks and warps for the job's kernel type."""
    kernel_type = job.options.kernel_type
    block_num = _BLOCKS.get(kernel_type, 128)
    chosen_block_num = job.options.fill_in(block_num=block_num).block_num
    return {
        "block_num": block_num,
        "rdma_block_num": round(chosen_block_num * _RDMA_BLOCK_SHARE.get(kernel_type, 0)),
        "warp_num_per_block": 8 if kernel_config.is_internode(job) else 16,
    }


def _kernel_type(job: MoriJob) -> KernelType:
    if kernel_config.num_nodes(job) == 1:
        return "IntraNode"
    return "InterNodeV1LL" if job.workload.mode == "low_latency" else "InterNodeV1"
