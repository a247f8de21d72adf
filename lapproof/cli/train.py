"""`lapproof train` and `lapproof tune`."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lapproof.cli.calibrate import add_keep_outliers, left_out_lines, monitor_lines
from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import add_model, add_seed, positive
from lapproof.errors import InputError

if TYPE_CHECKING:
    from lapproof.offline_verify.models.training.train import Trained
    from lapproof.vehicle.model.model import Model


def register(commands: Commands) -> None:
    train = add_command(
        commands,
        "train",
        _train,
        "train a network on labelled drives, calibrate its monitor and make the first proof",
        "lapproof train mycar/data --out m1",
    )
    tune = add_command(
        commands,
        "tune",
        _tune,
        "fine-tune a model's head on new labelled drives, and prove it again",
        "lapproof tune m1 mycar/day2 --out m2",
    )
    add_model(tune, "the model to start from")
    for parser, also in ((train, ""), (tune, ", or folders that 'explore' wrote")):
        parser.add_argument("data", type=Path, nargs="+", metavar="DATA", help=f"labelled recordings{also}")
        parser.add_argument("--out", type=Path, required=True, metavar="MODEL", help="the folder to create")
        add_seed(parser)
        add_keep_outliers(parser)
    train.add_argument(
        "--preset",
        choices=("default", "paper"),
        default="default",
        help="paper: the whole backbone, a plain head, and the Flatten box alone",
    )
    train.add_argument("--config", type=Path, metavar="FILE", help="settings, as in configs/training.toml")
    train.add_argument(
        "--weights", type=Path, metavar="FILE", help="ResNet-18 as safetensors (default: from Hugging Face)"
    )
    train.add_argument(
        "--backbone", choices=("resnet18", "small"), help="small: a cut-down ResNet, for a slow computer"
    )
    train.add_argument(
        "--finetune-backbone",
        action="store_true",
        help="train the convolutions too, on the GPU if there is one",
    )
    tune.add_argument(
        "--learning-rate",
        type=positive,
        default=1e-3,
        metavar="RATE",
        help="the size of a step (default: 0.001)",
    )


def _train(arguments: argparse.Namespace) -> Output:
    _check_ready(arguments.out)
    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.models.config import load_config
    from lapproof.offline_verify.models.training.train import train_model

    flags = {key: value for key in ("backbone", "finetune_backbone") if (value := getattr(arguments, key))}
    recipe = load_config(arguments.config).model_copy(update=flags)
    with progress_bars() as progress:
        trained = train_model(
            arguments.data,
            arguments.preset,
            recipe,
            arguments.seed,
            arguments.weights,
            progress,
            arguments.keep_outliers,
        )
    return _prove_and_save(trained, None, arguments.out, training_lines(trained.facts))


def _tune(arguments: argparse.Namespace) -> Output:
    _check_ready(arguments.out)
    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.models.training.train import tune_model
    from lapproof.vehicle.model.folder import load_model

    model = load_model(arguments.model)
    with progress_bars() as progress:
        tuned = tune_model(
            model, arguments.data, arguments.learning_rate, arguments.seed, progress, arguments.keep_outliers
        )
    return _prove_and_save(tuned, model, arguments.out, _tuning_lines(tuned.facts))


def _check_ready(out: Path) -> None:
    from lapproof.staging import require_new

    require_new(out)
    require_training_extra()


def require_training_extra(
    job: str = "Training", packages: tuple[str, ...] = ("torch", "huggingface_hub", "safetensors")
) -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise InputError(
                f"{job} needs {package}, which is not installed. Install lapproof with its 'train' extra: "
                "pip install '.[train]' in the checkout."
            )


def _prove_and_save(trained: Trained, previous: Model | None, out: Path, lines: list[str]) -> Output:
    from lapproof.cli.terminal import progress_bars
    from lapproof.cli.text.verdicts import describe
    from lapproof.offline_verify.continuous.prove_model import prove_and_save

    with progress_bars() as progress:
        proof = prove_and_save(trained.model, out, previous, progress=progress)
    facts = trained.facts
    data = {**facts, **proof.facts, "model": str(out), "label_kind": trained.model.label_kind}
    read = (
        f"Read {facts['frames']} frames with {trained.model.label_kind} labels; "
        f"{facts['held_out_frames']} are held out, from the end of each recording."
    )
    text = [
        *[read] * bool(facts["frames"]),
        *_findings_lines(facts.get("findings")),
        *(f"Note: {note}" for note in facts["notes"]),
        *left_out_lines(facts["left_out"]),
        "",
        *error_table(facts),
        "",
        *lines,
        "",
        describe(proof),
        f"Wrote {out}",
    ]
    return Output(data, "\n".join(text))


def error_table(facts: Mapping[str, Any]) -> list[str]:
    lines = ["Held-out error, px   all frames   sharpest fifth"]
    rows = {
        "held_out": "this head",
        "imported": "your own head",
        "probe": "its probe alone",
        "constant": "a constant",
    }
    for key, name in rows.items():
        if (error := facts.get(f"{key}_mae_px")) is not None:
            lines.append(f"  {name:<19}{error:>10.1f}{facts[f'{key}_sharpest_mae_px']:>17.1f}")
            if (
                key in ("probe", "constant")
                and facts.get("head") != "imported"
                and error <= facts["held_out_mae_px"]
            ):
                lines[-1] += "   as good or better: record more, and more varied, laps"
    return lines


def training_lines(facts: Mapping[str, Any]) -> list[str]:
    lines, turns = monitor_lines(facts["monitor"]), facts["turns"]
    if turns:
        lines.append(
            f"Turns: straight ahead is v = {turns['centre']:g}. The probe says left curve up to "
            f"{turns['left']:g}, and right curve from {turns['right']:g}."
        )
        lines += [
            f"The data has no {side} curves, so none are learnt, and that contract says nothing of real ones."
            for side in turns["missing"]
        ]
        lines += [
            f"Under a fifth of the frames clearly turn {side}, so that contract covers fewer."
            for side in turns["moved"]
            if side not in turns["missing"]
        ]
    return lines


def _findings_lines(found: Mapping[str, Any] | None) -> list[str]:
    if not found:
        return []
    lines = [
        f"Learnt from {found['trained_on']} failures of 'explore': {found['labels']['seed']} have their "
        f"seed's label, and {found['labels']['vote']} the models' vote."
    ]
    if moved := found["left_out_moved_px"]:
        lines.append(
            f"Left out {found['left_out']} whose seeds are held out. These moved the waypoint by "
            f"{moved['before']:.1f} px before, and by {moved['after']:.1f} px after. Explore again."
        )
    return lines + [f"Note: failures skipped as missing or damaged: {found['damaged']}"] * bool(
        found["damaged"]
    )


def _tuning_lines(facts: Mapping[str, Any]) -> list[str]:
    lines = [
        f"Error on {name} held-out frames: {errors['before']:.1f} px before, {errors['after']:.1f} px after."
        for name, errors in (("the new", facts["new_mae_px"]), ("earlier", facts["old_mae_px"]))
        if errors
    ]
    if facts["frames_outside_domain"]:
        lines.append(
            f"{facts['frames_outside_domain']} of the new frames are outside the domain, which tuning "
            "does not widen. To take them in, 'replay' them and 'verify --logs'."
        )
    return lines
