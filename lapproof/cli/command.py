"""What every command shares: how it is declared, and what it hands back to be printed."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from lapproof.serialise import Serialisable

EXIT_CODES = {"proved": 0, "violated": 10, "unknown": 11}
BAD_INPUT = 2
INTERRUPTED = 130


class Commands(Protocol):
    """What `add_subparsers` returns, whose class argparse keeps private."""

    def add_parser(self, name: str, *args: Any, **options: Any) -> argparse.ArgumentParser: ...


@dataclass(frozen=True)
class Output:
    """A command's result, its text and its exit code."""

    result: Serialisable | Mapping[str, Any]  # printed with --json
    text: str  # printed without it
    exit_code: int = 0


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], Output], summary: str, example: str
) -> argparse.ArgumentParser:
    """Declare a command that `run` carries out. Returns its parser, which has --json already."""
    parser = commands.add_parser(
        name,
        description=summary[0].upper() + summary[1:] + ".",
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run, summary=summary)
    return parser
