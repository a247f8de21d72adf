"""TOML files, parsed once into typed settings."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import TypeVar

import pydantic
import tomli

from lapproof.errors import InputError
from lapproof.files import require_file

MAX_BYTES = 1 << 20
MAX_KEY_PARTS = 32  # tomli's memory grows with the square of a dotted key's length
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_KEY_PARTS}}}""")


class Settings(pydantic.BaseModel):
    """The base of every settings table: unknown keys, NaN and infinity are refused."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def preset_path(name: str) -> Path:
    """The path of the shipped `configs/<name>.toml`, in a checkout or an installed wheel."""
    return Path(str(resources.files("lapproof.configs") / f"{name}.toml"))


def read_text(path: Path) -> str:
    """The text of a settings file, without the byte order mark that some editors add."""
    try:
        require_file(path, MAX_BYTES, "Give a TOML settings file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error


def load_settings(path: Path, schema: type[S]) -> S:
    """The settings in a TOML file."""
    return parse_settings(read_text(path), schema, str(path))


def parse_settings(text: str, schema: type[S], source: str) -> S:
    """The settings in TOML text. An error's message starts with `source`."""
    if _LONG_KEY.search(text):
        raise InputError(
            f"{source}: a key has more than {MAX_KEY_PARTS} parts with dots between. Correct it."
        )
    try:
        return validate_settings(tomli.loads(text), schema, source)
    except tomli.TOMLDecodeError as error:
        unseen = ", and retype any no-break space" if "\N{NO-BREAK SPACE}" in text else ""
        raise InputError(f"{source}: not valid TOML: {error}. Correct that line{unseen}.") from error
    except (RecursionError, ValueError) as error:  # tomli's own limits, and Python's on an integer's digits
        cause = "it nests too deep" if isinstance(error, RecursionError) else "a number has too many digits"
        raise InputError(f"{source}: not a settings file: {cause}. Correct it.") from error


def validate_settings(table: Mapping[str, object], schema: type[S], source: str) -> S:
    """The table as settings. A bad key or value raises `InputError`, whose message starts with `source`."""
    try:
        return schema.model_validate(table)
    except pydantic.ValidationError as error:
        raise InputError(f"{source}: {_explain(error, schema)}") from error


def _explain(error: pydantic.ValidationError, schema: type[Settings]) -> str:
    """One of pydantic's complaints, as a cause and a remedy."""
    # A misspelt key also makes the right one "missing"; the misspelling is the cause.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    place = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    place = place[1:200]
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(problem["loc"][-1])[:200].lower(), _known_keys(schema), n=1)
        return f"unknown setting '{place}'. " + (f"Did you mean '{close[0]}'?" if close else "Remove it.")
    if problem["type"] == "missing":
        return f"setting '{place}' is missing. Add it."
    message = re.sub(r"^Value error, ", "", problem["msg"]).rstrip(".")
    return f"{place}: {message}. Correct that setting." if place else f"{message}."


def _known_keys(schema: type[Settings]) -> list[str]:
    """The keys of the schema's table and of every table within it."""
    described = schema.model_json_schema()
    tables = [described, *described.get("$defs", {}).values()]
    return [key for table in tables for key in table.get("properties", {})]
