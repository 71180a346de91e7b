"""The GPU memory that data is written into, and the description of which tokens a transfer carries."""

import math
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.errors import InputError
from epsim.engine.argument_checks import MAX_VALUE, check_integer, check_type, reject, to_int_array


@dataclass(eq=False)
class Buffer:
    """Symmetric memory, of which every rank has a copy. `buffer[3]`, `buffer[2:6]` and `buffer[array]` select slots.

    Without slots, epsim takes the transfers of one call to go to different places in the buffer.
    """

    name: str
    _: KW_ONLY
    num_slots: int | None = None
    slot_bytes: int | None = None
    size_bytes: int | None = None
    """The size of a buffer without slots. One with slots has `num_slots` x `slot_bytes`."""
    within: "Buffer | None" = None
    """The buffer that this one is a part of. Two buffers within the same one may overlap."""
    offset_bytes: int = 0
    """Where this buffer starts in that one."""
    finding_ids: ClassVar[dict[str, str]] = {}
    """The ids under which a device's own kind of buffer reports races, by their usual id."""

    def __post_init__(self) -> None:
        for name in ("num_slots", "slot_bytes", "size_bytes"):
            if (value := getattr(self, name)) is not None:
                check_integer(f"{name} of the buffer {self.name!r}", value)
        check_integer(f"offset_bytes of the buffer {self.name!r}", self.offset_bytes, minimum=0)
        check_type(f"what the buffer {self.name!r} is within", self.within, Buffer, optional=True)
        if self.num_slots and self.slot_bytes and self.size_bytes in (None, self.num_slots * self.slot_bytes):
            self.size_bytes = self.num_slots * self.slot_bytes
        elif self.slot_bytes or (self.num_slots and (self.size_bytes or self.within)):
            raise InputError(f"the buffer {self.name!r} needs num_slots and slot_bytes together, which give its size")
        if self.offset_bytes and not self.within:
            raise InputError(
                f"the buffer {self.name!r} has offset_bytes, so it needs `within`, the buffer that it is in"
            )
        if self.within and not self.size_bytes:
            raise InputError(f"the buffer {self.name!r} is within another, so it needs a size")

    def __getitem__(self, slots: int | slice | range | list[int] | Ints) -> "Slots":
        if self.num_slots is None:
            raise InputError(f"the buffer {self.name!r} has no slots to select. Give it num_slots")
        if isinstance(slots, slice):  # Python would clip the slice, and so hide an access out of bounds.
            slots = range(slots.start or 0, self.num_slots if slots.stop is None else slots.stop, slots.step or 1)
        if np.asarray(slots).dtype.kind == "b":
            reject(f"a slot of {self.name!r}", slots, "a slot's number, and not a mask")
        return Slots(self, to_int_array(f"a slot of {self.name!r}", slots, minimum=-MAX_VALUE))

    __iter__ = None  # Python would otherwise iterate by indexing, which never ends.

    @cached_property
    def allocation(self) -> "Buffer":
        """The outermost buffer that this one is in."""
        return self.within.allocation if self.within else self

    @cached_property
    def start_bytes(self) -> int:
        """Where the buffer starts in its allocation."""
        return self.within.start_bytes + self.offset_bytes if self.within else 0

    @cached_property
    def end_bytes(self) -> float:
        return self.start_bytes + (self.size_bytes or math.inf)

    def overlaps(self, other: "Buffer") -> bool:
        """Returns whether two buffers of one allocation share any byte."""
        return self.start_bytes < other.end_bytes and other.start_bytes < self.end_bytes


@dataclass(slots=True)
class Slots:
    """Some slots of a buffer."""

    buffer: Buffer
    indices: Ints

    @property
    def name(self) -> str:
        return self.buffer.name

    def by_message(self, num_messages: int, carriers: Ints | None) -> list[list[int]]:
        """Returns the slots of each of a transfer's messages. `check_fits` says how they are matched."""
        indices: list[int] = self.indices.tolist()
        if carriers is not None and len(carriers) == len(indices):
            slots: list[list[int]] = [[] for _ in range(num_messages)]
            for message, slot in zip(carriers.tolist(), indices, strict=True):
                slots[message].append(slot)
            return slots
        return [[slot] for slot in indices] if len(indices) == num_messages else [indices] * num_messages

    def count_by_message(self, num_messages: int, carriers: Ints | None) -> Ints:
        if carriers is not None and len(carriers) == len(self.indices):
            return np.bincount(carriers, minlength=num_messages)
        return np.full(num_messages, 1 if len(self.indices) == num_messages else len(self.indices))

    def check_fits(self, name: str, num_messages: int, carriers: Ints | None) -> None:
        """Requires one slot per token or per message, a single slot for all messages, or a single message."""
        lengths = (1, num_messages, num_messages if carriers is None else len(carriers))
        if num_messages != 1 and len(self.indices) not in lengths:
            raise InputError(
                f"{name} has {len(self.indices)} slots for {num_messages} messages; give one slot, or one for each"
            )


Region = Buffer | Slots
"""A whole buffer, or some of its slots."""


def split_region(region: Region) -> tuple[Buffer, Ints | None]:
    """Returns the region's buffer, and its slots if it is not the whole buffer."""
    return (region.buffer, region.indices) if isinstance(region, Slots) else (region, None)


def check_region(name: str, value: object, *, optional: bool = False) -> None:
    if not ((optional and value is None) or isinstance(value, (Buffer, Slots))):
        reject(name, value, "a Buffer, or slots of one")


@dataclass(slots=True, init=False)
class Payload:
    """The tokens that the messages of one verb carry, and the buffer that they land in."""

    buffer: Buffer
    tokens: Ints
    """The token ids."""
    carriers: Ints | None
    """For each token, the index of the message that carries it. With None, message i carries token i."""
    slots: Ints | None = field(init=False)
    """The slot of each token, if the payload was given slots of a buffer."""

    def __init__(self, buffer: Region, tokens: Ints, carriers: Ints | None = None) -> None:
        check_region("Payload's buffer", buffer)
        self.buffer, self.slots = split_region(buffer)
        self.tokens, self.carriers = to_int_array("Payload's tokens", tokens), carriers
        if self.slots is not None and len(self.slots) != len(self.tokens):
            raise InputError(f"Payload has {len(self.slots)} slots for {len(self.tokens)} tokens; give each token one")

    @property
    def region(self) -> Region:
        return self.buffer if self.slots is None else Slots(self.buffer, self.slots)

    def check_fits(self, num_messages: int) -> None:
        """Raises `InputError` unless each token is carried by one of `num_messages` messages."""
        if self.carriers is not None:
            self.carriers = to_int_array("Payload's carriers", self.carriers, below=num_messages)
        length, noun = (num_messages, "messages") if self.carriers is None else (len(self.carriers), "carriers")
        if len(self.tokens) != length:
            raise InputError(f"Payload has {len(self.tokens)} tokens for {length} {noun}; give each token one carrier")


# This name was released, so users' protocols import it.
Cargo = Payload
