"""What every command shares: its declaration and its result."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lapproof.serialise import Serialisable

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction

EXIT_CODES = {"proved": 0, "violated": 10, "unknown": 11}
BAD_INPUT = 2


@dataclass(frozen=True)
class Output:
    result: Serialisable | Mapping[str, Any]  # printed with --json
    text: str  # printed without it
    exit_code: int = 0


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], Output], summary: str, example: str
) -> argparse.ArgumentParser:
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
