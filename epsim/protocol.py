"""The public interface for writing a protocol. The shipped libraries use nothing else from the engine.

A protocol is a function of `(job, world)`. It allocates flags and QPs on the world, and returns a `Protocol` whose
calls each give every rank a generator of verbs. docs/protocols.md has an example.

`Cargo`, `Ring` and `Stream` are aliases of `Payload`, `RingDoorbell` and `RunPipeline`.
"""

from epsim.engine.calls import Call, Protocol
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.network import Limit
from epsim.engine.devices.pipeline import Heads, Legs, Pipeline, Stage, Tails, Work
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.token_buffers import Buffer, Cargo, Payload
from epsim.engine.verbs import (
    Background,
    Barrier,
    Compute,
    Consume,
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
    RingDoorbell,
    RunPipeline,
    Signal,
    Stream,
    Wait,
)
from epsim.engine.world import World

__all__ = [
    "Background",
    "Barrier",
    "Buffer",
    "Call",
    "Cargo",
    "Compute",
    "Consume",
    "Copy",
    "Deadline",
    "Flags",
    "Flush",
    "Get",
    "Heads",
    "Launch",
    "Legs",
    "Limit",
    "Payload",
    "Pipeline",
    "Program",
    "Protocol",
    "Put",
    "QueuePairs",
    "Read",
    "Reset",
    "Ring",
    "RingDoorbell",
    "RunPipeline",
    "Signal",
    "Stage",
    "Stream",
    "Tails",
    "Wait",
    "Work",
    "World",
]
