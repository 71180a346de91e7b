"""The interface for writing a protocol. The shipped libraries use nothing else of the engine.

A protocol is a function of `(job, world)` that sets up flags and queues on the world, and returns a `Protocol`
whose calls each give every rank a generator of verbs. docs/protocols.md has an example.
"""

from epsim.engine.checkers.token_delivery import Buffer, Cargo
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.network import Limit
from epsim.engine.devices.pipeline import Heads, Legs, Pipeline, Stage, Tails, Work
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.verbs import (
    Background,
    Barrier,
    Compute,
    Copy,
    Deadline,
    Flush,
    Get,
    Launch,
    Program,
    Put,
    Read,
    Reset,
    Ring,
    Signal,
    Stream,
    Wait,
)
from epsim.engine.world import Call, Protocol, World

__all__ = [
    "Background",
    "Barrier",
    "Buffer",
    "Call",
    "Cargo",
    "Compute",
    "Copy",
    "Deadline",
    "Flags",
    "Flush",
    "Get",
    "Heads",
    "Launch",
    "Legs",
    "Limit",
    "Pipeline",
    "Program",
    "Protocol",
    "Put",
    "QueuePairs",
    "Read",
    "Reset",
    "Ring",
    "Signal",
    "Stage",
    "Stream",
    "Tails",
    "Wait",
    "Work",
    "World",
]
