"""The public interface for writing a protocol. The shipped libraries use nothing else from the engine.

A protocol is a function of `(job, world)`. It allocates flags and QPs on the world, and returns a `Protocol` whose
calls each give every rank a generator of verbs. docs/protocols.md has an example.

`Cargo`, `Ring` and `Stream` are aliases of `Payload`, `RingDoorbell` and `RunPipeline`.
"""

from epsim.engine.calls import Call, Protocol
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.local_sync import Event
from epsim.engine.devices.message_costs import Ordering, Proxy
from epsim.engine.devices.network import Limit
from epsim.engine.devices.pipeline import Heads, Legs, Pipeline, Stage, Tails, Work
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.token_buffers import Buffer, Cargo, Payload, Region
from epsim.engine.verbs import (
    Background,
    Barrier,
    Compute,
    Consume,
    Copy,
    Deadline,
    Fence,
    Flush,
    Get,
    Launch,
    Load,
    Lock,
    Poll,
    Program,
    Put,
    Read,
    Record,
    Reset,
    RingDoorbell,
    RunPipeline,
    Signal,
    SyncRoles,
    Try,
    Unlock,
    Wait,
    WaitAny,
    WaitEvent,
)
from epsim.engine.world import World

# These names were released, so users' protocols import them.
Ring = RingDoorbell
Stream = RunPipeline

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
    "Event",
    "Fence",
    "Flags",
    "Flush",
    "Get",
    "Heads",
    "Launch",
    "Legs",
    "Limit",
    "Load",
    "Lock",
    "Ordering",
    "Payload",
    "Pipeline",
    "Poll",
    "Program",
    "Protocol",
    "Proxy",
    "Put",
    "QueuePairs",
    "Read",
    "Record",
    "Region",
    "Reset",
    "Ring",
    "RingDoorbell",
    "RunPipeline",
    "Signal",
    "Stage",
    "Stream",
    "SyncRoles",
    "Tails",
    "Try",
    "Unlock",
    "Wait",
    "WaitAny",
    "WaitEvent",
    "Work",
    "World",
]
