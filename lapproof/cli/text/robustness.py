"""The findings of `lapproof robust`, in words."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from lapproof.cli.options import shortened
from lapproof.cli.text.verdicts import frame_change_lines, pair_text


def finding_lines(data: Mapping[str, Any]) -> list[str]:
    lines = []
    if data["verdict"] == "proved":
        scope = "in float32" if data["arithmetic"] == "float32" else "over the real numbers"
        lines.append(f"The proof ({data['method']}) passed the auditor, and holds {scope}.")
    elif data["verdict"] == "unknown":
        lines.append(f"Not proved: {data['reason']}.")
    else:
        lines += _witness_lines(data)
    if data["vacuous"]:
        lines.append("VACUOUS: no input within the bounds reaches that confidence (proved).")
    elif data["vacuous"] is None:
        lines.append("It may be vacuous: no input that reaches the confidence was found or ruled out.")
    elif data["verdict"] == "proved" and data["confidence"]:
        lines.append("It is not vacuous: an input within the bounds reaches that confidence.")
    if (search := data["search"]) and search["proved_at"]:
        broken = f"; at {search['violated_at']} it is violated" if search["violated_at"] else ""
        lines.append(
            f"The best value of {search['parameter']} that was proved is {search['proved_at']}{broken}."
        )
    elif search:
        lines.append(f"No value of {search['parameter']} could be proved.")
    return lines + (_model_lines(data) if "coverage" in data else [])


def _witness_lines(data: Mapping[str, Any]) -> list[str]:
    outputs = data["witness_outputs"]
    if "coverage" in data:
        return [
            f"Witness: {pair_text(data, [*outputs[0], *outputs[1]])}.",
            "The points are in feature space and may match no image. --json lists them.",
        ]
    return [
        f"{name} {shortened(x)}: class {y.index(max(y))}, "
        f"confidence {1 / sum(math.exp(logit - max(y)) for logit in y):.6f}"
        for name, x, y in zip(("x  =", "x' ="), data["witness"], outputs, strict=True)
    ]


def _model_lines(data: Mapping[str, Any]) -> list[str]:
    where = "in the domain" + " and above the confidence" * bool(data["confidence"])
    agree = (
        "" if data["labels_agree"] is None else f"; the label agrees on {data['labels_agree']:.0%} of them"
    )
    aside = ["This is about a softmax head fitted on the features. That head does not drive the car."]
    return [
        *aside * bool(data["confidence"]),
        f"{data['covered_frames']} of {data['held_out_frames']} held-out frames ({data['coverage']:.0%}) "
        f"are {where}{agree}.",
        *(f"For scale: {line}." for line in frame_change_lines(data["frame_change"])),
    ]
