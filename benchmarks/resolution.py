"""What the engine's shortcuts cost in accuracy, against its own slow references: `python benchmarks/resolution.py`."""

from itertools import product
from typing import Any

import numpy as np

import epsim
from epsim.backends.sim.predict import predict
from epsim.engine.world import EXACT, World
from epsim.inputs.resolve import resolve
from epsim.studies.parallel import parallel_map

Case = tuple[str, int, int, dict[str, Any]]
NVL_RING = "num_max_nvl_chunked_send_tokens", "num_max_nvl_chunked_recv_tokens"
TOKENS = 4, 32, 256


def normal(eps: tuple[int, ...], *options: dict[str, Any]) -> list[Case]:
    return [("normal", *case) for case in product(eps, TOKENS, options)]


GROUPS = {
    "steps against exact sharing, low latency": [
        ("low_latency", *case, {}) for case in product((4, 8, 16, 32), TOKENS)
    ],
    "lanes against chunks, in a node": normal((2, 4, 8), {"num_sms": 4}, {"num_sms": 20}),
    "lanes against chunks, PCIe path": normal((2, 4, 8), {"num_sms": 4, "allow_nvlink_for_normal_mode": False}),
    "lanes against chunks, across nodes": normal((16,), {"num_sms": 4}, {"num_sms": 12}),
    "lanes against chunks, rings of 1 or 2 chunks": normal(
        (2, 4, 8), *({"num_sms": 4, **dict(zip(NVL_RING, ring, strict=True))} for ring in ((6, 7), (4, 8)))
    ),
}


def errors(case: Case) -> list[float]:
    mode, ep, tokens, options = case
    workload = {"model": "deepseek-v3", "mode": mode, "ep": ep, "tokens": tokens}
    keys = {"cluster": {"topology": "h100-ib"}, "stack": {"options": options}, "workload": workload}
    job = resolve(epsim.Scenario.parse(keys))
    reference = predict(job, World(job, by_chunk=True) if mode == "normal" else World(job, resolution=EXACT))
    return [abs(phase.kernel_us / reference.phases[name].kernel_us - 1) for name, phase in predict(job).phases.items()]


if __name__ == "__main__":
    for name, cases in GROUPS.items():
        off = np.ravel(list(parallel_map(errors, cases, name)))
        print(f"{name}: {sum(off <= 0.05)} of {len(off)} within 5%, median {np.median(off):.1%}, worst {off.max():.1%}")
