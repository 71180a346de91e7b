"""Checks that an access stays within its slots, its buffer, and the buffers that this one is in."""

import numpy as np

from epsim.engine import verbs
from epsim.engine.devices.token_buffers import Buffer, Region, Slots, split_region
from epsim.engine.devices.trace import Origin
from epsim.engine.finding_text import RACE_FIXES
from epsim.formats.result import Finding


def check_bounds(region: Region, size_bytes: float, origin: Origin) -> Finding | None:
    """Checks an access of `size_bytes` in all."""
    if _has_no_bounds(region):
        return None
    buffer, slots = split_region(region)
    room_bytes = buffer.size_bytes if slots is None else buffer.slot_bytes and len(slots) * buffer.slot_bytes
    return _report(_describe_overflow(region) or _describe_excess(buffer, size_bytes, room_bytes), origin)


def check_transfer_bounds(verb: verbs.Transfer, origin: Origin) -> Finding | None:
    """Checks the source and the target of each message."""
    for region in (verb.source, verb.written):
        if region is None or _has_no_bounds(region):
            continue
        buffer, num_messages = split_region(region)[0], len(verb.peers)
        problem = _describe_overflow(region)
        if buffer.size_bytes and not problem:
            room_bytes = np.full(num_messages, buffer.size_bytes)
            if isinstance(region, Slots):
                room_bytes = region.count_by_message(num_messages, verb.carriers) * (buffer.slot_bytes or 0)
            worst = int((verb.size_bytes - room_bytes).argmax())
            size_bytes = verb.size_bytes if isinstance(verb.size_bytes, int) else verb.size_bytes[worst]
            problem = _describe_excess(buffer, size_bytes, room_bytes[worst])
        if problem:
            return _report(problem, origin)
    return None


def _has_no_bounds(region: Region) -> bool:
    return isinstance(region, Buffer) and region.size_bytes is None


def _describe_overflow(region: Region) -> str | None:
    buffer, slots = split_region(region)
    end_bytes = buffer.size_bytes or 0
    if slots is not None and len(slots):
        assert buffer.num_slots
        lowest, highest = slots.item(slots.argmin()), slots.item(slots.argmax())
        if lowest < 0 or highest >= buffer.num_slots:
            slot = lowest if lowest < 0 else highest
            return f"uses slot {slot} of {buffer.name!r}, whose slots are 0 to {buffer.num_slots - 1}"
        end_bytes = (highest + 1) * (buffer.slot_bytes or 0)
    elif slots is not None:
        return None
    inner = buffer
    while outer := inner.within:
        end_bytes += inner.offset_bytes
        if outer.size_bytes and end_bytes > outer.size_bytes:
            return f"uses {buffer.name!r} up to byte {end_bytes:,} of {outer.name!r}, which has {outer.size_bytes:,}"
        inner = outer
    return None


def _describe_excess(buffer: Buffer, size_bytes: float, room_bytes: int | None) -> str | None:
    if room_bytes is None or size_bytes <= room_bytes:
        return None
    return f"moves {size_bytes:,.0f} bytes, but the part of {buffer.name!r} that it names holds {room_bytes:,}"


def _report(problem: str | None, origin: Origin) -> Finding | None:
    if problem is None:
        return None
    return Finding(id="out-of-bounds", message=f"{origin} {problem}", fix=RACE_FIXES["out-of-bounds"])
