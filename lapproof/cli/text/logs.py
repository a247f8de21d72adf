"""How `inspect`, `replay` and `drive` show a log."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from lapproof.cli.command import Output
from lapproof.monitor.log.records import STOP, TROUBLE
from lapproof.monitor.log.summary import Summary

SHOWN = 20  # incidents, events or losses; --json has them all


def summary_output(summary: Summary, folder: Path) -> Output:
    # The header is free-form, and JSON has no bytes, NaN or infinity.
    text = json.dumps(dataclasses.asdict(summary), default=repr, skipkeys=True)
    data = {"log": str(folder), **json.loads(text, parse_constant=lambda _: None)}
    return Output(data, "\n".join(map(_printable, _lines(summary, folder))))


def _lines(summary: Summary, folder: Path) -> list[str]:
    state = "complete" if summary.complete else "INCOMPLETE"
    lines = [
        f"{folder}: {summary.frames} frames in {summary.duration_s:.1f} s, {summary.images} images, {state}"
    ]
    if summary.header.get("backbone") == "":
        lines.append("No model watched this drive")
    elif summary.frames:
        lines.append(
            f"Flagged: {len(summary.flagged)} frames ({len(summary.flagged) / summary.frames:.1%}), "
            f"{summary.outside_domain} of them outside the proof's domain"
        )
    if problem := summary.header.get("proof_problem"):
        lines.append(f"The model was not proved: {problem}")
    if isinstance(notes := summary.header.get("notes"), list):
        lines += [f"Note: {note}" for note in notes]
    if latency := summary.latency_ms:
        lines.append(
            f"Frame to command: p50 {latency.p50:g} ms, p99 {latency.p99:g} ms, max {latency.max:g} ms"
        )
    counts = [f"{name.replace('_', ' ')} {count}" for name, count in sorted(summary.counts.items()) if count]
    if counts or not summary.losses:
        lines.append(f"Counted: {', '.join(counts)}" if counts else "Nothing was dropped or skipped")
    losses = [
        f"{'at the start' if loss.after_frame is None else f'after frame {loss.after_frame}'}: {loss.cause}"
        + ("" if loss.frames is None else f" ({loss.frames} frames)")
        for loss in summary.losses
    ]
    largest = sorted(summary.incidents, key=lambda each: -each.flagged)
    incidents = [
        f"{each.id:<13} frames {f'{each.first}-{each.last}':<13} {each.flagged:>5} flagged  "
        + ", ".join(each.causes)
        for each in (largest if len(largest) > SHOWN else summary.incidents)
    ]
    listed = [event for event in summary.events if event.kind in (*TROUBLE, STOP)]
    events = [f"frame {event.frame}: {event.kind} {event.detail}".rstrip() for event in listed]
    return (
        lines
        + _section("Lost", losses)
        + _section("Incidents", incidents)
        + _section("Faults, stops and marks", events)
    )


def _section(title: str, rows: list[str]) -> list[str]:
    more = [f"and {len(rows) - SHOWN} more, which --json lists"] if len(rows) > SHOWN else []
    return [f"{title}:", *(f"  {row}" for row in rows[:SHOWN] + more)] if rows else []


def _printable(line: str) -> str:
    """A log's text must not reach the terminal as control codes."""
    return "".join(letter if letter.isprintable() else "?" for letter in line)
