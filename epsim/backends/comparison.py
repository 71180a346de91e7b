"""Holds a prediction to a measurement."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from epsim._util.arrays import Ints
from epsim.formats.result import Result

SILENCES = ("deadline-passed", "peer-died", "peer-never-signalled")
"""These look alike from the other ranks: a wait for one peer reaches its deadline."""
REPRODUCED_BY = {
    **dict.fromkeys(SILENCES, "gpu-wait-timeout"),
    "doorbell-not-rung": "doorbell-not-rung",
    "fabric-not-permitted": "gpu-fabric-handle",
    "needs-nvshmem": "gpu-no-rdma",
    "rdma-hint-without-nvshmem": "gpu-no-rdma",
    "sm90-check-misses-build": "gpu-no-rdma",
    "qp-check-without-rdma": "gpu-qp-check",
    "too-few-qps": "gpu-qp-check",
    "peer-needs-rdma": "gpu-rank-failed",
}
"""The predicted failures that a run on a GPU can meet, and what the run calls each."""


def cause(result: Result) -> str | None:
    return None if result.outcome == "ok" else result.findings[0].id


def explained(measured: Result, predicted: Result, *, faulty: Collection[int]) -> Result:
    """Where the run stopped at the predicted step, its finding becomes the library's, with what the GPU showed."""
    if measured.outcome == "ok" or cause(measured) != REPRODUCED_BY.get(cause(predicted) or ""):
        return measured
    seen, known = measured.findings[0], predicted.findings[0]
    # A rank can die of anything, so it must have printed the predicted line.
    if seen.id == "gpu-rank-failed" and known.signature not in seen.message:
        return measured
    # Likewise a wait can outlast anyone.
    if seen.id == "gpu-wait-timeout" and not any(re.search(rf" rank {rank}\b", seen.message) for rank in faulty):
        return measured
    message = seen.message if seen.id == known.id else f"{known.message.removesuffix('.')}.\n{seen.message}"
    findings = (known.model_copy(update={"message": message, "inferred": False}), *measured.findings[1:])
    # The kernels' watchdog also ends a wait for which the library has no deadline.
    return measured.model_copy(update={"outcome": predicted.outcome, "findings": findings})


def disagreements(measured: Result, predicted: Result, *, tolerance: float | None) -> Iterator[str]:
    if measured.outcome != predicted.outcome:
        yield f"predicted {predicted.outcome}, measured {measured.outcome}"
    elif cause(measured) != cause(predicted):
        yield f"predicted the cause {cause(predicted)}, measured {cause(measured)}"
    for name, phase in measured.phases.items():
        model = predicted.phases.get(name)
        if (
            tolerance
            and phase.time_us
            and model
            and model.time_us
            and abs(model.time_us / phase.time_us - 1) > tolerance
        ):
            yield (
                f"{name} was predicted at {model.time_us:.1f} us and measured at {phase.time_us:.1f} us, "
                f"beyond the tolerance of {tolerance:.0%}"
            )


def stranded_disagreements(measured: Ints, predicted: Ints) -> Iterator[str]:
    """Both are ranks x peers x QPs."""
    if len(differing := np.argwhere(measured != predicted)):
        rank, peer, qp = differing[0]
        yield (
            f"rank {rank}, QP {qp} to rank {peer}: predicted {predicted[rank, peer, qp]} stranded, "
            f"measured {measured[rank, peer, qp]}; {len(differing)} QPs differ"
        )
