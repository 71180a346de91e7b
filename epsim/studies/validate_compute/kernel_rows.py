"""Predicts the rows of a table of kernel times, each from the kernels that its timer covers."""

from dataclasses import replace
from functools import cache

from epsim._util.errors import InputError
from epsim.formats.scenario import Workload
from epsim.inputs.readers.compute_tables import KernelMeasurement
from epsim.inputs.resolve.workload import resolve_model
from epsim.job.compute import attention, kernel_work
from epsim.job.compute.fitted_constants import ComputeCalibration
from epsim.job.compute.kernel_work import KernelWork, elementwise
from epsim.job.compute.number_formats import KV_FORMATS, WEIGHT_FORMATS, NumberFormat, find_format
from epsim.job.compute.roofline import GpuPeaks, find_peaks, kernels_us
from epsim.job.topology.part_catalogue import load_gpu
from epsim.job.workload.architecture import GroupedQueryAttention, LatentAttention


def predict_kernel_us(row: KernelMeasurement, calibration: ComputeCalibration) -> float:
    """Raises `InputError` if the row lacks a size, or names a GPU, a format or a model that is not known."""
    peaks = peaks_of(row.gpu)
    constants = calibration.kernel_constants(peaks.family)
    return kernels_us(row_kernels(row), peaks, constants) + (constants.eager_launch_us if is_eager(row) else 0)


@cache
def peaks_of(gpu: str) -> GpuPeaks:
    if not (peaks := find_peaks(load_gpu(gpu))):
        raise InputError(f"the GPU {gpu!r} states no bf16_tflops")
    return peaks


def is_eager(row: KernelMeasurement) -> bool:
    """Returns whether the row was timed without a CUDA graph."""
    return row.op == "moe_contiguous"


def row_kernels(row: KernelMeasurement) -> list[KernelWork]:
    weights = find_format(row.dtype, WEIGHT_FORMATS)
    if row.op == "gemm":
        return kernel_work.linear(row.batch, _size(row, "k"), _size(row, "n"), weights)
    return _expert_kernels(row, weights) if row.op.startswith("moe") else _attention_kernels(row, weights)


def _size(row: KernelMeasurement, column: str) -> int:
    if not (size := getattr(row, column)):
        raise InputError(f"a {row.op} row needs the column {column}")
    return size


def _expert_kernels(row: KernelMeasurement, weights: NumberFormat) -> list[KernelWork]:
    """The rows are routed evenly, and the rank is given the tokens of the whole group."""
    hidden, intermediate, experts, topk = (_size(row, name) for name in ("hidden", "inter", "experts", "topk"))
    rows = row.batch * topk / row.ep
    active_experts = min(experts / row.ep, max(rows, 1))
    up, activation, down = kernel_work.routed_experts(rows, active_experts, hidden, intermediate, weights)
    sort, unsort = kernel_work.permutation(row.batch, rows, hidden, weights)
    if row.op == "moe_masked":
        return [up, activation, down]
    if row.op == "moe_contiguous":
        return [sort, up, activation, down, unsort]
    routing = kernel_work.top_k(row.batch, experts)
    # These kernels activate and sum a row for every selection of the group, even one of another rank's experts.
    if "triton" in row.kernel or ("flashinfer_tr" in row.kernel and row.dtype == "fp8_block"):
        routing = elementwise(routing.activation_bytes + row.batch * topk * (2 * hidden + 6 * intermediate))
    fused = [replace(each, hides_floor=True) for each in (sort, activation)]
    return [routing, *kernel_work.quantise(row.batch * hidden, weights), *fused, up, down, unsort]


def _attention_kernels(row: KernelMeasurement, weights: NumberFormat) -> list[KernelWork]:
    is_prefill, is_block, context = row.op.endswith("prefill"), "block" in row.op, _size(row, "context")
    batch = attention.AttentionBatch(
        is_prefill=is_prefill,
        tokens=row.batch * context if is_prefill else row.batch,
        context=context,
        # `dtype` is the precision of a prefill's core.
        kv=weights if is_prefill and not is_block else find_format(row.kv_dtype, KV_FORMATS),
    )
    if row.op.startswith("gqa"):
        heads, kv_heads, head_dim = (_size(row, name) for name in ("heads", "kv_heads", "head_dim"))
        grouped = GroupedQueryAttention(
            heads=heads, kv_heads=kv_heads, head_dim=head_dim, window=row.window, window_share=min(row.window, 1)
        )
        core, kv_width = attention.grouped_query_core(grouped, batch), 2 * kv_heads * head_dim
    else:
        latent, hidden = _latent_attention(row.model, is_sparse=row.op.startswith("dsa"))
        latent = replace(latent, heads=row.heads or latent.heads)
        if is_block:
            block = attention.attention_kernels(latent, hidden, batch, weights)
            return block.projections + block.core
        core, kv_width = attention.latent_core(latent, batch), latent.kv_rank + latent.rope_dim
    # The timer of a prefill also covers the write to the cache.
    return [*core, elementwise(batch.tokens * kv_width * 4)] if is_prefill else core


@cache
def _latent_attention(name: str, *, is_sparse: bool) -> tuple[LatentAttention, int]:
    """Returns the attention and the hidden size of the named model, by default DeepSeek's."""
    model = resolve_model(Workload(model=name or "deepseek-v3.2"), "normal")
    latent = model.architecture and model.architecture.attention
    if not isinstance(latent, LatentAttention) or (is_sparse and not latent.index_topk):
        raise InputError(f"the model {name!r} has no {'sparse' if is_sparse else 'latent'} attention")
    return latent if is_sparse else replace(latent, index_topk=0), model.hidden
