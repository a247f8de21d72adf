"""`lapproof report`."""

from __future__ import annotations

import argparse
from pathlib import Path

from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import add_timeout, use_one_blas_thread
from lapproof.errors import InputError


def register(commands: Commands) -> None:
    summary = "write one page on what the car saw, whether it is still proved, and what to do next"
    example = "lapproof report crash day2 --model m1 --out report.html"
    parser = add_command(commands, "report", _report, summary, example)
    add = parser.add_argument
    add("logs", type=Path, nargs="+", metavar="LOG", help="drive logs, or folders that 'explore' wrote")
    add("--model", type=Path, metavar="MODEL", help="for the verdict, the domain and the heat maps")
    add("--out", type=Path, required=True, metavar="FILE.html", help="the file to create")
    add(
        "--results",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE.json",
        help="the saved --json output of 'sample' or 'robust'",
    )
    add_timeout(parser, 10)


def _report(arguments: argparse.Namespace) -> Output:
    use_one_blas_thread()
    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.review.report.page import write_report

    out = arguments.out
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: a browser would not open it as a page. End the name with .html.")
    with progress_bars() as progress:
        written = write_report(
            arguments.logs, out, arguments.model, arguments.results, arguments.timeout, progress
        )
    advice = written.advice
    data = {
        "report": str(out),
        "verdict": advice.verdict,
        "headline": advice.headline,
        "next_step": advice.next_step,
        "command": advice.command if advice.needed else None,
        "incidents": written.incidents,
        "held_back": written.held_back,
        "clips": written.clips,
        "bytes": written.size_bytes,
    }
    held = f" Incidents held back: {len(written.held_back)}." if written.held_back else ""
    text = f"{advice.headline}{held}\nWrote {out} ({written.size_bytes / 1e6:.1f} MB). Open it in a browser."
    return Output(data, text)
