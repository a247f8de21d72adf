"""The report's opening: the verdict in a sentence, and the next step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lapproof.offline_verify.models.training.head import is_fitted
from lapproof.offline_verify.review.drive_table import DriveTable
from lapproof.offline_verify.review.report.dry_run import DryRun
from lapproof.offline_verify.review.report.gallery import Gallery
from lapproof.offline_verify.spec.outcome import Verdict
from lapproof.offline_verify.wording import count, next_model_name, quoted, tuning_command


@dataclass(frozen=True)
class Advice:
    """What the page opens with."""

    verdict: Verdict | None  # None if no model was given
    headline: str
    next_step: str
    command: str | None  # None if there is nothing to run. Ticked incidents are added to its end


def advice_on_drives(drives: Sequence[DriveTable], dry_run: DryRun | None, incidents: int) -> Advice:
    """The opening of a report on logs."""
    logs = quoted(*(drive.folder for drive in drives))
    if dry_run is None:
        return _advice_with_no_model(drives, logs, incidents)
    name = dry_run.folder.resolve().name
    out = quoted(next_model_name(dry_run.folder))
    command = f"lapproof verify {quoted(dry_run.folder)} --logs {logs} --out {out}"
    verdict = dry_run.default.proof.verdict
    frames = count(dry_run.default.change.frames_taken_in, "new frame")
    broken = dry_run.standing.proof.verdict == "violated"
    if broken or not (dry_run.standing.proof.proved or verdict == "proved"):
        headline = f"{name} breaks a property." if broken else f"{name} could not be proved."
        step = "Do not let it drive. Run this for the details, then tune the head or change the properties."
        return Advice("violated" if broken else verdict, headline, step, command)
    if verdict != "proved":
        harm = "breaks a property" if verdict == "violated" else "could not be proved"
        headline = f"{name} is proved as it stands, but taking in {frames} {harm}."
        step = f"Keep driving {name}. Run this to learn how much of the enlargement can be proved."
        return Advice(verdict, headline, step, command)
    headline = f"{name} is proved on its domain."
    if dry_run.enlarges:
        headline = f"{name} stays proved with {frames} taken in."
    if dry_run.held_back:
        step = (
            f"Review {count(len(dry_run.held_back), 'held-back incident')} below, and tick what is ordinary "
            "driving. Then run this, and drive the model that it writes."
        )
    elif dry_run.enlarges:
        step = "Run this to keep the wider domain, and drive the model that it writes."
    elif problem := dry_run.model.proof_problem():
        step = f"The car will not arm with this folder, since {problem}. Run this to store the proof."
    else:
        look = f"Review {count(incidents, 'incident')} below. " if incidents else ""
        return Advice(verdict, headline, f"{look}There is nothing new to take in: drive on.", None)
    return Advice(verdict, headline, step, command)


def _advice_with_no_model(drives: Sequence[DriveTable], logs: str, incidents: int) -> Advice:
    if not any(drive.had_model for drive in drives):
        step = "A drive by hand is material to train on."
        return Advice(None, "No model watched this drive.", step, f"lapproof train {logs} --out MODEL")
    step = "Make this report again with --model MODEL for the verdict and the class activation maps. Or "
    step += "tick the incidents that are ordinary driving, and run this" if incidents else "run this"
    command = f"lapproof verify MODEL --logs {logs} --out NEW_MODEL"
    headline = f"{count(incidents, 'incident')}. No model was given, so no proof was checked."
    return Advice(None, headline, f"{step} with your model's folder.", command)


def advice_on_explorations(galleries: Sequence[Gallery], dry_run: DryRun | None) -> Advice:
    """The opening of a report with no logs."""
    verdict = dry_run.standing.proof.verdict if dry_run else None
    counts = [gallery.stored.counts() for gallery in galleries]
    searched, found, silent = (sum(row[key] for row in counts) for key in ("searched", "found", "silent"))
    monitored = [
        gallery for gallery in galleries if gallery.stored.kind == "waypoint" and gallery.stored.failures
    ]
    headline = f"{count(found, 'failure')} from {count(searched, 'seed')}"
    headline += f", and the monitor missed {silent:,}." if monitored else "."
    if dry_run and verdict != "proved":
        step = "Do not let this model drive, since it is not proved. Run this for the details."
        return Advice(verdict, headline, step, f"lapproof verify {quoted(dry_run.folder)}")
    if not monitored:
        step = "Look through them below." if found else "Explore for longer, or allow larger changes."
        return Advice(verdict, headline, step, None)
    if dry_run and not is_fitted(dry_run.model.head):
        step = "Look at the worst below. To tune on them, import the network again with --fit-head."
        return Advice(verdict, headline, step, None)
    model = dry_run.folder if dry_run else Path(monitored[0].stored.models[0].path)
    step = "Look at the worst below. If you tune the head on them, explore the new model too."
    kind = dry_run.model.label_kind if dry_run else monitored[0].stored.label_kind
    suitable = [gallery.folder for gallery in monitored if gallery.stored.label_kind == kind]
    return Advice(verdict, headline, step, tuning_command(model, *suitable) if suitable else None)
