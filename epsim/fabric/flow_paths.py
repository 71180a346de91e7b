"""The links that flows cross, and the sums and minima along them that the solver needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Bools, Floats, Ints, find_equal_runs, true_indices

NO_LINK = 0
"""The link index that pads short routes. Its capacity must be infinite."""
_MIN_FLOWS_FOR_RUNS, _MIN_MEAN_RUN = 20_000, 8


@dataclass(frozen=True)
class LinkGroups:
    """Links of infinite capacity that each stand for several real links, which many flows cross together."""

    links: Ints
    members: Ints
    """The real links, as hops x groups."""

    @cached_property
    def memberships(self) -> tuple[Ints, Ints]:
        """Each member without the padding, and the link of its group."""
        groups, hops = self.members.T.nonzero()
        return self.members[hops, groups], self.links[groups]


@dataclass(frozen=True)
class FlowPaths:
    """The links that a set of flows cross. Both arrays are hops x flows."""

    links: Ints
    weights: Floats | None = None
    """The bytes on each hop per byte of the flow, or None if all are 1. They differ where a forwarder fans out."""
    groups: LinkGroups | None = None
    """The groups that `links` may hold. A flow that crosses a group crosses each of its members."""

    def select(self, flows: Bools | Ints) -> "FlowPaths":
        """Returns the paths of the flows given by a mask or by indices."""
        index = true_indices(flows) if flows.dtype == bool else flows
        weights = None if self.weights is None else self.weights.take(index, axis=1)
        return FlowPaths(self.links.take(index, axis=1), weights, self.groups)

    def drop_hops(self, ignored_links: Bools) -> "FlowPaths":
        """Returns the paths without the hops at which every flow crosses an ignored link.

        The mask's last element also applies to all link indices beyond its end.
        """
        kept = ~ignored_links.take(self.links, mode="clip").all(axis=1)
        if kept.all():
            return self
        return FlowPaths(self.links[kept], None if self.weights is None else self.weights[kept], self.groups)

    def load_per_link(self, amounts: Floats | None, num_links: int) -> Floats:
        """Returns the total load that one amount per flow puts on each link. None stands for 1 per flow."""
        load = np.zeros(num_links)
        if self.weights is not None:
            np.add.at(load, self.links.ravel(), (self.weights if amounts is None else self.weights * amounts).ravel())
        else:
            self._accumulate(np.add, load, amounts)
        return self._pass_to_members(np.add, load)

    def largest_per_link(self, amounts: Floats, num_links: int) -> Floats:
        """Returns the largest amount of the flows that cross each link, whatever their weights."""
        largest = np.zeros(num_links)
        self._accumulate(np.maximum, largest, amounts)
        return self._pass_to_members(np.maximum, largest)

    def reduce_per_flow(self, operation: np.ufunc, per_link: NDArray[Any]) -> NDArray[Any]:
        """Reduces `per_link` over each flow's links, for example to the minimum. It overwrites the groups' values."""
        if self.groups:
            per_link[self.groups.links] = operation.reduce(per_link.take(self.groups.members))
        if len(self.links) == 2:  # Large sets of flows have two hops, and this needs less memory.
            return operation(first := per_link.take(self.links[0]), per_link.take(self.links[1]), out=first)
        return operation.reduce(per_link.take(self.links))

    def _accumulate(self, operation: np.ufunc, per_link: Floats, amounts: Floats | None) -> None:
        hops = self.links
        if runs := self._first_hop_runs:
            starts, lengths = runs
            per_run = lengths.astype(float) if amounts is None else operation.reduceat(amounts, starts)
            operation.at(per_link, hops[0].take(starts), per_run)
            hops = hops[1:]
        for hop in hops:
            operation.at(per_link, hop, 1.0 if amounts is None else amounts)

    @cached_property
    def _first_hop_runs(self) -> tuple[Ints, Ints] | None:
        """The runs of flows with the same first link, if they are long. Adding to one link again and again is slow."""
        if (num_flows := self.links.shape[1]) < _MIN_FLOWS_FOR_RUNS:
            return None
        runs = find_equal_runs(self.links[0])
        return runs if len(runs[0]) * _MIN_MEAN_RUN <= num_flows else None

    def _pass_to_members(self, operation: np.ufunc, per_link: Floats) -> Floats:
        if self.groups:
            members, group_links = self.groups.memberships
            operation.at(per_link, members, per_link.take(group_links))
        return per_link

    @staticmethod
    def concatenate(parts: "list[FlowPaths]") -> "FlowPaths":
        """Returns the flows of all parts in order, padded to the longest route.

        The part with the most groups must have those of all other parts, as it does if one `HalfRoutes` made them.
        """
        if len(parts) == 1:
            return parts[0]
        shape = max(len(part.links) for part in parts), sum(part.links.shape[1] for part in parts)
        links = np.zeros(shape, np.int64)
        weights = np.ones(shape) if any(part.weights is not None for part in parts) else None
        first = 0
        for part in parts:
            num_hops, num_flows = part.links.shape
            links[:num_hops, first : first + num_flows] = part.links
            if weights is not None and part.weights is not None:
                weights[:num_hops, first : first + num_flows] = part.weights
            first += num_flows
        groups = max((part.groups for part in parts if part.groups), key=lambda each: len(each.links), default=None)
        return FlowPaths(links, weights, groups)
