"""`lapproof verify`."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lapproof.cli.command import EXIT_CODES, Commands, Output, add_command
from lapproof.cli.options import (
    add_model,
    add_timeout,
    add_workers,
    number,
    open_workers,
    use_one_blas_thread,
)
from lapproof.cli.text.verdicts import describe
from lapproof.offline_verify.methods import REUSE_METHODS

_MAX_LISTED = 12


def register(commands: Commands) -> None:
    verify = add_command(
        commands,
        "verify",
        _verify,
        "enlarge a model's domain from logs and prove its properties again",
        "lapproof verify m1 --logs crash day2 --out m2",
    )
    add = verify.add_argument
    add_model(verify)
    share = number(lambda value: 0 <= value <= 1, "from 0 to 1")
    add(
        "--logs",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="LOG",
        help="drives to take into the domain",
    )
    add(
        "--accept",
        nargs="+",
        action="extend",
        default=[],
        metavar="ID",
        help="take in these held-back incidents too, or the frames FOLDER:FIRST-LAST",
    )
    add(
        "--accept-all",
        action="store_true",
        help="take in every incident, but not the 3 s around a mark, a fault or an operator's stop",
    )
    add("--share", type=share, default=1.0, metavar="S", help="enlarge the domain only this share of the way")
    add("--properties", type=Path, metavar="FILE", help="prove these properties in place of the model's")
    add(
        "--previous",
        type=Path,
        metavar="MODEL",
        help="reuse this model's proof, and bound the change from its head",
    )
    add("--from-scratch", action="store_true", help="reuse no proof")
    add(
        "--method",
        choices=REUSE_METHODS,
        metavar="NAME",
        help=f"try only this way of reuse: {', '.join(REUSE_METHODS)}",
    )
    add("--no-headroom", action="store_true", help="prove no more than was asked")
    add_timeout(verify, 120)
    add(
        "--out",
        type=Path,
        metavar="MODEL",
        help="the folder to create, if it is proved or its parent was not",
    )
    add_workers(verify)


def _verify(arguments: argparse.Namespace) -> Output:
    use_one_blas_thread()
    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.continuous.verify import verify_model
    from lapproof.offline_verify.review.report.commands import report_command

    with open_workers(arguments) as workers, progress_bars() as progress:
        result = verify_model(
            arguments.model,
            arguments.logs,
            out=arguments.out,
            accept=arguments.accept,
            accept_all=arguments.accept_all,
            share=arguments.share,
            properties=arguments.properties,
            previous=arguments.previous,
            from_scratch=arguments.from_scratch,
            method=arguments.method,
            headroom=not arguments.no_headroom,
            timeout_s=arguments.timeout,
            workers=workers,
            progress=progress,
        )
    data = result.facts
    lines = [*_enlargement_lines(data), describe(result.verification)]
    lines += [*(f"WARNING: {warning}" for warning in data["warnings"]), *_next_steps(data, arguments)]
    if result.held_back:
        lines.append(f"To see the held-back incidents: {report_command(arguments.logs, arguments.model)}")
    return Output(data, "\n".join(lines), EXIT_CODES[result.verdict])


def _enlargement_lines(data: Mapping[str, Any]) -> list[str]:
    if not data["logs"]:
        return []
    lines = [
        f"Took in {data['frames_taken_in']} frames, which widen {data['widened_neurons']} Flatten neurons "
        f"(the domain by {data['domain_growth']:.2%}) and {data['widened_early_neurons']} early ones."
    ]
    lines += [
        f"Part of {log} could not be read: {causes[0]}." for log, causes in data["damaged_logs"].items()
    ]
    if taken := data["taken_in"]:
        unflagged = data["frames_taken_in"] - sum(each["frames"] for each in taken)
        lines.append(
            f"Taken in, besides {unflagged} frames that lay in the buffer:" if unflagged else "Taken in:"
        )
        # What a person accepted comes first, and is never cut short.
        accepted = len(data["accepted"])
        lines += [f"  {_place(each)}: accepted ({each['reason']})" for each in taken[:accepted]]
        lines += _listed([f"{_place(each)}: ordinary driving" for each in taken[accepted:]])
    if held := data["held_back"]:
        count = len({each["id"] for each in held})
        lines.append(f"Held back {count} incident{'s' if count > 1 else ''}:")
        lines += _listed([f"{_place(each)}: {each['reason']}" for each in held])
        lines += [
            "If one is ordinary driving, add --accept ID. The 3 s around a mark, a fault or an operator's",
            "stop stay out even then. To take in those, or part of an incident: --accept FOLDER:FIRST-LAST",
        ]
    if fewer := [each for each in held if each["still_flagged"] < each["flagged"]]:
        lines.append("Frames like these were taken in, so the new model flags less of what was held back:")
        lines += [f"  {_place(each)}: {_still_flagged(each)}" for each in fewer]
    return [*lines, ""]


def _place(incident: Mapping[str, Any]) -> str:
    return f"{incident['id']}  {incident['log']} frames {incident['first']}-{incident['last']}"


def _still_flagged(incident: Mapping[str, Any]) -> str:
    if not incident["still_flagged"]:
        return "NO LONGER FLAGGED"
    return f"{incident['still_flagged']} of its {incident['flagged']} frames are still flagged"


def _next_steps(data: Mapping[str, Any], arguments: argparse.Namespace) -> list[str]:
    lines = []
    if data["opened_by"]:
        lines.append("These frames opened the unsafe corner, most to blame first:")
        lines += _listed(
            [
                f"{o['log']} frame {o['frame']} ({o['property']}): "
                f"neurons {', '.join(map(str, o['neurons']))}"
                for o in data["opened_by"]
            ]
        )
    if data["provable_share"]:
        lines.append(
            f"{data['provable_share']:.1%} of the enlargement can be proved. "
            f"To take that much, add --share {data['provable_share']:g}"
        )
    if data["model"]:
        return [
            *lines,
            f"Wrote {data['model']}"
            + ", marked as not proved, like its parent." * (data["verdict"] != "proved"),
        ]
    if arguments.out:
        return [*lines, f"{shlex.quote(str(arguments.out))} was not written, since it is not proved."]
    return (
        [*lines, "Nothing was written. To keep the result, add --out NEW_MODEL."]
        if data["verdict"] == "proved"
        else lines
    )


def _listed(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _MAX_LISTED} more; --json lists all"] if len(lines) > _MAX_LISTED else []
    return [f"  {line}" for line in lines[:_MAX_LISTED] + more]
