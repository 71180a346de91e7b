"""Max-min fair sharing of links between flows, as pure functions of arrays."""

from epsim.fabric.flow_completion import finish_times

__all__ = ["finish_times"]
