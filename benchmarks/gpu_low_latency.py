"""Times low-latency dispatch and combine on this host, against the rate of a plain device copy.

python benchmarks/gpu_low_latency.py --ep 2 8 --tokens 128
"""

import argparse
import itertools
import statistics
import sys

import numpy as np

from epsim.errors import UnavailableError
from epsim.gpu import Machine, detect
from epsim.gpu.backend import measure
from epsim.gpu.launch import exclusive_turn
from epsim.gpu.shape import Shape
from epsim.gpu.trial import Trial
from epsim.result import Result

FORMULA = """\
bytes a rank = tokens x (2 x hidden + 3 x topk x message): a token is read or written once, and each
message is written to its slot, read from it, and written to (or read from) the packed tensor.
% of copy = bytes of the ranks on one GPU / call time / copy rate, which also counts reads and writes."""


def uniform_trial(shape: Shape) -> Trial:
    scores = np.random.default_rng(0).random((shape.ep, shape.max_tokens, shape.experts))
    return Trial(shape=shape, topk_idx=scores.argsort(axis=2)[..., : shape.topk].tolist())


def copy_bytes_per_us() -> float:
    import torch

    source = torch.randint(256, (2**30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
    for mark in marks:
        target.copy_(source)
        mark.record()
    torch.cuda.synchronize()
    time_ms = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return 2 * source.nbytes / (time_ms * 1e3)


def print_rows(shape: Shape, result: Result, machine: Machine, copy_rate: float) -> None:
    label = f"{shape.ep:3} {shape.max_tokens:6} {'fp8' if shape.use_fp8 else 'bf16':5}"
    if result.outcome != "ok":
        print(label, f"{result.outcome}: {result.findings[0].message}")
        return
    for name, message_bytes in (("dispatch", shape.dispatch_message_bytes), ("combine", shape.token_bytes)):
        phase = result.phases[name]
        rank_bytes = shape.max_tokens * (shape.token_bytes + 3 * shape.topk * message_bytes)
        share = machine.ranks_per_gpu(shape.ep) * rank_bytes / phase.time_us / copy_rate
        p10, p90 = phase.range_us
        print(f"{label} {name:8} {phase.time_us:8.1f} {p10:8.1f} {p90:8.1f} {phase.kernel_us:9.1f} {share:9.0%}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ep", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--tokens", type=int, nargs="+", default=[128])
    parser.add_argument("--dtype", choices=["fp8", "bf16"], nargs="+", default=["fp8", "bf16"])
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--topk", type=int, default=8)
    args = parser.parse_args()
    model = {"hidden": args.hidden, "experts": args.experts, "topk": args.topk}
    shapes = [
        Shape(ep=ep, max_tokens=tokens, use_fp8=dtype == "fp8", **model)
        for ep, tokens, dtype in itertools.product(args.ep, args.tokens, args.dtype)
    ]
    try:
        machine = detect()
        results = measure([uniform_trial(shape) for shape in shapes], machine)
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 3
    with exclusive_turn():
        copy_rate = copy_bytes_per_us()

    print(f"{machine.num_gpus} x {machine.gpu_name}, copy rate {copy_rate / 1e3:.0f} GB/s\n{FORMULA}\n")
    print(" ep tokens dtype phase     call_us      p10      p90 kernel_us % of copy")
    for shape, result in zip(shapes, results, strict=True):
        print_rows(shape, result, machine, copy_rate)
    return int(any(result.outcome != "ok" for result in results))


if __name__ == "__main__":
    sys.exit(main())
