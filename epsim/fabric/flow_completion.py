"""Computes the finish times of flows that all start at the same time."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from epsim._util.arrays import Floats, Ints
from epsim._util.errors import InputError
from epsim.fabric.flow_paths import NO_LINK, FlowPaths
from epsim.fabric.time_steps import TimeResolution, busiest_link_time, solve_step

_MIN_VALUE, _MAX_VALUE = 1e-100, 1e100
"""Between these limits no time overflows and no share rounds to zero. Either would keep a flow from ever finishing."""


def finish_times(capacities: ArrayLike, routes: ArrayLike, sizes: ArrayLike, *, tolerance: float = 0.0) -> Floats:
    """Returns each flow's finish time in seconds under max-min fair sharing, when all flows start at time zero.

    `capacities` holds bytes/s per link, `routes` is a flows x hops array of link indices padded with -1, and `sizes`
    holds bytes per flow. `tolerance` is the relative error allowed in the last finish time; 0 is exact for every flow.
    A flow with no bytes or no links finishes at time zero. Raises `InputError` if an argument is not of this form.
    """
    link_bytes_s, links, remaining_bytes = _parse_arguments(capacities, routes, sizes, tolerance)
    finish_s = np.zeros(len(remaining_bytes))
    flows = np.flatnonzero((remaining_bytes > 0) & (links != NO_LINK).any(axis=0))
    paths, remaining_bytes = FlowPaths(links).select(flows), remaining_bytes[flows]
    resolution = TimeResolution.from_tolerance(tolerance)
    now_s = max_bound_s = 0.0
    while len(flows):
        bound_s = busiest_link_time(link_bytes_s, paths, remaining_bytes)
        max_bound_s = max(max_bound_s, bound_s)
        length_s = resolution.step_length(bound_s, max_bound_s)
        step = solve_step(link_bytes_s, paths, remaining_bytes, length_s, resolution.slack)
        finish_s[flows] = now_s + step.finish
        now_s += step.duration
        unfinished = np.flatnonzero(np.isinf(step.finish))
        paths, flows = paths.select(unfinished), flows[unfinished]
        remaining_bytes = (remaining_bytes - step.sent)[unfinished]
    return finish_s


def _parse_arguments(
    capacities: ArrayLike, routes: ArrayLike, sizes: ArrayLike, tolerance: float
) -> tuple[Floats, Ints, Floats]:
    """Checks the arguments and returns them in the solver's form: routes are hops x flows, and link 0 is padding."""
    try:
        link_bytes_s, hops, size_bytes = np.asarray(capacities, float), np.asarray(routes), np.asarray(sizes, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"capacities, routes and sizes must be arrays of numbers, with short routes padded with -1: {error}"
        ) from None
    if not hops.size:
        hops = np.full((len(hops) if hops.ndim else 0, 1), -1)
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise InputError(f"tolerance is {tolerance!r}; it must be at least 0 and below 1")
    _check_range("capacities", link_bytes_s, per="link", allow_zero=False)
    _check_range("sizes", size_bytes, per="flow", allow_zero=True)
    if hops.ndim != 2 or len(hops) != len(size_bytes) or hops.dtype.kind not in "iu":
        raise InputError(f"routes must be integers, {len(size_bytes)} flows x hops; got {hops.dtype} {hops.shape}")
    num_links = len(link_bytes_s)
    if len(unknown := hops[(hops < -1) | (hops >= num_links)]):
        raise InputError(f"routes has {unknown[0]}; it must hold link indices below {num_links}, or -1 as padding")
    return np.concatenate([[np.inf], link_bytes_s]), hops.T.astype(np.int64) + 1, size_bytes


def _check_range(name: str, values: Floats, *, per: str, allow_zero: bool) -> None:
    if values.ndim != 1:
        raise InputError(f"{name} must hold one number for each {per}; got the shape {values.shape}")
    in_range = ((values >= _MIN_VALUE) & (values <= _MAX_VALUE)) | ((values == 0) & allow_zero)
    if len(invalid := np.flatnonzero(~in_range)):
        allowed = f"{'0, or ' if allow_zero else ''}from {_MIN_VALUE:g} to {_MAX_VALUE:g}"
        raise InputError(f"{name}[{invalid[0]}] is {values[invalid[0]]:g}; it must be {allowed}")
