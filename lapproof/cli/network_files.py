"""What the commands on a network's file have in common: two flags, and the words for their evidence."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from lapproof.cli.options import shortened
from lapproof.cli.text.verdicts import margin_text


def add_arithmetic(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--float32", action="store_true", help="cover float32 rounding too, not only real numbers")
    add("--no-normalise", action="store_true", help="ignore the scaling in a .nnet file's header")


def evidence_lines(data: Mapping[str, Any]) -> list[str]:
    if data["verdict"] == "proved":
        scope = (
            "in float32, for any order of summation"
            if data["arithmetic"] == "float32"
            else "over the real numbers; --float32 adds rounding"
        )
        leaves = f"{data['leaves']} {'leaf' if data['leaves'] == 1 else 'leaves'}"
        return [f"The proof has {leaves} and holds {scope}."]
    if data["verdict"] == "violated":
        return [
            f"input: {shortened(data['witness'], ' ')}",
            f"output: {shortened(data['witness_outputs'], ' ')}",
        ]
    return [data["reason"] + margin_text(*data["margin"])]
