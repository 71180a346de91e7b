"""A schedule is one seeded order of events, out of all the orders that the hardware allows.

Under a schedule, each step of each program and each message is delayed independently, and links are not shared. So a
schedule shows what can happen, but not how long it takes or how likely it is.
"""

import numpy as np

from epsim._util.arrays import Floats, Ints


class Schedule:
    """Draws the random delays of one run.

    Each seed sets how often, and for how long, steps and messages are delayed. Some seeds stall programs often and
    briefly, and others hold back a rare message for a long time.
    """

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._max_stall_us, self._max_delay_us = self._draw_log_uniform_pair(1.0, 1000.0)
        self._stall_probability, self._delay_probability = self._draw_log_uniform_pair(0.02, 0.7)

    def _draw_log_uniform_pair(self, low: float, high: float) -> list[float]:
        return (low * (high / low) ** self._rng.random(2)).tolist()

    def stall_us(self) -> float:
        """Draws the time for which a program stalls before its next step."""
        draw = self._rng.random() / self._stall_probability
        return draw * self._max_stall_us if draw < 1 else 0.0

    def delays_us(self, num_messages: int) -> Floats:
        """Draws the extra delay of each message."""
        draws = self._rng.random(num_messages) / self._delay_probability
        return draws * self._max_delay_us * (draws < 1)

    def slot_order(self, num_requests: int, posters: int) -> Ints:
        """Draws the order in which requests take their send queue slots, when `posters` threads post concurrently."""
        return np.argsort(np.arange(num_requests) + self._rng.uniform(0, posters, num_requests))
