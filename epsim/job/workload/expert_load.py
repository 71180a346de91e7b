"""What a serving engine recorded about its experts: how often each was selected, and which slot each was in."""

from dataclasses import dataclass, field

import numpy as np

from epsim._util.arrays import Floats, Ints


@dataclass(frozen=True)
class LayerLoad:
    """The recorded load of one layer. It holds no arrays, so that a workload can be hashed and its routing cached."""

    counts: tuple[float, ...]
    """The number of times that each logical expert was selected."""
    routes: bytes = field(default=b"", repr=False)
    """The bytes of an int16 array of tokens x top-k with each token's experts. It is empty if only counts exist."""


@dataclass(frozen=True, eq=False)
class ExpertLoad:
    """The recorded load of every layer in a file."""

    counts: dict[int, Floats]
    """For each layer, the number of times that each logical expert was selected. A dense layer has zeros."""
    routes: dict[int, Ints] = field(default_factory=dict)
    """For each layer, the experts that each token selected, as tokens x top-k. It is empty if only counts exist."""
    warm_up_tokens: int = 0
    """The number of identical records at the start of the file, which were dropped as warm-up."""

    @property
    def experts(self) -> int:
        """The number of logical experts."""
        return len(next(iter(self.counts.values())))

    @property
    def topk(self) -> int | None:
        """The number of experts per token, or None if only counts were recorded."""
        return next((routes.shape[1] for routes in self.routes.values()), None)

    @property
    def max_over_mean(self) -> dict[int, float]:
        """For each layer that has any load, the busiest expert's load divided by the mean load."""
        return {layer: float(counts.max() / counts.mean()) for layer, counts in self.counts.items() if counts.any()}

    @property
    def median_layer(self) -> int:
        """The layer whose `max_over_mean` is the median."""
        skews = self.max_over_mean
        return sorted(skews, key=skews.__getitem__)[len(skews) // 2]

    def select_layer(self, layer: int) -> LayerLoad:
        routes = self.routes[layer].astype(np.int16).tobytes() if self.routes else b""
        return LayerLoad(tuple(self.counts[layer].tolist()), routes)


@dataclass(frozen=True)
class ExpertMap:
    """A recorded placement of experts, which engines call a physical-to-logical map."""

    slots: dict[int, tuple[int, ...]]
    """For each layer, the logical expert in each physical slot. Each rank holds an equal range of slots, in order."""
    devices: int | None = None
    """The number of ranks that the placement was made for, if the file says."""

    @property
    def experts(self) -> int:
        """The number of logical experts."""
        return 1 + max(next(iter(self.slots.values())))
