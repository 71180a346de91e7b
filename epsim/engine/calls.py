"""The types with which a protocol describes its collective calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from epsim._util.arrays import Ints
from epsim.engine.argument_checks import reject, to_int_array
from epsim.engine.verbs import Program


@dataclass
class Call:
    """One collective call, such as dispatch."""

    name: str
    program: Callable[[int], Program]
    """A function of the rank that returns its program. It is called again each time that the call is made."""
    destinations: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each token id, the rank that must read it."""
    completes: str | None = None
    """The name of a call whose oldest unfinished instance this one completes, as a receive hook does.

    Such a call is made only where `workload.calls` lists it.
    """
    tokens_per_id: Ints | None = None
    """For each token id, the number of tokens that it stands for, if tokens that travel together share an id."""

    def __post_init__(self) -> None:
        if not callable(self.program):
            reject(f"the program of {self.name}", self.program, "a function of the rank, not yet called")
        self.destinations = to_int_array(f"destinations of {self.name}", self.destinations)
        if self.tokens_per_id is not None:
            self.tokens_per_id = to_int_array(f"tokens_per_id of {self.name}", self.tokens_per_id, minimum=1)
            if len(self.tokens_per_id) != len(self.destinations):
                reject(f"tokens_per_id of {self.name}", self.tokens_per_id, "as long as its destinations")


@dataclass(frozen=True)
class Protocol:
    """The calls that a protocol offers. Unless `workload.calls` lists others, a run makes each once, in this order."""

    calls: Sequence[Call]
    fixes: Mapping[str, str] = field(default_factory=dict)
    """By finding id, the advice that replaces the engine's own `fix`."""

    def __post_init__(self) -> None:
        if not (isinstance(self.calls, Sequence) and self.calls and all(isinstance(c, Call) for c in self.calls)):
            reject("Protocol's calls", self.calls, "a list of one Call or more")
        if len(set(names := [call.name for call in self.calls])) < len(names):
            reject("the list of the calls' names", names, "free of repeats. To repeat a call, use workload.calls")


@dataclass(frozen=True, slots=True)
class CallInstance:
    """One occurrence of a call in a run."""

    call: Call
    name: str
    """The call's name, with a number from its second occurrence on, such as "dispatch 2"."""
    position: int
    """Its index among the run's calls."""
    token_tag: int
    """The tag of the tokens that it writes and reads: its position, or that of the call that it completes."""
