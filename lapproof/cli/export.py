"""`lapproof export` and `lapproof label`."""

from __future__ import annotations

import argparse
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import whole
from lapproof.cli.terminal import progress_bars
from lapproof.errors import InputError

MAX_SELECTED = 2000


def register(commands: Commands) -> None:
    summary = "write logs as MCAP, CSV, NPZ or frames to label, or a model as VNN-LIB"
    examples = (
        "lapproof export day2 --out day2.mcap",
        "lapproof export crash day2 --select 50 --out to-label",
        "lapproof export m2 --out m2-vnnlib",
    )
    add = add_command(commands, "export", _export, summary, "\n  ".join(examples)).add_argument
    add("sources", type=Path, nargs="+", metavar="LOG|MODEL", help="logs, or one model")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="for logs a .mcap, .csv or .npz file; for a model or a selection, a folder",
    )
    add(
        "--select",
        type=whole(1, MAX_SELECTED),
        metavar="N",
        help="take up to N flagged frames, as varied as can be",
    )

    summary = "label a selection of frames in a browser, for 'tune'"
    add = add_command(commands, "label", _label, summary, "lapproof label to-label").add_argument
    add("folder", type=Path, metavar="FOLDER", help="what 'export --select' wrote")
    add("--on", metavar="HOST:PORT", help="where to serve (default: 127.0.0.1:8766); other hosts get a token")


def _export(arguments: argparse.Namespace) -> Output:
    from lapproof.monitor.folders import MANIFEST, what_was_given
    from lapproof.monitor.log.reader import is_log

    sources, out = arguments.sources, arguments.out
    for source in sources:
        if (source / MANIFEST).exists():
            if len(sources) > 1 or arguments.select:
                raise InputError(f"{source}: a model is exported by itself, with no log and no --select.")
            return _export_model(source, out)
        if not is_log(source):
            cause = what_was_given(source, "it is neither a log nor a model")
            raise InputError(f"{source}: {cause}. Give a folder that 'replay', 'drive' or 'train' wrote.")
    return _export_logs(sources, out, arguments.select)


def _export_model(folder: Path, out: Path) -> Output:
    from lapproof.offline_verify.continuous.export import export_model

    with progress_bars() as progress:
        found = export_model(folder, out, progress=progress)
    nothing = "true by construction, so there is nothing to check"
    lines = [
        f"Wrote {out}: {found.network}, instances.csv and a file for each property. 'unsat' means that it "
        "holds over the real numbers."
    ]
    if found.boxes > 1:
        lines.append(f"Each file of a [[property]] covers all {found.boxes} boxes of the domain.")
    lines += [f"  {name}: {file or nothing}" for name, file in found.properties.items()]
    for name, pair in found.robust.items():
        lines.append(f"  {name}: {f'{pair.property}, of {pair.network}' if pair else nothing}")
        if pair and pair.approximation:
            lines.append(f"    {pair.approximation}")
    if found.no_proof:
        lines.append(f"Even if all are unsat, the model is NOT PROVED: {found.no_proof}.")
    return Output(found, "\n".join(lines))


def _export_logs(sources: list[Path], out: Path, select: int | None) -> Output:
    from lapproof.monitor.log.summary import summarise
    from lapproof.offline_verify.review.drive_table import distinct
    from lapproof.offline_verify.review.export.foxglove import export_mcap
    from lapproof.offline_verify.review.export.selection import export_selection
    from lapproof.offline_verify.review.export.tables import export_csv, export_npz

    logs, suffix = distinct(sources), out.suffix.lower()
    writer = {".mcap": export_mcap, ".csv": export_csv, ".npz": export_npz}.get(suffix)
    with progress_bars() as progress:
        if writer and not select:
            frames = writer(logs, out, progress)
            data, text = {"format": suffix[1:], "frames": frames}, f"Wrote {frames} frames to {out}."
        elif select and not writer:
            frames, flagged = export_selection(logs, out, select, progress)
            data = {"format": "selection", "frames": frames, "candidates": flagged}
            text = f"Chose {frames} of {flagged} flagged frames. Next: lapproof label {shlex.quote(str(out))}"
        else:
            remedy = "name a .mcap, .csv or .npz file, or else a folder together with --select N"
            raise InputError(f"{out}: {remedy}.")
        incomplete = [str(log) for log in logs if not summarise(log, progress).complete]
    lines = [f"{log} is incomplete; 'lapproof inspect' says what is missing." for log in incomplete]
    return Output({"out": str(out), **data, "incomplete": incomplete}, "\n".join([*lines, text]))


def _label(arguments: argparse.Namespace) -> Output:
    from lapproof.offline_verify.review.export.label_page import PORT, label_server
    from lapproof.offline_verify.review.export.labels import Labels
    from lapproof.vehicle.view.server import open_listener

    labels, listener = Labels(arguments.folder), open_listener(arguments.on, PORT)
    with label_server(labels, listener) as server, suppress(KeyboardInterrupt):
        print(f"Label at {listener.url} and press Done there, or Ctrl-C here.", file=sys.stderr, flush=True)
        server.serve_forever(0.1)
    given, frames, kind = len(labels.read()), len(labels.sizes), labels.selection.label_kind
    step = f" Next: lapproof tune MODEL {shlex.quote(str(arguments.folder))} --out NEW_MODEL" if given else ""
    data = {"folder": str(arguments.folder), "label_kind": kind, "frames": frames, "labelled": given}
    return Output(data, f"{given} of {frames} frames have a {kind} label.{step}")
