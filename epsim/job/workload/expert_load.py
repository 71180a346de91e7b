"""What a serving engine recorded: how often each expert was selected, and where the experts were."""

from dataclasses import dataclass, field

import numpy as np

from epsim._util.arrays import Floats, Ints


@dataclass(frozen=True)
class LayerLoad:
    """One layer's load, as plain values so that it can be hashed."""

    counts: tuple[float, ...]
    routes: bytes = field(default=b"", repr=False)
    """Tokens x top-k in int16, where whole routes were recorded."""


@dataclass(frozen=True, eq=False)
class ExpertLoad:
    counts: dict[int, Floats]
    """The selections of each expert, by layer. A dense layer has zeros."""
    routes: dict[int, Ints] = field(default_factory=dict)
    """Tokens x top-k, by layer."""
    warm_up_tokens: int = 0
    """Identical records at the start, which are left out."""

    @property
    def experts(self) -> int:
        return len(next(iter(self.counts.values())))

    @property
    def topk(self) -> int | None:
        return next((routes.shape[1] for routes in self.routes.values()), None)

    @property
    def max_over_mean(self) -> dict[int, float]:
        """The hottest expert's load over the mean, for each layer that has any."""
        return {layer: float(counts.max() / counts.mean()) for layer, counts in self.counts.items() if counts.any()}

    @property
    def median_layer(self) -> int:
        skews = self.max_over_mean
        return sorted(skews, key=skews.__getitem__)[len(skews) // 2]

    def of_layer(self, layer: int) -> LayerLoad:
        routes = self.routes[layer].astype(np.int16).tobytes() if self.routes else b""
        return LayerLoad(tuple(self.counts[layer].tolist()), routes)


@dataclass(frozen=True)
class ExpertMap:
    slots: dict[int, tuple[int, ...]]
    """By layer, the logical expert in each physical slot. Ranks hold equal runs of slots, in order."""
    devices: int | None = None

    @property
    def experts(self) -> int:
        return 1 + max(next(iter(self.slots.values())))
