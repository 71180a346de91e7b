"""The interface for writing a protocol. The shipped libraries use nothing else of the engine.

A protocol is a function of `(job, world)` that sets up flags and queues on the world, and returns a `Protocol`
whose calls each give every rank a generator of verbs. docs/protocols.md has an example.
"""

from epsim.engine.ledger import Buffer, Cargo
from epsim.engine.memory import Flags
from epsim.engine.network import Limit
from epsim.engine.pipeline import Heads, Legs, Pipeline, Stage, Tails, Work
from epsim.engine.queues import QueuePairs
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
