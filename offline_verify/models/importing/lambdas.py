"""Recognising a Keras Lambda that only scales, such as `lambda x: x / 127.5 - 1`, without running it.

Keras stores the function as the marshalled code of the Python that saved it. That is never given to
`marshal`, which trusts its input. Its bytes are matched against the one form that Python 3.5 to 3.13 give
to arithmetic on the argument and a number.
"""

from __future__ import annotations

import base64
import io
import re
import struct

Arithmetic = list[tuple[str, float]]  # ONNX operators, each with its second operand

# The opcodes LOAD_FAST, LOAD_CONST, BINARY_OP and RETURN_VALUE, and those that do nothing.
_UP_TO_3_12 = 124, 100, 122, 83, (0, 151)
_FROM_3_13 = 85, 83, 45, 36, (0, 149)
_BINARY_OP = {0: "Add", 5: "Mul", 10: "Sub", 11: "Div"}  # by its argument
_OWN_OPCODES = {23: "Add", 20: "Mul", 24: "Sub", 27: "Div"}  # up to Python 3.10


def arithmetic_of(stored: object) -> Arithmetic | None:
    """What a Lambda's `function` does to its argument, or None if it is anything but such arithmetic."""
    if isinstance(stored, dict):
        inner = stored.get("items", stored.get("config"))
        stored = inner.get("code", inner.get("value")) if isinstance(inner, dict) else inner
    code = stored[0] if isinstance(stored, list) and stored else stored
    if not isinstance(code, str):
        return None
    try:
        content = base64.b64decode(code) if code.isascii() else code.encode("raw_unicode_escape")
        return _arithmetic(*_code_and_constants(content))
    except (LookupError, ValueError, struct.error):
        return None


def _code_and_constants(content: bytes) -> tuple[bytes, list[float | None]]:
    start = next((at for at in (21, 25) if content[at] & 127 == ord("s")), None)  # after 5 or 6 counts
    if start is None or content[0] & 127 != ord("c") or content[1:5] != b"\1\0\0\0":
        raise ValueError("it is no function of one argument")
    stream = io.BytesIO(content[start + 1 :])
    code = stream.read(*struct.unpack("<I", stream.read(4)))
    kind, count = stream.read(2)
    if kind & 127 != ord(")"):
        raise ValueError("it has no constants")
    constants: list[float | None] = []
    for _ in range(count):
        layout = {"N": None, "g": "<d", "i": "<i"}[chr(stream.read(1)[0] & 127)]
        constants.append(struct.unpack(layout, stream.read(struct.calcsize(layout)))[0] if layout else None)
    return code, constants


def _instructions(code: bytes) -> list[tuple[int, int]]:
    """Each opcode and its argument. Python 3.5 gave an argument two bytes, and most opcodes none."""
    if not code.startswith(b"|\0\0d"):
        return list(zip(code[::2], code[1::2], strict=True))
    return [(part[0], int.from_bytes(part[1:], "little")) for part in re.findall(b"(?s)[|d]..|.", code)]


def _arithmetic(code: bytes, constants: list[float | None]) -> Arithmetic | None:
    load_argument, load_constant, binary, end, idle = _FROM_3_13 if code[0] == 149 else _UP_TO_3_12
    first, *body, last = (pair for pair in _instructions(code) if pair[0] not in idle)
    if first != (load_argument, 0) or last[0] != end:
        return None
    steps = []
    for (load, index), (opcode, argument) in zip(body[::2], body[1::2], strict=True):
        if load != load_constant or (number := constants[index]) is None:
            return None
        own = {} if code[0] in idle else _OWN_OPCODES  # from 3.11, code begins with RESUME
        steps.append((_BINARY_OP[argument] if opcode == binary else own[opcode], float(number)))
    return steps
