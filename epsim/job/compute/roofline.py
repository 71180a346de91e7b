"""The time of a kernel on a GPU: a fixed time, and a smooth maximum of its arithmetic and its memory traffic."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from epsim.job.compute.kernel_work import KernelKind, KernelWork
from epsim.job.compute.number_formats import Precision
from epsim.job.topology.part_catalogue import Gpu, load_gpu, match_shipped_gpu

POOLED = "pooled"
"""The name of the constants that all families' measurements share. A family without measurements uses them."""
_FAMILY_BY_SM_VERSION = {80: "ampere", 86: "ada", 89: "ada", 90: "hopper", 100: "blackwell", 103: "blackwell"}


class KernelConstants(NamedTuple):
    """The constants of one GPU family. The defaults are the estimates from which a fit starts."""

    elementwise_floor_us: float = 2.5
    """The time of an empty kernel in a CUDA graph. The other floors add a kernel's start-up and its tail."""
    gemm_floor_us: float = 5.0
    experts_floor_ratio: float = 1.2
    """The floor of a grouped product, relative to that of a plain one."""
    attention_floor_us: float = 10.0
    hbm_share: float = 0.85
    """The fraction of the memory bandwidth that products and attention reach."""
    elementwise_hbm_share: float = 0.6
    gemm_flops_share: float = 0.75
    """The fraction of the BF16 peak that a large product reaches."""
    experts_flops_ratio: float = 0.95
    """That fraction for a grouped product, relative to a plain one. The next two are also relative to it."""
    fp8_flops_ratio: float = 0.9
    fp4_flops_ratio: float = 0.7
    attention_flops_share: float = 0.7
    """The fraction of the BF16 peak that attention's two products reach. The next two are relative to it."""
    latent_flops_ratio: float = 1.0
    attention_fp8_flops_ratio: float = 0.8
    softmax_ns: float = 0.03
    """The time that one SM takes per attention score."""
    widening_ns: float = 0.02
    """The time that one SM takes to widen one weight to BF16."""
    eager_launch_us: float = 100.0
    """The host's time to launch the kernels of a layer's experts without a CUDA graph. Only `validate` uses it."""


class KernelTerms(NamedTuple):
    """A kernel's work in terms of a GPU's peaks. A fit puts an array in each field, with an element per kernel."""

    floors: Any
    """1, or 0 if the kernel's fixed time is hidden."""
    tensor_us: Any
    memory_us: Any
    unhidden_us: Any
    scores_per_sm: Any
    widened_per_sm: Any


@dataclass(frozen=True)
class GpuPeaks:
    family: str
    """The name of the constants that it uses."""
    tflops: Mapping[Precision, float]
    """The dense peak of each precision that it has."""
    hbm_gbytes_s: float
    num_sms: int

    def precision(self, kernel: KernelWork) -> Precision:
        """Returns the precision in which this GPU runs the kernel."""
        return kernel.precision if kernel.precision in self.tflops else "bf16"

    def terms(self, kernel: KernelWork, sm_share: float = 1.0) -> KernelTerms:
        """`sm_share` is the fraction of the SMs that the kernel gets, which slows only its arithmetic."""
        precision, num_sms, bytes_per_us = self.precision(kernel), self.num_sms * sm_share, self.hbm_gbytes_s * 1e3
        return KernelTerms(
            floors=0.0 if kernel.hides_floor else 1.0,
            tensor_us=(kernel.flops + kernel.padding_flops) / (self.tflops[precision] * 1e6 * sm_share),
            memory_us=(kernel.stored_bytes + kernel.activation_bytes) / bytes_per_us,
            unhidden_us=kernel.unhidden_bytes / bytes_per_us,
            scores_per_sm=kernel.scores / num_sms,
            widened_per_sm=kernel.narrow_weights / num_sms if precision == "bf16" else 0.0,
        )

    def bound_us(self, kernels: Iterable[KernelWork]) -> float:
        """Returns the longer of the time to read the weights and the KV cache, and the time of the FLOPs at peak."""
        reading_us = flops_us = 0.0
        for each in kernels:
            reading_us += each.count * each.stored_bytes / (self.hbm_gbytes_s * 1e3)
            flops_us += each.count * each.flops / (self.tflops[self.precision(each)] * 1e6)
        return max(reading_us, flops_us)


@cache
def find_peaks(gpu: Gpu) -> GpuPeaks | None:
    """Returns the GPU's peaks, or those of the shipped GPU with its name. Returns None if neither states them."""
    rated = load_gpu(part) if not gpu.bf16_tflops and (part := match_shipped_gpu(gpu.name)) else gpu
    if not rated.bf16_tflops:
        return None
    tflops: dict[Precision, float] = {
        "bf16": rated.bf16_tflops,
        "fp8": rated.fp8_tflops,
        "fp4": rated.fp4_tflops,
        "fp4_by_fp8": rated.fp8_tflops if rated.fp4_tflops else 0,
    }
    available = {precision: peak for precision, peak in tflops.items() if peak}
    return GpuPeaks(_FAMILY_BY_SM_VERSION.get(gpu.sm_version, POOLED), available, gpu.hbm_gbytes_s, gpu.num_sms)


def roofline_us(kind: KernelKind, precision: Precision, terms: KernelTerms, constants: KernelConstants) -> Any:
    """Returns the time of one kernel, or an array of times if the terms are arrays."""
    floor_us, flops_share, hbm_share = _constants_of_kind(kind, precision, constants)
    other_ns = terms.scores_per_sm * constants.softmax_ns + terms.widened_per_sm * constants.widening_ns
    arithmetic_us = terms.tensor_us / min(flops_share, 1) + other_ns / 1e3
    memory_us = terms.memory_us / min(hbm_share, 1)
    # A higher power is closer to the plain maximum. Attention kernels hide their loads better than products do.
    power = 4 if kind.endswith("attention") else 2
    overlapped_us = (arithmetic_us**power + memory_us**power) ** (1 / power)
    return terms.floors * floor_us + overlapped_us + terms.unhidden_us / min(constants.elementwise_hbm_share, 1)


def _constants_of_kind(kind: KernelKind, precision: Precision, fitted: KernelConstants) -> tuple[float, float, float]:
    """Returns the floor in microseconds, and the fractions of the arithmetic and the memory peaks."""
    if kind == "elementwise":
        return fitted.elementwise_floor_us, 1.0, fitted.elementwise_hbm_share
    if kind.endswith("attention"):
        share = fitted.attention_flops_share * (1 if precision == "bf16" else fitted.attention_fp8_flops_ratio)
        share *= fitted.latent_flops_ratio if kind == "latent_attention" else 1
        return fitted.attention_floor_us, share, fitted.hbm_share
    share = fitted.gemm_flops_share * {"bf16": 1, "fp4": fitted.fp4_flops_ratio}.get(precision, fitted.fp8_flops_ratio)
    if kind == "experts":
        return fitted.gemm_floor_us * fitted.experts_floor_ratio, share * fitted.experts_flops_ratio, fitted.hbm_share
    return fitted.gemm_floor_us, share, fitted.hbm_share


def kernels_us(
    kernels: Iterable[KernelWork], peaks: GpuPeaks, constants: KernelConstants, sm_share: float = 1.0
) -> float:
    """Returns the time of kernels that run one after another."""
    return sum(
        each.count * roofline_us(each.kind, peaks.precision(each), peaks.terms(each, sm_share), constants)
        for each in kernels
    )
