"""Computes the max-min fair rates of flows that share links, by water-filling."""

from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Bools, Floats, Ints, true_indices

NO_LINK = 0
"""The link index that pads short routes. Its capacity must be infinite."""


@dataclass(frozen=True, slots=True)
class FlowPaths:
    """The links that a set of flows cross. Both arrays are hops x flows."""

    links: Ints
    weights: Floats | None = None
    """The bytes on each hop per byte of the flow, or None if all are 1. They differ where a forwarder fans out."""

    def select(self, flows: Bools | Ints) -> "FlowPaths":
        """Returns the paths of the flows given by a mask or by indices."""
        index = true_indices(flows) if flows.dtype == bool else flows
        weights = None if self.weights is None else self.weights.take(index, axis=1)
        return FlowPaths(self.links.take(index, axis=1), weights)

    def drop_hops(self, ignored_links: Bools) -> "FlowPaths":
        """Returns the paths without the hops at which every flow crosses an ignored link.

        The mask's last element also applies to all link indices beyond its end.
        """
        kept = ~ignored_links.take(self.links, mode="clip").all(axis=1)
        return FlowPaths(self.links[kept], None if self.weights is None else self.weights[kept])

    def load_per_hop(self, amounts: Floats) -> Floats:
        """Returns, as hops x flows, the load that one amount per flow puts on each hop."""
        if self.weights is None:
            return amounts[np.newaxis].repeat(len(self.links), axis=0)
        return self.weights * amounts

    def load_per_link(self, amounts: Floats | None, num_links: int) -> Floats:
        """Returns the total load that one amount per flow puts on each link. None stands for 1 per flow."""
        per_hop = self.weights if amounts is None else self.load_per_hop(amounts)
        flat = None if per_hop is None else per_hop.ravel()
        return np.bincount(self.links.ravel(), flat, num_links).astype(float, copy=False)

    @staticmethod
    def concatenate(parts: "list[FlowPaths]") -> "FlowPaths":
        """Returns the flows of all parts in order, padded to the longest route."""
        if len(parts) == 1:
            return parts[0]
        shape = max(len(part.links) for part in parts), sum(part.links.shape[1] for part in parts)
        links = np.full(shape, NO_LINK)
        weights = np.ones(shape) if any(part.weights is not None for part in parts) else None
        first = 0
        for part in parts:
            num_hops, num_flows = part.links.shape
            links[:num_hops, first : first + num_flows] = part.links
            if weights is not None and part.weights is not None:
                weights[:num_hops, first : first + num_flows] = part.weights
            first += num_flows
        return FlowPaths(links, weights)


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
            trial_rates = np.minimum(equal_share[paths.links].min(axis=0), demands)
            rates[flows] = trial_rates
            # Every saturated link is a bottleneck, not only the tightest one, so one round settles many flows.
            load = paths.load_per_link(trial_rates, len(remaining))
            saturated = load >= remaining * saturated_above
            can_rise = true_indices(~(saturated[paths.links].any(axis=0) | (trial_rates == demands)))
            if not len(can_rise):
                return rates
            paths, flows, demands = paths.select(can_rise), flows[can_rise], demands[can_rise]
            remaining = np.maximum(remaining - load + paths.load_per_link(trial_rates[can_rise], len(remaining)), 0)
