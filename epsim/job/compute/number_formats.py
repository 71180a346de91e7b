"""The formats in which weights and the KV cache are stored, and the precision in which each is multiplied."""

from dataclasses import dataclass
from typing import Literal

from epsim._util.errors import InputError, did_you_mean

Precision = Literal["bf16", "fp8", "fp4", "fp4_by_fp8"]
"""`fp4_by_fp8` multiplies 4-bit weights with FP8 inputs at the FP8 rate, which only a GPU with FP4 can."""


@dataclass(frozen=True)
class NumberFormat:
    name: str
    size_bytes: float
    """The size of one element. That of a 4-bit format includes the scales."""
    precision: Precision
    """The precision of the multiplication, on a GPU that has it. Any other GPU uses BF16."""


BF16 = NumberFormat("bf16", 2, "bf16")
FP8 = NumberFormat("fp8", 1, "fp8")
NVFP4 = NumberFormat("nvfp4", 0.5625, "fp4")
MXFP4 = NumberFormat("mxfp4", 0.53125, "fp4_by_fp8")

WEIGHT_FORMATS = {each.name: each for each in (BF16, FP8, NVFP4, MXFP4)} | {
    "fp8_block": FP8,
    "fp4": NVFP4,
    "w4a8_mxfp4_mxfp8": MXFP4,
    "w4a16_mxfp4": NumberFormat("w4a16_mxfp4", MXFP4.size_bytes, "bf16"),
}
KV_FORMATS = {each.name: each for each in (BF16, FP8)}


def find_format(name: str, formats: dict[str, NumberFormat]) -> NumberFormat:
    """Returns the format of that name, in any letter case. Raises `InputError`."""
    if (spelling := name.strip().lower().replace("-", "_")) not in formats:
        raise InputError(f"{name!r} is not a known format. {did_you_mean(spelling, formats)}")
    return formats[spelling]


def format_of_bits(bits: int) -> NumberFormat:
    """Returns a format with exactly that many bits per element."""
    named = {8: FP8, 16: BF16}
    return named.get(bits) or NumberFormat(f"{bits}-bit", bits / 8, "fp4" if bits == 4 else "bf16")


def attention_format(experts: NumberFormat) -> NumberFormat:
    """Returns the format of the attention weights, which published 4-bit checkpoints leave wider than the experts.

    NVFP4 checkpoints keep some projections in BF16 and others in 4 bits, which is about as large and as fast as FP8.
    """
    if experts.size_bytes >= 1:
        return experts
    return FP8 if experts.precision == "fp4" else BF16
