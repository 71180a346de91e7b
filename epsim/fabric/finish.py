"""Finish times of flows that all start together."""

import numpy as np
from numpy.typing import ArrayLike

from epsim.arrays import Floats, Ints
from epsim.errors import InputError
from epsim.fabric.sharing import NO_LINK, Paths
from epsim.fabric.stepping import Resolution, busiest_link_time, next_step


def finish_times(capacities: ArrayLike, routes: ArrayLike, sizes: ArrayLike, *, tolerance: float = 0.0) -> Floats:
    """Each flow's finish time in seconds under max-min fair sharing, all flows starting at zero.

    `capacities` is bytes/s per link, `routes` a flows x hops array of link indices padded with -1, and `sizes`
    bytes per flow. `tolerance` is the relative error allowed in the last finish time; 0 is exact for every flow.
    A flow with no bytes or no links ends at zero. Raises `InputError` for arrays that do not fit that.
    """
    rates, links, remaining = _checked(capacities, routes, sizes, tolerance)
    finish_s = np.zeros(len(remaining))
    flows = np.flatnonzero((remaining > 0) & (links != NO_LINK).any(axis=0))
    paths, remaining = Paths(links).select(flows), remaining[flows]
    resolution = Resolution.within(tolerance)
    now_s = span_s = 0.0
    while len(flows):
        bound_s = busiest_link_time(rates, paths, remaining)
        span_s = max(span_s, bound_s)
        step = next_step(rates, paths, remaining, resolution.step_length(bound_s, span_s), resolution.slack)
        finish_s[flows] = now_s + step.finish
        now_s += step.duration
        going = np.flatnonzero(np.isinf(step.finish))
        paths, flows, remaining = paths.select(going), flows[going], (remaining - step.sent)[going]
    return finish_s


def _checked(
    capacities: ArrayLike, routes: ArrayLike, sizes: ArrayLike, tolerance: float
) -> tuple[Floats, Ints, Floats]:
    """The arguments in the solver's form, where link 0 is the padding."""
    try:
        rates, hops, size_bytes = np.asarray(capacities, float), np.asarray(routes), np.asarray(sizes, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected arrays of numbers, with short routes padded with -1: {error}") from None
    if not hops.size:
        hops = np.full((len(hops) if hops.ndim else 0, 1), -1)
    if not 0 <= tolerance < 1:
        raise InputError(f"tolerance is {tolerance}; it must be at least 0 and below 1")
    if rates.ndim != 1 or not (np.isfinite(rates) & (rates > 0)).all():
        raise InputError("capacities must hold one finite rate above 0 for each link")
    if size_bytes.ndim != 1 or not (np.isfinite(size_bytes) & (size_bytes >= 0)).all():
        raise InputError("sizes must hold one finite size of 0 or more for each flow")
    if hops.ndim != 2 or len(hops) != len(size_bytes) or hops.dtype.kind not in "iu":
        raise InputError(f"routes must be integers, {len(size_bytes)} flows x hops; got {hops.dtype} {hops.shape}")
    if ((hops < -1) | (hops >= len(rates))).any():
        raise InputError(f"routes must hold link indices from 0 to {len(rates) - 1}, or -1 as padding")
    return np.concatenate([[np.inf], rates]), hops.T.astype(np.int64) + 1, size_bytes
