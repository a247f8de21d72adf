"""The report's page: what it says, and how the templates make one HTML file of that."""

from __future__ import annotations

import base64
import hashlib
import shlex
from dataclasses import dataclass
from importlib import resources

import jinja2

from lapproof.monitor.log.records import WOULD_STOP
from lapproof.monitor.weakness import REMEDIES
from lapproof.monitor.wording import graded_cause, incident_in_words
from lapproof.offline_verify.review.drive_table import DriveTable
from lapproof.offline_verify.review.report import charts, clips
from lapproof.offline_verify.review.report.advice import Advice
from lapproof.offline_verify.review.report.clips import Clip
from lapproof.offline_verify.review.report.dry_run import DryRun
from lapproof.offline_verify.review.report.gallery import Gallery
from lapproof.offline_verify.review.report.incidents import ReviewedIncident
from lapproof.offline_verify.review.report.results import SavedResult
from lapproof.offline_verify.wording import count, labelling_command


@dataclass(frozen=True)
class ReportPage:
    """What the page says. The templates know each field by its name."""

    advice: Advice
    dry_run: DryRun | None  # None if no model was given
    monitor_weakness: str | None  # of that model, or else of the first weakly monitored one that drove
    drives: list[DriveTable]
    incidents: list[ReviewedIncident]  # in the order shown
    groups: dict[ReviewedIncident, str]
    clips: dict[ReviewedIncident, Clip]
    galleries: list[Gallery]
    results: list[SavedResult]

    def render(self) -> bytes:
        """The HTML, with its style, script and pictures inside."""
        files = resources.files(__package__) / "templates"
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters.update(
            count=count,
            clock=_clock,
            cost=_cost,
            percent=_percent,
            shell=shlex.quote,
            graded=graded_cause,
            in_words=incident_in_words,
        )
        script = (files / "report.js").read_text("utf-8")
        page = templates.get_template("report.html").render(
            vars(self),
            incidents_of=self._incidents_of,
            charts=charts,
            score_span=charts.score_span(self.drives) if self.drives else None,
            labelling_command=labelling_command([drive.folder for drive in self.drives]),
            MAX_CLIPS=clips.MAX_CLIPS,
            WOULD_STOP=WOULD_STOP,
            REMEDIES=REMEDIES,
            style=(files / "report.css").read_text("utf-8"),
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        return page.encode(errors="replace")  # a file's name may be no Unicode

    def _incidents_of(self, drive: DriveTable) -> dict[int, ReviewedIncident]:
        """A drive's incidents, by their position on the page."""
        return {place: reviewed for place, reviewed in enumerate(self.incidents) if reviewed.drive is drive}


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * max(seconds, 0)), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def _cost(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _percent(fraction: float) -> str:
    """The fraction in percent, which is neither 0% nor 100% unless it is so."""
    if 0 < fraction < 0.0001:
        return "<0.01%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    if fraction == 0 or fraction >= 1:
        return f"{fraction:.0%}"
    return f"{fraction:.2%}" if fraction < 0.01 else f"{fraction:.1%}"
