"""The work of one GPU kernel in FLOPs and bytes, and the kernels of matrix products. A multiply-add is 2 FLOPs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from epsim.job.compute.number_formats import BF16, NumberFormat, Precision

KernelKind = Literal["gemm", "experts", "attention", "latent_attention", "elementwise"]

TILE_ROWS = 64
"""Tensor cores multiply this many rows at once, so a smaller matrix is padded."""


@dataclass(frozen=True)
class KernelWork:
    kind: KernelKind
    """Kernels of one kind reach the same fractions of a GPU's peaks."""
    flops: float = 0.0
    stored_bytes: float = 0.0
    """The weights or the KV cache that the kernel reads. No fusion of kernels can avoid them."""
    activation_bytes: float = 0.0
    """The inputs that it reads and the outputs that it writes."""
    precision: Precision = "bf16"
    padding_flops: float = 0.0
    """The FLOPs that it wastes on partly filled tiles."""
    scores: float = 0.0
    """The attention scores that pass through the softmax, which does not run on the tensor cores."""
    narrow_weights: float = 0.0
    """The weights of under 16 bits that it loads, once per block of rows. A product in BF16 must widen each."""
    unhidden_bytes: float = 0.0
    """The bytes that it moves before and after its main loop, so that no arithmetic hides them."""
    hides_floor: bool = False
    """Whether it is fused into another kernel or runs beside one, which hides its fixed time but not its work."""
    count: float = 1.0
    """How often it runs per layer, which is a fraction if only some layers have it."""


def repeated(kernels: Iterable[KernelWork], count: float) -> list[KernelWork]:
    return [replace(each, count=each.count * count) for each in kernels if count]


def elementwise(size_bytes: float) -> KernelWork:
    """Returns a kernel, such as a norm, that only reads and writes `size_bytes` in all."""
    return KernelWork("elementwise", activation_bytes=size_bytes)


def padding_rows(rows: float) -> float:
    """Returns the mean number of rows that pad a matrix to whole tiles, which is half a tile for a large matrix."""
    return max(TILE_ROWS - rows, TILE_ROWS / 2)


def input_bytes(weights: NumberFormat) -> float:
    """Returns the size of one element of the input that is multiplied with such weights."""
    return {"bf16": 2, "fp8": 1, "fp4": 0.5625, "fp4_by_fp8": 1}[weights.precision]


def quantise(elements: float, weights: NumberFormat) -> list[KernelWork]:
    """Returns the kernel that narrows BF16 inputs for a product with such weights, if that needs one."""
    return [] if weights.precision == "bf16" else [elementwise(elements * (2 + input_bytes(weights)))]


def gemm(rows: float, inputs: float, outputs: float, weights: NumberFormat, *, groups: float = 1) -> KernelWork:
    """Returns the product of `rows` rows with an `inputs` x `outputs` matrix, for each of `groups` matrices."""
    parameters = groups * inputs * outputs
    return KernelWork(
        "gemm",
        flops=2 * rows * parameters,
        stored_bytes=parameters * weights.size_bytes,
        activation_bytes=groups * rows * (inputs * input_bytes(weights) + outputs * BF16.size_bytes),
        precision=weights.precision,
        padding_flops=2 * padding_rows(rows) * parameters,
        narrow_weights=parameters * max(rows / (2 * TILE_ROWS), 1) if weights.size_bytes < 2 else 0,
    )


def linear(rows: float, inputs: float, outputs: float, weights: NumberFormat) -> list[KernelWork]:
    """Returns a linear layer on BF16 inputs, which are first quantised if the multiplication needs that."""
    return [*quantise(rows * inputs, weights), gemm(rows, inputs, outputs, weights)]


def feed_forward(rows: float, hidden: int, intermediate: int, weights: NumberFormat) -> list[KernelWork]:
    """Returns a dense layer or a shared expert. The activation's kernel also quantises its output."""
    if not intermediate:
        return []
    activation = elementwise(rows * intermediate * (4 + input_bytes(weights)))
    return [*linear(rows, hidden, 2 * intermediate, weights), activation, gemm(rows, intermediate, hidden, weights)]


def experts_with_rows(rows: float, local_experts: int) -> float:
    """Returns the expected number of a rank's experts that get at least one of `rows` randomly routed rows."""
    return -local_experts * math.expm1(-rows / local_experts)


def routed_experts(
    rows: float, active_experts: float, hidden: int, intermediate: float, weights: NumberFormat
) -> list[KernelWork]:
    """Returns the two grouped products, and the activation between them, for `rows` rows on one rank."""
    rows_per_expert = rows / active_experts
    up, down = (
        replace(gemm(rows_per_expert, inputs, outputs, weights, groups=active_experts), kind="experts")
        for inputs, outputs in ((hidden, 2 * intermediate), (intermediate, hidden))
    )
    return [up, elementwise(rows * intermediate * (4 + input_bytes(weights))), down]


def top_k(tokens: float, experts: int) -> KernelWork:
    """Returns the kernel that selects experts by the router's scores, which it reads twice in FP32."""
    return elementwise(tokens * experts * 8)


def permutation(tokens: float, rows: float, hidden: int, weights: NumberFormat) -> list[KernelWork]:
    """Returns the kernels that sort `tokens` received tokens into `rows` rows by expert, and sum the results again."""
    return [elementwise((tokens + rows) * hidden * size_bytes) for size_bytes in (input_bytes(weights), 2)]
