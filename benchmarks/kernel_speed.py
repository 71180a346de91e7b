"""Times epsim's kernels beside the installed DeepEP, each with its best chunks, and beside the GPU's copy rate.

All ranks share the first GPU. The exit status is 1 if epsim's kernels are over 2% slower than DeepEP in any row.

python benchmarks/kernel_speed.py
"""

import argparse
import itertools
import os
import statistics
import sys

import epsim
from epsim.backends.gpu.launch.rank_processes import hold_gpu_lock
from epsim.backends.run_and_compare import run_and_compare_all
from epsim.inputs.resolve import resolve

LEVEL = 1.02
"""Repeated runs of one setting differ by about this much."""
CHUNKS_AND_RINGS = ((4, 16), (4, 64), (4, 256), (6, 256), (8, 16), (8, 64), (8, 128), (12, 24), (16, 32), (16, 256))
COMBINE_HELD_SLOTS = 23
"""A smaller ring than a chunk and this many slots can deadlock DeepEP's combine. epsim's kernels use dispatch's."""
WORKLOADS = {
    "normal": {"model": "deepseek-v3", "ep": 8, "tokens": 4096},
    # DeepEP's low-latency grids take an SM per expert and per token, and those of all ranks must fit on the GPU.
    "low_latency": {"ep": 2, "tokens": 64, "hidden": 7168, "experts": 64, "topk": 8},
}
KERNELS = ("epsim", "installed")


def build_scenario(mode: str, dtype: str, chunk_and_ring: tuple[int, int] | None) -> epsim.Scenario:
    options = {}
    if chunk_and_ring:
        chunk, ring = chunk_and_ring
        options = {
            "num_max_nvl_chunked_send_tokens": chunk,
            "num_max_nvl_chunked_recv_tokens": ring,
            "combine": {"num_max_nvl_chunked_recv_tokens": max(ring, chunk + COMBINE_HELD_SLOTS)},
        }
    workload = WORKLOADS[mode] | {"mode": mode, "dispatch_dtype": dtype, "cached_handle": mode == "normal"}
    return epsim.Scenario.parse({"workload": workload, "stack": {"options": options}})


def moved_bytes(scenario: epsim.Scenario, phase: str) -> int:
    """A token is read or written once. A message is written to its slot, read from it, and written to its row."""
    job = resolve(scenario.override({"cluster.topology": "h100-ib"}))
    shape = job.workload
    copies = job.routing.per_rank if shape.mode == "normal" else job.routing.per_selection
    message_bytes = shape.hidden_bytes + shape.scale_bytes if phase == "dispatch" else 2 * shape.hidden
    token_bytes = message_bytes if shape.mode == "normal" else 2 * shape.hidden
    return shape.ep * shape.tokens * token_bytes + 3 * len(copies.target) * message_bytes


def copy_bytes_per_us() -> float:
    """Returns the GPU's copy rate, counting both the bytes read and the bytes written."""
    import torch

    source = torch.randint(256, (2**30,), dtype=torch.uint8, device="cuda")
    target, events = torch.empty_like(source), [torch.cuda.Event(enable_timing=True) for _ in range(13)]
    with hold_gpu_lock():
        for event in events:
            target.copy_(source)
            event.record()
        torch.cuda.synchronize()
    time_ms = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events[2:]))
    return 2 * source.nbytes / time_ms / 1e3


def main() -> int:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = [
        (mode, dtype, chunks)
        for mode, dtype in itertools.product(WORKLOADS, ("fp8", "bf16"))
        for chunks in (CHUNKS_AND_RINGS if mode == "normal" else [None])
    ]
    scenarios = [build_scenario(*setting) for setting in settings]
    try:
        results = {kernels: run_and_compare_all(scenarios, kernels) for kernels in KERNELS}
    except epsim.UnavailableError as error:
        print(error, file=sys.stderr)
        return 3
    if failed := [result for result in itertools.chain(*results.values()) if result.outcome != "ok"]:
        print(failed[0].findings[0].message, file=sys.stderr)
        return 1

    copy_rate, is_level = copy_bytes_per_us(), True
    print(f"One {results['epsim'][0].machine['gpu_name']}, whose copy rate is {copy_rate / 1e3:,.0f} GB/s.\n")
    print("| Mode | Call | At the copy rate (us) | epsim (us) | Chunk, ring | DeepEP (us) | Chunk, ring |")
    print("|---|---|---|---|---|---|---|")
    for mode, (phase, dtype) in itertools.product(
        WORKLOADS, (("dispatch", "fp8"), ("dispatch", "bf16"), ("combine", "bf16"))
    ):
        rows = [idx for idx, setting in enumerate(settings) if setting[:2] == (mode, dtype)]
        best = [min((results[kernels][idx].phases[phase].time_us, idx) for idx in rows) for kernels in KERNELS]
        cells = [f"{time_us:,.0f} | {', '.join(map(str, settings[idx][2] or ['-']))}" for time_us, idx in best]
        floor_us = moved_bytes(scenarios[rows[0]], phase) / copy_rate
        print(f"| {mode} | {dtype.upper()} {phase} | {floor_us:,.0f} | {' | '.join(cells)} |")
        is_level &= best[0][0] <= LEVEL * best[1][0]
    return int(not is_level)


if __name__ == "__main__":
    sys.exit(main())
