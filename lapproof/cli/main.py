"""The entry point: parse, run one command, print its result."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from lapproof.cli.command import BAD_INPUT, Output
from lapproof.cli.signals import unwinding_on_signals
from lapproof.cli.terminal import guard_streams
from lapproof.errors import InputError
from lapproof.files import as_path
from lapproof.serialise import as_json

GROUPS = {  # under each heading of --help, the modules that declare its commands
    "try it": ("demo",),
    "make a model": ("train", "importing", "calibrate"),
    "on the car": ("car",),
    "review drives": ("replay", "report", "export"),
    "prove": ("verify", "history", "check", "audit", "robust"),
    "test": ("explore", "sample"),
}
ENDING = """\
example:
  lapproof demo
  lapproof verify --help

Every command takes --json. Exit codes: 0 done or proved, 10 violated, 11 unknown, 2 bad input."""
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("type", Path, as_path)  # a shell leaves the ~ in --out=~/m2

    def error(self, message: str) -> NoReturn:
        misplaced = message.startswith(("the following", "one of", "unrecognized")) and self.epilog != ENDING
        example = f"\n{self.epilog}" if misplaced else ""
        raise InputError(f"{message}. See '{self.prog} --help'.{example}")

    def parse_known_args(self, *words: Any, **options: Any) -> Any:
        """Left to itself, argparse passes a command's unknown flag up, and names the wrong --help."""
        arguments, unknown = super().parse_known_args(*words, **options)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._guess(unknown[0])}")
        return arguments, unknown

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.metavar == "COMMAND" and value not in (action.choices or ()):
            self.error(f"there is no command {value!r}{self._guess(value, action)}")
        super()._check_value(action, value)

    def _guess(self, word: str, command: argparse.Action | None = None) -> str:
        from difflib import get_close_matches

        known = command.choices or () if command else self._option_string_actions
        return "".join(f" (did you mean {each}?)" for each in get_close_matches(word, list(known), 1, 0.7))


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        print(f"lapproof {version('lapproof')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lapproof",
        usage="lapproof COMMAND ...",
        epilog=ENDING,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(prog="lapproof", metavar="COMMAND", help=argparse.SUPPRESS)
    lines = ["Monitor a small car's camera network, log what is new to it, and prove it safe again."]
    for heading, modules in GROUPS.items():
        before = len(commands.choices)
        for module in modules:
            importlib.import_module(f"lapproof.cli.{module}").register(commands)
        added = list(commands.choices.items())[before:]
        lines += ["", f"{heading}:", *(f"  {name:<15}{each.get_default('summary')}" for name, each in added)]
    parser.description = "\n".join(lines)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    guard_streams()
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(1 << 26))  # OpenCV reads it as it is imported
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        parser = build_parser()
        arguments = parser.parse_args(words)
        if "run" not in arguments:
            parser.print_help(sys.stderr)
            return BAD_INPUT
        with unwinding_on_signals():
            output: Output = arguments.run(arguments)
    except InputError as error:
        return _fail(str(error), BAD_INPUT, words)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        remedy = "Check the path, its rights and the free space."
        return _fail(f"{place}{error.strerror or error}. {remedy}", BAD_INPUT, words)
    except MemoryError:
        return _fail("out of memory. Give it less at a time, or use a larger computer.", BAD_INPUT, words)
    except KeyboardInterrupt:
        return _fail("interrupted.", INTERRUPTED, words)
    print(json.dumps(as_json(output.result), allow_nan=False) if arguments.json else output.text)
    return output.exit_code


def _fail(message: str, exit_code: int, words: list[str]) -> int:
    print(f"lapproof: {message}", file=sys.stderr)
    if "--json" in words:
        print(json.dumps({"error": message}))
    return exit_code
