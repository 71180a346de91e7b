"""One seeded order of events, out of all that the hardware allows.

Under a schedule each step of each actor and each message is delayed on its own, and links are not shared. So a
schedule shows what can happen, and says nothing of how long it takes or how likely it is.
"""

import numpy as np

from epsim._util.arrays import Floats, Ints


class Schedule:
    """Each has its own temper: some stall actors often and briefly, others hold a rare message for long."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._stall_us, self._delay_us = self._log_uniform(1.0, 1000.0)
        self._stall_odds, self._delay_odds = self._log_uniform(0.02, 0.7)

    def _log_uniform(self, low: float, high: float) -> list[float]:
        return (low * (high / low) ** self._rng.random(2)).tolist()

    def stall_us(self) -> float:
        """Before an actor's next step."""
        draw = self._rng.random() / self._stall_odds
        return draw * self._stall_us if draw < 1 else 0.0

    def delays_us(self, num_messages: int) -> Floats:
        draws = self._rng.random(num_messages) / self._delay_odds
        return draws * self._delay_us * (draws < 1)

    def slot_order(self, num_requests: int, posters: int) -> Ints:
        """The order in which requests take their slots, when that many threads post them side by side."""
        return np.argsort(np.arange(num_requests) + self._rng.uniform(0, posters, num_requests))
