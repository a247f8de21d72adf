"""Properties as VNN-LIB and results in VNN-COMP's format, for other verifiers to read."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.problem import Disjunct, Region

VERDICTS = ("sat", "unsat", "unknown", "timeout")


def write_vnnlib(region: Region, outputs: int, comment: str, more_boxes: Sequence[Region] = ()) -> str:
    """VNN-LIB for one region. Each row takes the plainest form it can, as many readers know no sums.

    The region's cases are unsafe in `more_boxes` too, which become alternatives to its own box.
    """
    lines = [f"; {line}".rstrip() for line in comment.splitlines()]
    lines += [f"(declare-const X_{index} Real)" for index in range(len(region.lower))]
    lines += [f"(declare-const Y_{index} Real)" for index in range(outputs)]
    lines += _one_of([_bounds(box) for box in (region, *more_boxes)])
    lines += _one_of([_rows(case) for case in region.cases] or [["false"]])
    return "\n".join(lines) + "\n"


def _one_of(alternatives: list[list[str]]) -> list[str]:
    if len(alternatives) == 1:
        return [f"(assert {row})" for row in alternatives[0]]
    return ["(assert (or", *(f"    (and {' '.join(rows) or 'true'})" for rows in alternatives), "))"]


def _bounds(box: Region) -> list[str]:
    return [
        f"({relation} X_{index} {_number(side[index])})"
        for index in range(len(box.lower))
        for relation, side in ((">=", box.lower), ("<=", box.upper))
    ]


def result_text(verdict: str, x: Array | None = None, y: Array | None = None) -> str:
    """A VNN-COMP result file. `sat` comes with its counterexample: the input x and the output y."""
    if verdict not in VERDICTS:
        raise ValueError(f"{verdict!r} is not one of {VERDICTS}")
    if verdict != "sat":
        return verdict + "\n"
    if x is None or y is None:
        raise ValueError("sat needs a counterexample")
    pairs = (f"({name} {_number(value)})" for name, value in [*_named("X", x), *_named("Y", y)])
    return "sat\n(" + "\n ".join(pairs) + ")\n"


def _named(letter: str, values: Array) -> list[tuple[str, float]]:
    return [(f"{letter}_{index}", float(value)) for index, value in enumerate(np.ravel(values))]


def _number(value: float) -> str:
    """Digits that read back as the same double. SMT-LIB has no exponents."""
    if 0 < abs(value) < sys.float_info.min:
        return format(Decimal(value), "f")  # the reader takes a denormal only if it is exact
    return np.format_float_positional(np.float64(value + 0.0), trim="0")


def _rows(case: Disjunct) -> list[str]:
    rows = []
    for number, (limit, strict) in enumerate(zip(case.limits, case.strict, strict=True)):
        terms = _named("Y", case.outputs[number])
        terms += [] if case.inputs is None else _named("X", case.inputs[number])
        rows.append(_row([(name, factor) for name, factor in terms if factor], limit, "" if strict else "="))
    return rows


def _row(terms: list[tuple[str, float]], limit: float, equal: str) -> str:
    match sorted(terms, key=lambda term: -term[1]):
        case [(name, 1.0)]:
            return f"(<{equal} {name} {_number(limit)})"
        case [(name, -1.0)]:
            return f"(>{equal} {name} {_number(-limit)})"
        case [(smaller, 1.0), (larger, -1.0)] if limit == 0:
            return f"(<{equal} {smaller} {larger})"
    products = [f"(* {_number(factor)} {name})" for name, factor in terms] or ["0.0"]
    total = products[0] if len(products) == 1 else f"(+ {' '.join(products)})"
    return f"(<{equal} {total} {_number(limit)})"
