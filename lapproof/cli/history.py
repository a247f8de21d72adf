"""`lapproof history`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import add_model
from lapproof.cli.text.verdicts import duration


def register(commands: Commands) -> None:
    summary = "list a model's ancestors, what changed in each and what its proof cost"
    history = add_command(commands, "history", _history, summary, "lapproof history m2")
    add_model(history)


def _history(arguments: argparse.Namespace) -> Output:
    from lapproof.vehicle.model.folder import load_model

    model = load_model(arguments.model)
    lines = []
    for number, step in enumerate(model.history, 1):
        lines.append(f"{number:>2}  {step.get('digest', '')[:8]:<8}  {step['step']:<6}  {_change(step)}")
        if proof := step.get("proof"):
            methods = ", ".join(sorted(set(proof["methods"].values()) - {"construction"}))
            cost = f"{proof['verdict']} in {duration(proof['solve_s'])} ({methods})"
            cost += f", audited in {duration(proof['audit_s'])}"
            moved = (
                f"; the waypoint moved by at most {proof['difference_px']:.1f} px"
                if proof["difference_px"]
                else ""
            )
            lines.append(f"{'':<22}{cost}{moved}")
    if problem := model.proof_problem():
        lines.append(f"As it stands this model is not proved: {problem}.")
    return Output(
        {"digest": model.digest, "parent": model.parent, "history": model.history}, "\n".join(lines)
    )


def _change(step: Mapping[str, Any]) -> str:
    changes = []
    if "held_out_mae_px" in step:
        error = f"held-out error {step['held_out_mae_px']:.1f} px"
        changes.append(f"{step['frames']} frames of {', '.join(step['data'])}; {error}")
    if step["step"] == "calibrate":
        changes.append(f"a new monitor from {step['frames']} frames of {', '.join(step['data'])}")
    if step.get("logs"):
        widened = f"{step['widened_neurons']} neurons widened (the domain by {step['domain_growth']:.2%})"
        changes.append(
            f"{widened} from {', '.join(step['logs'])}; incidents accepted: {len(step['accepted'])}"
        )
    if step.get("properties_changed"):
        changes.append("new properties")
    return "; ".join(changes) or "proved again"
