"""Computes the max-min fair rates of flows that share links, by water-filling."""

import numpy as np

from epsim._util.arrays import Floats, true_indices
from epsim.fabric.flow_paths import FlowPaths


def max_min_rates(capacities: Floats, paths: FlowPaths, demands: Floats, slack: float) -> Floats:
    """Returns each flow's rate, at most its demand, such that no rate could rise without a lower one falling.

    A link counts as saturated once at most the fraction `slack` of its remaining capacity is unused.
    """
    rates = np.empty_like(demands)
    flows = np.arange(len(demands))
    remaining = capacities.copy()
    saturated_above = 1 - max(slack, 1e-11)
    with np.errstate(divide="ignore", invalid="ignore"):
        while True:
            equal_share = remaining / paths.load_per_link(None, len(remaining))
            trial_rates = np.minimum(paths.reduce_per_flow(np.minimum, equal_share), demands)
            rates[flows] = trial_rates
            # Every saturated link is a bottleneck, not only the tightest one, so one round settles many flows.
            load = paths.load_per_link(trial_rates, len(remaining))
            is_held = paths.reduce_per_flow(np.logical_or, load >= remaining * saturated_above)
            can_rise = true_indices(~(is_held | (trial_rates == demands)))
            if not len(can_rise):
                return rates
            paths, flows, demands = paths.select(can_rise), flows.take(can_rise), demands.take(can_rise)
            rising_load = paths.load_per_link(trial_rates.take(can_rise), len(remaining))
            remaining = np.maximum(remaining - load + rising_load, 0)
