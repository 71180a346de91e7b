"""Measures the error of the engine's fast models against its slow references: `python benchmarks/resolution.py`."""

from itertools import product
from typing import Any

import numpy as np

import epsim
from epsim.backends.sim.predict import predict
from epsim.engine.world import EXACT, World
from epsim.inputs.resolve import resolve
from epsim.studies.parallel import parallel_map

Case = tuple[str, int, int, dict[str, Any]]
"""The mode, the EP size, the tokens per rank and the library's options."""
NVL_RING_OPTIONS = "num_max_nvl_chunked_send_tokens", "num_max_nvl_chunked_recv_tokens"
TOKENS_PER_RANK = 4, 32, 256


def normal_mode_cases(ep_sizes: tuple[int, ...], *options: dict[str, Any]) -> list[Case]:
    return [("normal", *case) for case in product(ep_sizes, TOKENS_PER_RANK, options)]


CASE_GROUPS = {
    "time steps against exact sharing, low latency": [
        ("low_latency", *case, {}) for case in product((4, 8, 16, 32), TOKENS_PER_RANK)
    ],
    "flows against chunks, in a node": normal_mode_cases((2, 4, 8), {"num_sms": 4}, {"num_sms": 20}),
    "flows against chunks, PCIe path": normal_mode_cases(
        (2, 4, 8), {"num_sms": 4, "allow_nvlink_for_normal_mode": False}
    ),
    "flows against chunks, across nodes": normal_mode_cases((16,), {"num_sms": 4}, {"num_sms": 12}),
    "flows against chunks, rings of 1 or 2 chunks": normal_mode_cases(
        (2, 4, 8), *({"num_sms": 4, **dict(zip(NVL_RING_OPTIONS, ring, strict=True))} for ring in ((6, 7), (4, 8)))
    ),
}


def kernel_time_errors(case: Case) -> list[float]:
    """Returns the fast model's relative error in the kernel time of each call."""
    mode, ep, tokens, options = case
    workload = {"model": "deepseek-v3", "mode": mode, "ep": ep, "tokens": tokens}
    keys = {"cluster": {"topology": "h100-ib"}, "stack": {"options": options}, "workload": workload}
    job = resolve(epsim.Scenario.parse(keys))
    reference = predict(job, World(job, by_chunk=True) if mode == "normal" else World(job, resolution=EXACT))
    return [abs(phase.kernel_us / reference.phases[name].kernel_us - 1) for name, phase in predict(job).phases.items()]


if __name__ == "__main__":
    for name, cases in CASE_GROUPS.items():
        errors = np.ravel(list(parallel_map(kernel_time_errors, cases, name)))
        print(
            f"{name}: {sum(errors <= 0.05)} of {len(errors)} within 5%,"
            f" median error {np.median(errors):.1%}, worst error {errors.max():.1%}"
        )
