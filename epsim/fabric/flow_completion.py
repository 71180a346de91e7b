"""Finish times of flows that all start together."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from epsim._util.arrays import Floats, Ints
from epsim._util.errors import InputError
from epsim.fabric.max_min_fairness import NO_LINK, Paths
from epsim.fabric.time_steps import Resolution, busiest_link_time, next_step

_SMALLEST, _LARGEST = 1e-100, 1e100
"""Between these no time overflows and no share rounds to zero. Either would leave a flow going for ever."""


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
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"expected arrays of numbers, with short routes padded with -1: {error}") from None
    if not hops.size:
        hops = np.full((len(hops) if hops.ndim else 0, 1), -1)
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise InputError(f"tolerance is {tolerance!r}; it must be at least 0 and below 1")
    _check_amounts("capacities", rates, "link", may_be_zero=False)
    _check_amounts("sizes", size_bytes, "flow", may_be_zero=True)
    if hops.ndim != 2 or len(hops) != len(size_bytes) or hops.dtype.kind not in "iu":
        raise InputError(f"routes must be integers, {len(size_bytes)} flows x hops; got {hops.dtype} {hops.shape}")
    if len(unknown := hops[(hops < -1) | (hops >= len(rates))]):
        raise InputError(f"routes has {unknown[0]}; it must hold link indices below {len(rates)}, or -1 as padding")
    return np.concatenate([[np.inf], rates]), hops.T.astype(np.int64) + 1, size_bytes


def _check_amounts(name: str, values: Floats, each: str, *, may_be_zero: bool) -> None:
    if values.ndim != 1:
        raise InputError(f"{name} must hold one number for each {each}; got the shape {values.shape}")
    fits = ((values >= _SMALLEST) & (values <= _LARGEST)) | ((values == 0) & may_be_zero)
    if len(wrong := np.flatnonzero(~fits)):
        rule = f"{'0, or ' * may_be_zero}from {_SMALLEST:g} to {_LARGEST:g}"
        raise InputError(f"{name}[{wrong[0]}] is {values[wrong[0]]:g}; it must be {rule}")
