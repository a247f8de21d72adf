"""Cooperative cancellation, for work that is given no deadline of its own, such as reading and auditing.

Long loops call `checkpoint`. It does nothing, unless the work runs inside a `run_until` whose condition has
come true. Work is abandoned at those calls and nowhere else, in any thread, with no signal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("conditions", default=())


class _Cancelled(BaseException):
    """No `Exception`, so that no handler of errors can take unfinished work for a result."""


def run_until(is_due: Callable[[], bool], work: Callable[[], T]) -> T | None:
    """What `work` returns, or None if `is_due()` was true at one of its checkpoints. Calls may be nested."""
    outer = _conditions.set((*_conditions.get(), is_due))
    try:
        return work()
    except _Cancelled as cancelled:
        if cancelled.args[0] is not is_due:
            raise
        return None
    finally:
        _conditions.reset(outer)


def checkpoint() -> None:
    """Abandon the work here, if a `run_until` around it is due."""
    for is_due in _conditions.get():
        if is_due():
            raise _Cancelled(is_due)


def with_checkpoints(items: Iterable[T]) -> Iterator[T]:
    """The items, with a checkpoint before each."""
    for item in items:
        checkpoint()
        yield item
