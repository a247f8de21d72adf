"""Decoding msgpack that is not trusted, in memory that is in proportion to its size."""

from __future__ import annotations

from typing import Any, TypeVar

import msgpack

MAX_LIST_LENGTH = 1 << 17  # room for a list is taken as soon as it is declared. Arrays are stored as bytes
FREE_CONTAINERS = 100_000
BYTES_PER_CONTAINER = 10  # beyond those. An empty list takes 1 byte in the file and 64 in memory

T = TypeVar("T")


def unpack_bounded(data: bytes | memoryview) -> Any:
    """The value that `data` encodes.

    Raises ValueError or TypeError if it is malformed, nests more than 1024 deep or would fill the memory.
    """
    left = FREE_CONTAINERS + len(data) // BYTES_PER_CONTAINER

    def counted(container: T) -> T:
        nonlocal left
        left -= 1
        if left < 0:
            raise ValueError("it holds far too many lists and maps")
        return container

    hook = counted if len(data) > left else None  # each container takes a byte at least
    try:
        return msgpack.unpackb(
            data, strict_map_key=False, max_array_len=MAX_LIST_LENGTH, list_hook=hook, object_hook=hook
        )
    except msgpack.StackError:
        raise ValueError("it nests too deep") from None
