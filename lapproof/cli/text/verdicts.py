"""A verification, in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lapproof.offline_verify.continuous.prove_model import Verification


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"


def describe(verification: Verification) -> str:
    data = verification.as_json()
    width = max((len(each["name"]) for each in data["properties"]), default=0)
    lines = [
        f"Verdict: {data['verdict']} in {duration(data['solve_s'])}, audited in {duration(data['audit_s'])}"
    ]
    lines += [f"  Unknown because {data['reason']}."] if data["reason"] else []
    for each in data["properties"]:
        first, *rest = _property_lines(each, data)
        lines += [f"  {each['name']:<{width}}  {first}", *(f"  {'':<{width}}  {line}" for line in rest)]
    if data["headroom"] is not None:
        lines.append(
            f"Headroom: every neuron's range can grow by {100 * data['headroom']:.3g}% of its width "
            "on each side with no new search."
        )
    if change := data["difference"]:
        lines.append(
            f"Anywhere in the domain, the waypoint is within {change['at_most_px']:.1f} px "
            "of the previous head's (proved)."
        )
    return "\n".join(lines)


def _property_lines(each: Mapping[str, Any], data: Mapping[str, Any]) -> list[str]:
    if each["by_construction"]:
        bounds = data["unclamped_bounds"]
        unclamped = f"; before its clamp, v is within [{bounds[0]:.2f}, {bounds[1]:.2f}]" if bounds else ""
        return [f"true by construction, which is no proof{unclamped}"]
    cost = duration(each["solve_s"])
    if each["verdict"] == "proved":
        lines = [f"proved by {each['method']} in {cost}"]
    elif each["verdict"] == "violated" and each["robustness"]:
        lines = [f"VIOLATED: {pair_text(each['robustness'], each['witness_outputs'])} (found in {cost})"]
        lines.append("The points are in feature space and may match no image. --json lists them.")
    elif each["verdict"] == "violated":
        at = ", ".join(
            f"{name} = {value:.4f}"
            for name, value in zip(("v", "probe"), each["witness_outputs"], strict=False)
        )
        lines = [f"VIOLATED: a point of the domain gives {at} (found by {each['method']} in {cost})"]
        lines.append("The point is in feature space and may match no image. --json lists it.")
    else:
        lines = [f"UNKNOWN after {cost}: {each['reason']}{margin_text(*each['margin'])}"]
    frames = f"{each['covered_frames']} of {data['held_out_frames']} held-out frames"
    covers = f"covers {frames} ({each['coverage']:.0%})"
    agree = (
        "" if each["labels_agree"] is None else f"; the label agrees on {each['labels_agree']:.0%} of them"
    )
    lines.append(f"VACUOUS: it {covers}" if each["vacuous"] else covers + agree)
    if facts := each["robustness"]:
        lines += [facts["statement"], *frame_change_lines(facts["frame_change"])]
    return lines + attempt_lines(each["attempts"])


def pair_text(facts: Mapping[str, Any], outputs: Sequence[float]) -> str:
    """`outputs` are a model's at one point of a witness, and then at the other."""
    first, second = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
    if facts["pixels"] is not None:
        return f"two nearby points of the domain give v = {first[0]:.4f} and {second[0]:.4f}"
    from lapproof.offline_verify.robustness.turns import TURNS

    before, after = (TURNS[each.index(max(each))] for each in (first, second))
    return f"a confident '{before}' becomes '{after}' at a nearby point of the domain"


def frame_change_lines(change: Mapping[str, float] | None) -> list[str]:
    if change is None:
        return []
    return [
        f"from one held-out frame to the next, the neuron that changes most does so by "
        f"{change['median']:.1%} (median) or {change['p95']:.1%} (95th percentile)"
    ]


def margin_text(at_least: float | None, at_most: float | None) -> str:
    if at_least is None or at_most is None:
        return ""
    return f"; the margin is between {at_least:.4g} and {at_most:.4g}, and is safe above 0"


def attempt_lines(attempts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Why the methods that were tried first did not settle it, those with one reason together."""
    by_reason: dict[str, list[str]] = {}
    for attempt in attempts:
        if not attempt["settled"]:
            by_reason.setdefault(attempt["why_not"], []).append(attempt["method"])
    return [f"not by {', '.join(methods)}: {reason}" for reason, methods in by_reason.items()]
