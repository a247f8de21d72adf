"""What every command shares: how it is declared, and what it hands back to be printed."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from lapproof.errors import InputError
from lapproof.serialise import Serialisable, as_json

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


def run_and_print(run: Callable[[], Output], in_json: bool) -> int:
    """Carry out a command, print its result or its error, and return the exit code."""
    try:
        output = run()
    except InputError as error:
        return _fail(str(error), BAD_INPUT, in_json)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        remedy = "Check the path, its rights and the free space."
        return _fail(f"{place}{error.strerror or error}. {remedy}", BAD_INPUT, in_json)
    except MemoryError:
        return _fail("out of memory. Give it less at a time, or use a larger computer.", BAD_INPUT, in_json)
    except KeyboardInterrupt:
        return _fail("interrupted.", INTERRUPTED, in_json)
    print(json.dumps(as_json(output.result), allow_nan=False) if in_json else output.text)
    return output.exit_code


def _fail(message: str, exit_code: int, in_json: bool) -> int:
    print(f"lapproof: {message}", file=sys.stderr)
    if in_json:
        print(json.dumps({"error": message}))
    return exit_code
