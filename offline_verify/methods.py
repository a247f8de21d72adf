"""The methods that a caller can ask for by name, and the limits on the other things that callers choose."""

from __future__ import annotations

from collections.abc import Sequence

from lapproof.errors import InputError

REUSE_METHODS = ("containment", "prop1", "prop2", "prop3", "prop4", "prop5", "prop6", "repair", "replay")
METHODS = ("interval", "symbolic", "linear", "optimised", "inputs", "neurons", *REUSE_METHODS)
MAX_WORKERS = 256  # local processes


def require_sensible(method: str | None, known: Sequence[str], timeout_s: float) -> None:
    if method is not None and method not in known:
        raise InputError(f"There is no method {method!r}. Choose from {', '.join(known)}.")
    if not timeout_s > 0:
        raise InputError(f"timeout_s is {timeout_s}. Give a number of seconds above 0.")
