"""Writes files for other tools: CSV for a spreadsheet, a trace for Perfetto, and a byte matrix for nccl-tests."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from epsim._util.write_output import write_text
from epsim.engine.simulation import SimulationRecord
from epsim.report.console import printable

_KEYS_OMITTED_FROM_CSV = {
    "blocked",
    "choices",
    "filled_in",
    "machine",
    "predicted",
    "samples",
    "indistinguishable_from",
}
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(path: Path, documents: Iterable[Mapping[str, Any]]) -> None:
    """Writes one row for each of the objects that `--json` lists."""
    rows = [{"format": 1} | dict(_flatten(document)) for document in documents]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n")
    writer.writerow({name: _escape_cell(name) for name in writer.fieldnames})
    writer.writerows({name: _escape_cell(value) for name, value in row.items()} for row in rows)
    write_text(path, text.getvalue())


def _flatten(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields a JSON object's columns. Nested keys get dotted names, and a range becomes a low and a high column."""
    for key, value in document.items():
        if key in _KEYS_OMITTED_FROM_CSV:
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, "" if key in ("phases", "settings") else f"{prefix}{key}.")
        elif "range" in key.split("_"):
            yield from zip((prefix + key.replace("range", end) for end in ("low", "high")), value or (), strict=False)
        elif isinstance(value, list | tuple):
            yield prefix + key, "; ".join(each["id"] if isinstance(each, Mapping) else str(each) for each in value)
        else:
            yield prefix + key, value


def _escape_cell(value: object) -> object:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would otherwise evaluate."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def timeline_end_us(record: SimulationRecord) -> float:
    """Returns the time at which a drawn timeline ends. If a span never ends, that is a little after the last event."""
    last_us = max((span.start_us if span.end_us is None else span.end_us for span in record.timeline), default=0.0)
    return max(1.25 * last_us, 1.0) if any(span.end_us is None for span in record.timeline) else last_us


def write_trace(
    path: Path, record: SimulationRecord, nodes: Sequence[int], title: str, names: Sequence[str] = ()
) -> None:
    """Writes the timeline in the Trace Event format, with a process for each node and a thread for each rank.

    `nodes` holds the node of each rank, and `names` may replace the ranks' names.
    """
    names = names or [f"rank {rank}" for rank in range(len(nodes))]
    end_us = timeline_end_us(record)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": node + 1, "args": {"name": f"node {node}"}}
        for node in dict.fromkeys(nodes)
    ]
    # The slices of one thread must nest, but the roles of a kernel wait concurrently. A rank therefore gets as many
    # threads as it needs, which Perfetto shows as tracks.
    tracks: dict[int, list[list[int]]] = {}
    spans = [
        (span, round(1e3 * span.start_us), round(1e3 * (end_us if span.end_us is None else span.end_us)))
        for span in record.timeline
    ]
    for span, start_ns, end_ns in sorted(spans, key=lambda entry: (entry[1], -entry[2], entry[0].waiting)):
        track = _assign_track(tracks.setdefault(span.rank, []), start_ns, end_ns)
        events.append(
            {
                "ph": "X",
                "name": f"{span.name} (never ends)" if span.end_us is None else span.name,
                "cat": "wait" if span.waiting else "kernel",
                "ts": start_ns / 1e3,
                "dur": (end_ns - start_ns) / 1e3,
                "args": {"call": span.call},
            }
            | _thread_ids(span.rank, track, nodes)
        )
    events += [
        {
            "ph": "M",
            "name": "thread_name",
            "args": {"name": f"{names[rank]}, role {track + 1}" if track else names[rank]},
        }
        | _thread_ids(rank, track, nodes)
        for rank, rank_tracks in sorted(tracks.items())
        for track in range(len(rank_tracks))
    ]
    trace = {"traceEvents": events, "displayTimeUnit": "ns", "format": 1, "otherData": {"title": title}}
    write_text(path, json.dumps(trace))


def _assign_track(tracks: list[list[int]], start_ns: int, end_ns: int) -> int:
    """Adds a slice to the first track on which it nests, and returns that track's index.

    A track is a stack of the end times of its open slices.
    """
    for number, ends_ns in enumerate(tracks):
        while ends_ns and ends_ns[-1] <= start_ns:
            ends_ns.pop()
        if not ends_ns or end_ns <= ends_ns[-1]:
            ends_ns.append(end_ns)
            return number
    tracks.append([end_ns])
    return len(tracks) - 1


def _thread_ids(rank: int, track: int, nodes: Sequence[int]) -> dict[str, int]:
    return {"pid": nodes[rank] + 1, "tid": 10_000 * (track + 1) + rank}


def write_matrix(path: Path, record: SimulationRecord, call: str | None) -> None:
    """Writes the bytes that rank i sends to rank j in row i and column j. `call` defaults to the run's first call."""
    call = call or next(iter(record.pair_bytes))
    rows = record.pair_bytes[call].round().astype(int).tolist()
    write_text(path, "".join(" ".join(map(str, row)) + "\n" for row in rows))
