"""Measures how much slower arithmetic is under a steady load than in a short benchmark. It needs a GPU and torch.

Run `python benchmarks/sustained_speed.py`. The result is the estimate from which `sustained_slowdown` is fitted.
"""

import statistics
import time
from collections.abc import Callable

import torch

BURST_CALLS, BURSTS, IDLE_S, STEADY_S = 10, 5, 1.0, 8.0


def mean_us(kernel: Callable[[], object], calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    kernel()
    start.record()
    for _ in range(calls):
        kernel()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / calls


def burst_and_steady_us(kernel: Callable[[], object]) -> tuple[float, float]:
    bursts_us = []
    for _ in range(BURSTS):
        time.sleep(IDLE_S)
        bursts_us.append(mean_us(kernel, BURST_CALLS))
    deadline_s, steady_us = time.monotonic() + STEADY_S, []
    while time.monotonic() < deadline_s:
        steady_us.append(mean_us(kernel, 200))
    return statistics.median(bursts_us), statistics.median(steady_us[len(steady_us) // 2 :])


def main() -> None:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    # These are DeepSeek-V3's output projection and its attention, for a prompt of 4,096 tokens.
    inputs, weights, heads = random(4096, 16384), random(7168, 16384).t(), random(1, 128, 4096, 128)
    fp8_inputs, fp8_weights = inputs.to(torch.float8_e4m3fn), weights.to(torch.float8_e4m3fn)
    scale, large = torch.ones((), device="cuda"), random(2**28)
    kernels = {
        "BF16 product": lambda: inputs @ weights,
        "FP8 product": lambda: torch._scaled_mm(fp8_inputs, fp8_weights, scale, scale, out_dtype=torch.bfloat16),
        "attention": lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        "memory copy": large.clone,
    }
    print(torch.cuda.get_device_name())
    for name, kernel in kernels.items():
        burst_us, steady_us = burst_and_steady_us(kernel)
        print(f"{name:<14}{burst_us:8.0f} us in a burst{steady_us:8.0f} us steadily{steady_us / burst_us:8.2f} times")


if __name__ == "__main__":
    main()
