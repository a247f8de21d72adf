"""The result of a drive or a replay. It loads no inference library, since `inspect` shows it too."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from lapproof.monitor.log.summary import Summary
from lapproof.serialise import INLINE, UNLESS_NONE, Serialisable


@dataclass(frozen=True)
class LogResult(Serialisable):
    """A log's folder, and what is in it."""

    log: Path
    summary: Summary = field(metadata=INLINE)
    error: str | None = field(default=None, metadata=UNLESS_NONE)  # "interrupted.", if a replay was
