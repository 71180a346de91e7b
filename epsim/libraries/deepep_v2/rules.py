"""DeepEP V2's checks."""

import numpy as np
from packaging.version import Version

from epsim.libraries.deepep_errors import host, python
from epsim.libraries.deepep_v2.settings import V2Job
from epsim.libraries.rules import Rules, verbatim

rules = Rules[V2Job](source="DeepEP dd758ca, csrc/elastic/buffer.hpp and csrc/kernels/backend/nccl.cu")


@rules.add(
    "nccl-too-old",
    verbatim,
    "",
    fix="Install NCCL 2.30.4 or later. torch up to 2.13 pins an older one, so override its pin.",
    source="DeepEP dd758ca, README.md",
)
def _(job: V2Job) -> str | None:
    """NCCL is 2.30.4 or later."""
    return f"V2 does not build against NCCL {job.stack.nccl}" if job.stack.nccl < Version("2.30.4") else None


@rules.add("gin-unavailable", host, "NCCL GIN is unavailable.", fix="Give every rank an RDMA NIC on one network.")
def _(job: V2Job) -> str | None:
    """GIN is available."""
    joined = job.topology.on_one_network(0, np.arange(job.workload.ep)).all()
    return None if joined else "GIN needs RDMA NICs on one network, even for ranks of one node"


@rules.add("too-few-qps", python, "Allocated QPs are not enough", fix="Raise num_allocated_qps, or lower num_qps.")
def _(job: V2Job) -> str | None:
    """`num_qps` is at most `num_allocated_qps`."""
    used, allocated = job.options.num_qps, job.options.num_allocated_qps
    return f"{used} QPs asked for, and {allocated} allocated" if used > allocated else None
