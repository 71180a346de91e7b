"""Max-min fair sharing of links between flows, by water-filling."""

from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Bools, Floats, Ints

NO_LINK = 0
"""Pads short routes. Its capacity must be infinite."""


@dataclass(frozen=True, slots=True)
class Paths:
    """The links that a set of flows cross, as hops x flows."""

    links: Ints
    weights: Floats | None = None
    """Bytes put on each hop for a byte of the flow, where that is not 1: a forwarder may fan a token out."""

    def select(self, flows: Bools | Ints) -> "Paths":
        index = np.flatnonzero(flows) if flows.dtype == bool else flows
        weights = None if self.weights is None else self.weights.take(index, axis=1)
        return Paths(self.links.take(index, axis=1), weights)

    def without(self, unwanted: Bools) -> "Paths":
        """Drops each hop at which every flow crosses an `unwanted` link. Links past its end are as its last."""
        hops = ~unwanted.take(self.links, mode="clip").all(axis=1)
        return Paths(self.links[hops], None if self.weights is None else self.weights[hops])

    def on_hops(self, amounts: Floats) -> Floats:
        """What `amounts`, one a flow, put on each hop."""
        if self.weights is None:
            return amounts[np.newaxis].repeat(len(self.links), axis=0)
        return self.weights * amounts

    def load(self, amounts: Floats | None, num_links: int) -> Floats:
        """What `amounts`, one a flow and 1 if None, add up to on each link."""
        on_hops = self.weights if amounts is None else self.on_hops(amounts)
        flat = None if on_hops is None else on_hops.ravel()
        return np.bincount(self.links.ravel(), flat, num_links).astype(float, copy=False)

    @staticmethod
    def join(parts: "list[Paths]") -> "Paths":
        """The flows of all parts, side by side."""
        if len(parts) == 1:
            return parts[0]
        shape = max(len(part.links) for part in parts), sum(part.links.shape[1] for part in parts)
        links = np.full(shape, NO_LINK)
        weights = np.ones(shape) if any(part.weights is not None for part in parts) else None
        first = 0
        for part in parts:
            hops, flows = part.links.shape
            links[:hops, first : first + flows] = part.links
            if weights is not None and part.weights is not None:
                weights[:hops, first : first + flows] = part.weights
            first += flows
        return Paths(links, weights)


def fair_shares(capacities: Floats, paths: Paths, demands: Floats, slack: float) -> Floats:
    """What each flow gets, at most its demand, such that none could get more without a poorer one losing.

    A link counts as full once no more than the fraction `slack` of what it had left is unused.
    """
    shares = np.empty_like(demands)
    flows = np.arange(len(demands))
    left = capacities.copy()
    full_above = 1 - max(slack, 1e-11)
    with np.errstate(divide="ignore", invalid="ignore"):
        while True:
            equal_split = left / paths.load(None, len(left))
            offers = np.minimum(equal_split[paths.links].min(axis=0), demands)
            shares[flows] = offers
            # Every full link is a bottleneck, not only the tightest, so one round settles many.
            offered = paths.load(offers, len(left))
            full = offered >= left * full_above
            rising = np.flatnonzero(~(full[paths.links].any(axis=0) | (offers == demands)))
            if not len(rising):
                return shares
            paths, flows, demands = paths.select(rising), flows[rising], demands[rising]
            left = np.maximum(left - offered + paths.load(offers[rising], len(left)), 0)
