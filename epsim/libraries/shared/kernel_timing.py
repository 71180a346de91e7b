"""Delays and SM rate limits that several libraries' kernels share."""

import math

from epsim.job.job import AnyJob
from epsim.job.time_model_constants import STRAGGLE_US
from epsim.protocol import Limit


def rank_count_delay_us(job: AnyJob) -> float:
    """Returns the empirical delay at the start of a kernel, which is a fitted constant times log2(EP size).

    Every rank sleeps for this same time. No rank is simulated as starting later than another.
    """
    return job.constant(STRAGGLE_US) * math.log2(job.workload.ep)


def sm_limit(name: str, num_sms: int, token_bytes: float, *, token_us: float) -> Limit:
    """Returns the rate limit of `num_sms` SMs that each take `token_us` to move a token of `token_bytes`."""
    return Limit(name, num_sms * token_bytes / token_us / 1e3)


def copy_us(size_bytes: float, gbytes_s: float) -> float:
    """Returns the time that copying `size_bytes` takes at a rate of `gbytes_s` GB/s."""
    return size_bytes / gbytes_s / 1e3
