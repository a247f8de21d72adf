"""What a person has vouched for: incidents by their ids, ranges of frames, or every incident."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from lapproof.errors import InputError
from lapproof.files import as_path

RANGE = re.compile(r"(?P<log>.+):\s*(?P<first>[0-9]{1,18})(\s*[-\u2013]\s*(?P<last>[0-9]{1,18}))?", re.DOTALL)
INCIDENT = re.compile(r"(?P<log>[a-z0-9]+)-[0-9]+")


@dataclass(frozen=True)
class FrameRange:
    log: str  # its id
    first: int
    last: int


@dataclass(frozen=True)
class Acceptance:
    incidents: frozenset[str] = frozenset()
    ranges: tuple[FrameRange, ...] = ()
    everything: bool = False


def parse_acceptance(words: Collection[str], everything: bool, logs: Mapping[str, Path]) -> Acceptance:
    """What the words accept. Each is an incident's id or LOG:FIRST-LAST. `logs` has the folders by id."""
    incidents, ranges = set(), []
    for word in (part.strip() for given in words for part in _apart(given)):
        if match := RANGE.fullmatch(word):
            first, last = int(match["first"]), int(match["last"] or match["first"])
            if first > last:
                raise InputError(f"'{word}': the first frame is after the last. Swap them.")
            ranges.append(FrameRange(_log_named(match["log"].strip(), logs), first, last))
        else:
            incidents.add(word.lower())
    return Acceptance(frozenset(incidents), tuple(dict.fromkeys(ranges)), everything)


def _apart(given: str) -> list[str]:
    """The ids, or the ranges of one log, that share a word with commas between."""
    log, colon, rest = given.rpartition(":")
    return [log + colon + part for part in rest.split(",") if part.strip()] or [given]


def _log_named(name: str, logs: Mapping[str, Path]) -> str:
    """The id of the log with this folder, folder name, id or incident."""
    incident = INCIDENT.fullmatch(name.lower())
    by_path = [log for log, folder in logs.items() if folder.resolve() == as_path(name).resolve()]
    by_name = [log for log, folder in logs.items() if folder.resolve().name == name]
    by_id = [log for log in logs if log in (name.lower(), incident and incident["log"])]
    found = by_path or by_name or by_id
    if len(found) > 1:
        raise InputError(f"Several logs are named '{name}'. Give the whole path, such as {logs[found[0]]}.")
    if not found:
        raise InputError(f"No log '{name}' is among those given. Write a range as FOLDER:FIRST-LAST.")
    return found[0]
