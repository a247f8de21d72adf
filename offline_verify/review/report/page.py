"""Gathering what the report says, and writing it as one HTML file."""

from __future__ import annotations

import base64
import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from lapproof.errors import InputError
from lapproof.monitor.enlargement.quarantine import REASONS
from lapproof.offline_verify.review.drive_table import distinct, read_table
from lapproof.offline_verify.review.report import charts, clips
from lapproof.offline_verify.review.report.activation_map import ActivationMap
from lapproof.offline_verify.review.report.advice import Advice, advise, advise_on, count
from lapproof.offline_verify.review.report.commands import labelling_command
from lapproof.offline_verify.review.report.dry_run import DryRun, dry_run
from lapproof.offline_verify.review.report.gallery import MAX_GALLERIES, make_gallery
from lapproof.offline_verify.review.report.incidents import Finding, review
from lapproof.offline_verify.review.report.results import read_result
from lapproof.progress import Progress, silent
from lapproof.staging import require_new, write_new
from lapproof.vehicle.model.folder import load_model
from lapproof.vehicle.recordings.explored import is_exploration

TIMEOUT_S = 10.0
MAX_LOGS = 200
FATES = ("held", "open", "trouble", "taken", "known")  # in the order that they deserve a look


@dataclass(frozen=True)
class Written:
    advice: Advice
    incidents: int
    held_back: list[str]
    clips: int
    size_bytes: int


def write_report(
    logs: Sequence[Path],
    out: Path,
    model_folder: Path | None = None,
    results: Sequence[Path] = (),
    timeout_s: float = TIMEOUT_S,
    progress: Progress = silent,
) -> Written:
    """`logs` may include folders that `explore` wrote."""
    require_new(out)
    logs, explored = _sorted_out(logs)
    extra, galleries = [read_result(path) for path in results], [make_gallery(each) for each in explored]
    progress("Reporting", 0, len(logs) + 2)
    outlook = dry_run(load_model(model_folder), model_folder, logs, timeout_s) if model_folder else None
    findings, pictured = [], {}
    for done, folder in enumerate(logs, 1):
        progress("Reporting", done, len(logs) + 2)
        drive = read_table(folder)
        found, pictured[drive] = review(drive, outlook.model.bounds if outlook else None)
        findings += found
    fates = {finding: _fate(finding, outlook) for finding in findings}
    findings.sort(key=lambda finding: (FATES.index(fates[finding]), not finding.notes, -finding.score))
    made = clips.make_clips(
        findings, pictured, ActivationMap(outlook.model) if outlook and findings else None
    )
    advice = advise(list(pictured), outlook, len(findings)) if logs else advise_on(galleries, outlook)
    page = _render(
        advice=advice,
        drives=list(pictured),
        score_span=charts.score_span(list(pictured)) if logs else None,
        to_label=labelling_command(logs),
        outlook=outlook,
        findings=findings,
        by_drive={
            drive: [each for each in enumerate(findings) if each[1].drive is drive] for drive in pictured
        },
        fates=fates,
        clips=made,
        results=extra,
        galleries=galleries,
        timeout_s=timeout_s,
    )
    write_new(out, page)
    progress("Reporting", len(logs) + 2, len(logs) + 2)
    return Written(advice, len(findings), list(outlook.held_back if outlook else ()), len(made), len(page))


def _sorted_out(folders: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The logs, and the explorations."""
    folders = distinct(folders)
    logs, explored = (
        [each for each in folders if is_exploration(each) == wanted] for wanted in (False, True)
    )
    for given, most, name in ((logs, MAX_LOGS, "logs"), (explored, MAX_GALLERIES, "explorations")):
        if len(given) > most:
            raise InputError(
                f"{len(given)} {name} were given, and a report takes {most}. Make several reports."
            )
    return logs, explored


def _fate(finding: Finding, outlook: DryRun | None) -> str:
    """What `verify` would do with the incident."""
    if outlook is None:
        return "open" if finding.drive.summary.header.get("model") else "trouble"
    if finding.incident.id in outlook.held_back:
        return "held"
    if finding.novel:
        return "taken"
    return "known" if finding.within_bounds else "trouble"


def _render(**facts: Any) -> bytes:
    files = resources.files(__package__) / "templates"
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(
        count=count, clock=_clock, cost=_cost, percent=_percent, shell=shlex.quote, cause=_cause
    )
    script = (files / "report.js").read_text("utf-8")
    page = pages.get_template("report.html").render(
        **facts,
        charts=charts,
        max_clips=clips.MAX_CLIPS,
        style=(files / "report.css").read_text("utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")  # a file's name may be no Unicode


def _cause(name: str) -> str:
    return REASONS.get(name, f"alarm '{name}'")


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * max(seconds, 0)), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def _cost(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _percent(share: float) -> str:
    """Neither 0% nor 100% unless it is so."""
    if 0 < share < 0.0001:
        return "<0.01%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.{0 if share == 0 or share >= 1 else 2 if share < 0.01 else 1}%}"
