"""`lapproof import`."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lapproof.cli.calibrate import add_keep_outliers, left_out_lines
from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import add_timeout, finite, positive, whole
from lapproof.cli.train import error_table, require_training_extra, training_lines
from lapproof.errors import InputError

if TYPE_CHECKING:
    from lapproof.offline_verify.models.importing.original import Convention


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "import",
        _import,
        "give a network that you already have a monitor, and verify its head",
        "lapproof import road_following_model.pth --preset jetracer --data road_following_A --out m1",
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="an ONNX file, or a JetRacer's or JetBot's ResNet-18 as .pth")
    add(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        help="ordinary driving, labelled or not",
    )
    add("--out", type=Path, required=True, metavar="MODEL", help="the folder to create")
    add(
        "--preset",
        choices=("jetracer", "jetbot", "donkey", "rgb"),
        help="how it was trained (default: jetracer for a .pth, and otherwise rgb, which is RGB / 255)",
    )
    add("--fit-head", action="store_true", help="replace its head by one that is trained to be provable")
    add("--layer", metavar="NAME", help="the tensor or node to cut at (default: its Flatten layer)")
    add(
        "--early-layer",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the maps to watch for camera faults, or 'none'",
    )
    add("--config", type=Path, metavar="FILE", help="settings, as in configs/training.toml")
    add_keep_outliers(parser)
    add_timeout(parser, 30)
    add = parser.add_argument_group("the output that steers").add_argument
    add(
        "--output-index",
        type=whole(),
        metavar="N",
        help="from 0, counting on through all outputs (default: 0)",
    )
    add("--output-name", metavar="NAME", help="count in this output alone")
    add(
        "--output-range",
        type=finite,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="its least and greatest value (default: -1 1, or 0 1 after a Sigmoid)",
    )
    add("--output-sign", type=int, choices=(1, -1), default=1, help="-1 if a greater output is further left")
    add(
        "--label-kind",
        choices=("waypoint", "steering"),
        help="what it is (default: the preset's, or the data's)",
    )
    add = parser.add_argument_group("the input, where it differs from the preset").add_argument
    add("--colour-order", "--color-order", choices=("rgb", "bgr"), help="of the channels")
    add("--input-range", type=finite, nargs=2, metavar=("BLACK", "WHITE"), help="as in 0 255, or -1 1")
    add("--mean", type=finite, nargs=3, metavar="M", help="subtracted from each channel, after / 255")
    add("--std", type=positive, nargs=3, metavar="S", help="divides each channel after that")
    add(
        "--size",
        type=whole(1, 4096),
        nargs=2,
        metavar=("WIDTH", "HEIGHT"),
        help="if the graph leaves it open",
    )


def _import(arguments: argparse.Namespace) -> Output:
    from lapproof.cli.terminal import progress_bars
    from lapproof.cli.text.verdicts import describe
    from lapproof.offline_verify.continuous.prove_model import prove_and_save
    from lapproof.offline_verify.models.config import load_config
    from lapproof.offline_verify.models.importing.checkpoint import is_checkpoint
    from lapproof.offline_verify.models.importing.import_model import import_model
    from lapproof.offline_verify.prove import Options
    from lapproof.staging import require_new

    require_new(arguments.out)
    if arguments.fit_head:
        require_training_extra()
    preset = arguments.preset or ("jetracer" if is_checkpoint(arguments.file) else "rgb")
    asked, recipe = _convention(preset, arguments), load_config(arguments.config)
    with progress_bars() as progress:
        model, facts = import_model(
            arguments.file,
            arguments.data,
            asked,
            recipe,
            arguments.fit_head,
            progress,
            arguments.keep_outliers,
        )
        proof = prove_and_save(model, arguments.out, None, Options(timeout_s=arguments.timeout), progress)
    data = {
        **facts,
        **proof.facts,
        "preset": preset,
        "label_kind": model.label_kind,
        "model": str(arguments.out),
    }
    lines = [
        *_network_lines(data),
        *_data_lines(data),
        "",
        *training_lines(facts),
        "",
        describe(proof),
        *_next_steps(data),
        *(
            f"WARNING{', about your own head' * arguments.fit_head}: {warning}"
            for warning in facts["warnings"]
        ),
        f"Wrote {arguments.out}",
        "Which faults its monitor can see depends on your backbone, and a small one misses many. To measure",
        f"that, give it another drive: lapproof evaluate {shlex.quote(str(arguments.out))} DATA",
    ]
    return Output(data, "\n".join(lines))


def _convention(preset: str, arguments: argparse.Namespace) -> Convention:
    from lapproof.offline_verify.models.importing.original import CONVENTIONS, Convention

    for flag, ends in (("--output-range", arguments.output_range), ("--input-range", arguments.input_range)):
        if ends and not ends[0] < ends[1]:
            raise InputError(
                f"{flag} needs the lower end first. To mirror the output, give --output-sign -1."
            )
    steps = {key: tuple(value) for key in ("mean", "std") if (value := getattr(arguments, key))}
    if arguments.input_range:
        if steps:
            raise InputError("--input-range says what --mean and --std say. Give one or the other.")
        black, white = arguments.input_range
        steps = {"mean": (-black / (white - black),) * 3, "std": (1 / (white - black),) * 3}
    changes: dict[str, Any] = steps | dict(zip(("width", "height"), arguments.size or (), strict=False))
    start = CONVENTIONS[preset]
    order = arguments.colour_order or start.preprocessing.channel_order
    return Convention(
        dataclasses.replace(start.preprocessing, channel_order=order, **changes),
        arguments.label_kind or start.label_kind,
        arguments.output_name,
        arguments.output_index,
        arguments.output_range and tuple(arguments.output_range),
        arguments.output_sign,
        arguments.layer,
        arguments.early_layer,
    )


def _network_lines(data: Mapping[str, Any]) -> list[str]:
    entry, output = data["input"], data["output"]
    scaling = " / 255" * (entry["type"] != "uint8")
    for sign, key, neutral in (("-", "mean", 0), ("/", "std", 1)):
        if scaling and set(entry[key]) != {neutral}:
            scaling += f", {sign} ({', '.join(f'{each:.4g}' for each in entry[key])})"
    colour = "grey" if entry["grey"] else entry["channel_order"].upper()
    which = "the likeliest bin" if output["index"] is None else f"value {output['index']}"
    watched = " and ".join([*map(repr, data["early_layers"]), *["added filters"] * data["early_filters"]])
    early = f"; early {watched} ({data['early_size']})" if watched else "; no early tap"
    lines = [
        f"Input:  {entry['width']} x {entry['height']} {entry['layout']}, {colour}{scaling} "
        f"(preset {data['preset']})",
        f"Output: {which} of {output['name']!r} is the {data['label_kind']}, "
        f"from {output['left']:g} (left) to {output['right']:g} (right)",
        f"Taps:   Flatten {data['flatten_layer']!r} ({data['flatten_size']} neurons){early}",
        f"On a sample of frames, v is within {data['largest_difference']:.1e} of the original file's.",
    ]
    if data["head"] == "fitted":
        lines.append("Its head was then replaced, so this model steers differently from the original.")
    return lines


def _data_lines(data: Mapping[str, Any]) -> list[str]:
    lines = [
        "",
        f"Read {data['frames']} frames; {data['held_out_frames']} from the ends are held out.",
    ]
    lines += [f"Note: {note}" for note in data["notes"]] + left_out_lines(data["left_out"])
    if data["labels_used"]:
        own = "Your network may have been trained on the held-out frames, which would flatter it."
        return [*lines, "", *error_table(data), own]
    kind = data["data_label_kind"]
    why = (
        f"{kind} labels, and the network gives {data['label_kind']}"
        if kind not in (None, data["label_kind"])
        else "no labels, or too few"
    )
    effect = (
        "the new head imitates the old one" if data["head"] == "fitted" else "there are no turn contracts"
    )
    return [*lines, f"The data has {why}, so {effect}."]


def _next_steps(data: Mapping[str, Any]) -> list[str]:
    if data["verdict"] == "proved":
        return []
    lines = ["The monitor works all the same. To drive with this model, 'drive' needs --allow-unproved."]
    if data["head"] == "imported":
        lines.append(
            "To keep your convolutions and get a head that can be proved, import again with --fit-head."
        )
    return lines
