"""The compute times that a user measured, which replace the estimates."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ComputeProfile:
    """The user's measurements of one layer's attention time or expert time on one GPU."""

    times_us: dict[int, float]
    """The time for each measured batch, in tokens per GPU."""

    def interpolate_us(self, tokens: int) -> float:
        """Returns the time for a batch, by linear interpolation or extrapolation.

        If only one batch was measured, the time is proportional to the batch.
        """
        batches = sorted(self.times_us)
        if batches[0] <= tokens <= batches[-1]:
            return float(np.interp(tokens, batches, [self.times_us[batch] for batch in batches]))
        nearest, *others = batches if tokens < batches[0] else batches[::-1]
        per_token_us = slope = self.times_us[nearest] / nearest
        if others:
            slope = max((self.times_us[others[0]] - self.times_us[nearest]) / (others[0] - nearest), 0.0)
        # A smaller batch never takes less time per token.
        slope = min(slope, per_token_us) if tokens < nearest else slope
        return self.times_us[nearest] + slope * (tokens - nearest)
