"""Compares the speed of epsim's kernels with a device copy and with plain torch, and checks it against targets.

It uses DeepSeek-V3's shape in both modes, with all ranks on one GPU. The exit status is 1 if a target is missed.

python benchmarks/gpu_targets.py --ep 8
"""

import argparse
import itertools
import statistics
import sys

import numpy as np

from epsim import Scenario
from epsim._util.errors import UnavailableError
from epsim.backends.gpu import build_trial, detect
from epsim.backends.gpu.buffer_layout_and_limits import NormalLayout
from epsim.backends.gpu.launch.rank_processes import hold_gpu_lock
from epsim.backends.gpu.map_to_machine import map_to_machine
from epsim.backends.gpu.run_trials import measure

TOKENS = {"normal": 4096, "low_latency": 128}
MIN_SHARE_OF_COPY_RATE = {"normal": 0.75, "low_latency": 0.60}
MIN_SPEEDUP = 2.0
# Two chunks per ring keep the slots in the L2 cache. DeepEP's default of 6 and 256 is sized for NVLink's latency.
OPTIONS = {"normal": {"num_max_nvl_chunked_send_tokens": 12, "num_max_nvl_chunked_recv_tokens": 24}, "low_latency": {}}
METHOD = """\
bytes = tokens x token + 3 x messages x message. A token is read (or its sum written) once, and each message is
written to its slot, read from it, and written to (or read from) the output. There is a message for each
token and expert in low-latency mode, and for each token and rank in normal mode.
share of copy rate = bytes of all ranks / time of the whole call / copy rate, which also counts reads and writes.
torch does all ranks' work in one process: gather, an all-to-all of plain copies, and regroup or sum."""


def median_us(call, repeats=10):
    """Returns the median GPU time of `call`, after three warm-up calls."""
    import torch

    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 3)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events[2:]))


def copy_bytes_per_us():
    """Returns the GPU's copy rate, counting both the bytes read and the bytes written."""
    import torch

    source = torch.randint(256, (2**30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_us(lambda: target.copy_(source))


def time_torch_us(trial):
    """Times the two phases as a plain torch MoE layer would run them.

    Every index is known beforehand, and all ranks share each launch.
    """
    import torch

    from epsim.backends.gpu.rank.torch_reference import cast_for_dispatch

    layout, is_normal = trial.layout, isinstance(trial.layout, NormalLayout)
    topk_idx = torch.tensor(trial.topk_idx, device="cuda").flatten(0, 1)
    x = torch.randn((len(topk_idx), layout.hidden), device="cuda").bfloat16()
    weights = torch.rand(topk_idx.size(), device="cuda")
    ranks = topk_idx // layout.num_local_experts
    if is_normal:
        _, tokens = (ranks.unsqueeze(0) == torch.arange(layout.ep, device="cuda")[:, None, None]).any(2).nonzero().T
        columns = [*cast_for_dispatch(x, use_fp8=layout.use_fp8), topk_idx.int(), weights]
    else:
        by_rank = ranks.flatten().argsort(stable=True)
        tokens, by_expert = by_rank // layout.topk, topk_idx.flatten()[by_rank].argsort(stable=True)
        unsorted, gains = by_expert.argsort(), weights.flatten()[by_rank, None]
    results = torch.randn((len(tokens), layout.hidden), device="cuda").bfloat16()

    def dispatch():
        for column in columns if is_normal else cast_for_dispatch(x, use_fp8=layout.use_fp8):
            if column.numel():
                arrived = column.view(torch.int32).index_select(0, tokens).clone()
                arrived = arrived if is_normal else arrived.index_select(0, by_expert)

    def combine():
        arrived = (results if is_normal else results.index_select(0, unsorted)).clone()
        terms = arrived.float() if is_normal else arrived * gains
        torch.zeros_like(x, dtype=torch.float32).index_add_(0, tokens, terms).bfloat16()

    return {"dispatch": median_us(dispatch), "combine": median_us(combine)}


def moved_bytes(trial):
    """Returns the bytes that all ranks read and write in each call, as `METHOD` counts them."""
    layout, is_normal = trial.layout, isinstance(trial.layout, NormalLayout)
    ranks = np.array(trial.topk_idx).reshape(-1, layout.topk) // layout.num_local_experts
    messages = sum(len(set(row)) for row in ranks.tolist()) if is_normal else ranks.size
    input_bytes = layout.dispatch_message_bytes if is_normal else layout.token_bytes  # In normal mode the caller casts.
    return {
        "dispatch": len(ranks) * input_bytes + 3 * messages * layout.dispatch_message_bytes,
        "combine": (len(ranks) + 3 * messages) * layout.token_bytes,
    }


def build_trials(ep, machine):
    for mode, dtype in itertools.product(TOKENS, ("fp8", "bf16")):
        workload = {"model": "deepseek-v3", "mode": mode, "ep": ep, "tokens": TOKENS[mode], "dispatch_dtype": dtype}
        scenario = Scenario.parse({"workload": workload, "stack": {"options": OPTIONS[mode]}})
        trial = build_trial.build_trial(map_to_machine(scenario, machine), machine)
        yield trial.model_copy(update={"qp_check": None})


def print_report(trials, results):
    """Prints a row for each phase and one for both, and returns whether every target is met."""
    with hold_gpu_lock():
        copy_rate, baselines = copy_bytes_per_us(), [time_torch_us(trial) for trial in trials]
    print(f"copy rate {copy_rate / 1e3:.0f} GB/s\n{METHOD}\n")
    print("mode        dtype phase    time (us) p10 (us) p90 (us) share of copy rate torch (us) speedup")
    all_met = True
    for trial, result, baseline in zip(trials, results, baselines, strict=True):
        mode = "normal" if isinstance(trial.layout, NormalLayout) else "low_latency"
        label = f"{mode:11} {'fp8' if trial.layout.use_fp8 else 'bf16':5}"
        if result.outcome != "ok":
            print(label, f"{result.outcome}: {result.findings[0].message}")
            all_met = False
            continue
        rows = {
            name: np.array([phase.time_us, *phase.range_us, moved_bytes(trial)[name], baseline[name]])
            for name, phase in result.phases.items()
        }
        for name, (time_us, p10, p90, size_bytes, baseline_us) in (rows | {"both": sum(rows.values())}).items():
            share, speedup = size_bytes / time_us / copy_rate, baseline_us / time_us
            missed = share < MIN_SHARE_OF_COPY_RATE[mode] or speedup < MIN_SPEEDUP
            all_met &= not missed
            print(
                f"{label} {name:8} {time_us:9.1f} {p10:8.1f} {p90:8.1f} "
                f"{share:18.0%} {baseline_us:10.0f} {speedup:6.1f}x{'  below target' if missed else ''}"
            )
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ep", type=int, default=8)
    ep = parser.parse_args().ep
    try:
        machine = detect().first_gpu()
        trials = list(build_trials(ep, machine))
        results = measure(trials, machine)
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 3
    print(f"{ep} ranks on one {machine.gpu_name}", end=", ")
    return 0 if print_report(trials, results) else 1


if __name__ == "__main__":
    sys.exit(main())
