"""Results as JSON. A command's `--json` is its function's result, serialised field by field."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

# Metadata for a dataclass field, as in `model: Model = field(metadata=NOT_IN_JSON)`.
NOT_IN_JSON = {"json": "omit"}
INLINE = {"json": "inline"}  # the keys of its value stand beside the other fields; None has none
UNLESS_NONE = {"json": "optional"}  # the key is left out where the value is None


class Serialisable:
    """The base of every result. Each is a frozen dataclass whose fields are the keys of `--json`."""

    @property
    def facts(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return _json_object(self)

    if not TYPE_CHECKING:  # or no misspelt attribute would be an error

        def __getattr__(self, name: str) -> Any:
            """The attribute of an inline part, so that every key of `--json` is an attribute."""
            for part in _inline_parts(self):
                if name in vars(part):
                    return getattr(part, name)
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")


def _inline_parts(result: Any) -> Iterator[Any]:
    """The parts whose keys stand beside the result's own. The last comes first, since its keys prevail."""
    for field in reversed(dataclasses.fields(result)):
        part = vars(result).get(field.name)
        if field.metadata.get("json") == "inline" and dataclasses.is_dataclass(part):
            yield part
            yield from _inline_parts(part)


def as_json(value: Any) -> Any:
    """The value in JSON's types. A path becomes text, an array a list, and NaN or infinity None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if dataclasses.is_dataclass(value):
        return _json_object(value)
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _json_object(result: Any) -> dict[str, Any]:
    """A dataclass's fields as keys, in the form that their metadata asks for."""
    keys: dict[str, Any] = {}
    for field in dataclasses.fields(result):
        form = field.metadata.get("json")
        value = getattr(result, field.name)
        if form == "omit" or (form and value is None):
            continue
        keys |= as_json(value) if form == "inline" else {field.name: as_json(value)}
    return keys
