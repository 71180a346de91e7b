"""Files for other tools: CSV for a spreadsheet, a trace for Perfetto, and a byte matrix for nccl-tests."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from epsim._util.errors import InputError, suggestion
from epsim._util.files import write_text
from epsim.engine.simulation import SimulationRecord
from epsim.report.console import printable

_NOT_FOR_A_TABLE = {"filled_in", "machine", "predicted", "samples", "indistinguishable_from"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, documents: Iterable[Mapping[str, Any]]) -> None:
    """One row for each of the objects that `--json` lists."""
    rows = [{"format": 1} | dict(_columns(document)) for document in documents]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n")
    writer.writerow({name: _as_text(name) for name in writer.fieldnames})
    writer.writerows({name: _as_text(value) for name, value in row.items()} for row in rows)
    write_text(path, text.getvalue())


def _columns(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in document.items():
        if key in _NOT_FOR_A_TABLE:
            continue
        if isinstance(value, Mapping):
            yield from _columns(value, "" if key in ("phases", "settings") else f"{prefix}{key}.")
        elif "range" in key.split("_"):
            yield from zip((prefix + key.replace("range", end) for end in ("low", "high")), value or (), strict=False)
        elif isinstance(value, list | tuple):
            yield prefix + key, "; ".join(each["id"] if isinstance(each, Mapping) else str(each) for each in value)
        else:
            yield prefix + key, value


def _as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def end_of(verdict: SimulationRecord) -> float:
    """Where to stop drawing: a little after the last event, if something never ends."""
    last_us = max((span.start_us if span.end_us is None else span.end_us for span in verdict.timeline), default=0.0)
    return max(1.25 * last_us, 1.0) if any(span.end_us is None for span in verdict.timeline) else last_us


def write_trace(path: Path, verdict: SimulationRecord, nodes: Sequence[int], title: str) -> None:
    """In the Trace Event format: a process for each node, and a thread for each rank."""
    end_us = end_of(verdict)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": node + 1, "args": {"name": f"node {node}"}}
        for node in dict.fromkeys(nodes)
    ]
    # Slices on a thread must nest, and a kernel's roles wait side by side. So each slice takes the first free lane.
    lanes: dict[int, list[list[int]]] = {}
    spans = [
        (s, round(1e3 * s.start_us), round(1e3 * (end_us if s.end_us is None else s.end_us))) for s in verdict.timeline
    ]
    for span, start_ns, end_ns in sorted(spans, key=lambda entry: (entry[1], -entry[2], entry[0].waiting)):
        lane = _lane(lanes.setdefault(span.rank, []), start_ns, end_ns)
        events.append(
            {
                "ph": "X",
                "name": span.name + " (never ends)" * (span.end_us is None),
                "cat": "wait" if span.waiting else "kernel",
                "ts": start_ns / 1e3,
                "dur": (end_ns - start_ns) / 1e3,
                "args": {"call": span.call},
            }
            | _thread(span.rank, lane, nodes)
        )
    events += [
        {"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}" + f", role {lane + 1}" * bool(lane)}}
        | _thread(rank, lane, nodes)
        for rank, own in sorted(lanes.items())
        for lane in range(len(own))
    ]
    trace = {"traceEvents": events, "displayTimeUnit": "ns", "format": 1, "otherData": {"title": title}}
    write_text(path, json.dumps(trace))


def _lane(lanes: list[list[int]], start_ns: int, end_ns: int) -> int:
    """Each lane is the stack of the ends of its open slices."""
    for number, ends_ns in enumerate(lanes):
        while ends_ns and ends_ns[-1] <= start_ns:
            ends_ns.pop()
        if not ends_ns or end_ns <= ends_ns[-1]:
            ends_ns.append(end_ns)
            return number
    lanes.append([end_ns])
    return len(lanes) - 1


def _thread(rank: int, lane: int, nodes: Sequence[int]) -> dict[str, int]:
    return {"pid": nodes[rank] + 1, "tid": 10_000 * (lane + 1) + rank}


def write_matrix(path: Path, verdict: SimulationRecord, call: str | None) -> None:
    """Row i, column j: the bytes that rank i sends to rank j. Without `call`, in the first."""
    call = call or next(iter(verdict.pair_bytes))
    if call not in verdict.pair_bytes:
        raise InputError(f"--matrix-of {call!r}: this run has no such call. {suggestion(call, verdict.pair_bytes)}")
    rows = verdict.pair_bytes[call].round().astype(int).tolist()
    write_text(path, "".join(" ".join(map(str, row)) + "\n" for row in rows))
