"""The report's opening: the verdict in a sentence, and the next step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lapproof.offline_verify.review.drive_table import DriveTable
from lapproof.offline_verify.review.report.commands import next_name, tuning_command, words
from lapproof.offline_verify.review.report.dry_run import DryRun
from lapproof.offline_verify.review.report.gallery import Gallery


@dataclass(frozen=True)
class Advice:
    verdict: str | None  # None if no model was given
    headline: str
    next_step: str
    command: str  # ticked incidents are added to its end
    needed: bool  # False if the command would change nothing


def advise(drives: Sequence[DriveTable], outlook: DryRun | None, incidents: int) -> Advice:
    logs = words(*(drive.folder for drive in drives))
    if outlook is None:
        return _unchecked(drives, logs, incidents)
    name, held = outlook.folder.resolve().name, len(outlook.held_back)
    out = words(next_name(outlook.folder))
    command = f"lapproof verify {words(outlook.folder)} --logs {logs} --out {out}"
    verdict, grew = outlook.default.proof.verdict, outlook.default is not outlook.standing
    frames = count(outlook.default.change.frames_taken_in, "new frame")
    broken = outlook.standing.proof.verdict == "violated"
    if broken or not (outlook.standing.proof.proved or verdict == "proved"):
        headline = f"{name} breaks a property." if broken else f"{name} could not be proved."
        step = "Do not let it drive. Run this for the details, then tune the head or change the properties."
        return Advice("violated" if broken else verdict, headline, step, command, True)
    if verdict != "proved":
        harm = "breaks a property" if verdict == "violated" else "could not be proved"
        headline = f"{name} is proved as it stands, but taking in {frames} {harm}."
        step = f"Keep driving {name}. Run this to learn how much of the enlargement can be proved."
        return Advice(verdict, headline, step, command, True)
    headline = f"{name} stays proved with {frames} taken in." if grew else f"{name} is proved on its domain."
    if held:
        step = f"Review {count(held, 'held-back incident')} below, and tick what is ordinary driving. "
        step += "Then run this, and drive the model that it writes."
    elif grew:
        step = "Run this to keep the wider domain, and drive the model that it writes."
    elif problem := outlook.model.proof_problem():
        step = f"The car will not arm with this folder, since {problem}. Run this to store the proof."
    else:
        look = f"Review {count(incidents, 'incident')} below. " if incidents else ""
        return Advice(verdict, headline, f"{look}There is nothing new to take in: drive on.", command, False)
    return Advice(verdict, headline, step, command, True)


def advise_on(galleries: Sequence[Gallery], outlook: DryRun | None) -> Advice:
    """For a report with no logs."""
    verdict = outlook.standing.proof.verdict if outlook else None
    searched, found, silent = (
        sum(g.stored.counts()[key] for g in galleries) for key in ("searched", "found", "silent")
    )
    monitored = [each for each in galleries if each.stored.kind == "waypoint" and each.stored.failures]
    headline = f"{count(found, 'failure')} from {count(searched, 'seed')}"
    headline += f", and the monitor missed {silent:,}." if monitored else "."
    if outlook and verdict != "proved":
        step = "Do not let this model drive, since it is not proved. Run this for the details."
        return Advice(verdict, headline, step, f"lapproof verify {words(outlook.folder)}", True)
    if not monitored:
        step = "Look through them below." if found else "Explore for longer, or allow larger changes."
        return Advice(verdict, headline, step, "", False)
    model = outlook.folder if outlook else Path(monitored[0].stored.models[0].path)
    step = "Look at the worst below. If you tune the head on them, explore the new model too."
    kind = outlook.model.label_kind if outlook else monitored[0].stored.label_kind
    suitable = [each.folder for each in monitored if each.stored.label_kind == kind]
    return Advice(verdict, headline, step, tuning_command(model, *suitable), bool(suitable))


def _unchecked(drives: Sequence[DriveTable], logs: str, incidents: int) -> Advice:
    if not any(drive.summary.header.get("model") for drive in drives):
        step = "A drive by hand is material to train on."
        return Advice(None, "No model watched this drive.", step, f"lapproof train {logs} --out MODEL", True)
    step = "Make this report again with --model MODEL for the verdict and the heat maps. Or "
    step += "tick the incidents that are ordinary driving, and run this" if incidents else "run this"
    command = f"lapproof verify MODEL --logs {logs} --out NEW_MODEL"
    headline = f"{count(incidents, 'incident')}. No model was given, so no proof was checked."
    return Advice(None, headline, f"{step} with your model's folder.", command, True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
