"""The verbs, which are the steps that a program can take. A program is a generator of verbs.

Each rank runs one program or a few concurrently. Verbs take arrays, so a thousand messages from one rank are one step.
Where a field may be one value or an array, the one value applies to every message. A verb checks its fields when it is
constructed, so that the traceback points at the line that made it. `engine/steps/` carries them out.
"""

from epsim.engine.verbs.base import Deadline, Program, Verb
from epsim.engine.verbs.collectives import Barrier, RunPipeline
from epsim.engine.verbs.memory import Consume, Copy, Load, Read, Reset, Wait
from epsim.engine.verbs.requests import Fence, Flush, Get, Poll, Post, Put, RingDoorbell, Signal, Transfer
from epsim.engine.verbs.roles import (
    Background,
    Compute,
    Die,
    Launch,
    Lock,
    Record,
    Spin,
    SyncRoles,
    Try,
    Unlock,
    Waitable,
    WaitAny,
    WaitEvent,
)

__all__ = [
    "Background",
    "Barrier",
    "Compute",
    "Consume",
    "Copy",
    "Deadline",
    "Die",
    "Fence",
    "Flush",
    "Get",
    "Launch",
    "Load",
    "Lock",
    "Poll",
    "Post",
    "Program",
    "Put",
    "Read",
    "Record",
    "Reset",
    "RingDoorbell",
    "RunPipeline",
    "Signal",
    "Spin",
    "SyncRoles",
    "Transfer",
    "Try",
    "Unlock",
    "Verb",
    "Wait",
    "WaitAny",
    "WaitEvent",
    "Waitable",
]
