"""What a network's file does not say: how it takes a frame, which output steers, and where to cut it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from lapproof.errors import InputError
from lapproof.files import PathName, as_paths
from lapproof.offline_verify.models.importing.checkpoint import is_checkpoint
from lapproof.offline_verify.models.importing.steps import MAX_BLUR, MAX_SIDE_PX, Interpolation, Margins
from lapproof.offline_verify.testing.option_checks import checked_float, checked_int, require_choice
from lapproof.vehicle.model.model import LabelKind
from lapproof.vehicle.model.preprocessing import ChannelOrder, Preprocessing


@dataclass(frozen=True)
class Convention:
    """How a framework trains its networks."""

    preprocessing: Preprocessing  # its size counts only where the graph leaves the size open
    label_kind: LabelKind | None  # None leaves it to the data


# JetRacer and JetBot feed OpenCV's blue-first frames to ImageNet's scaling, in training and driving alike.
_JETSON = Convention(Preprocessing(224, 224, "bgr"), "waypoint")
CONVENTIONS = {
    "jetracer": _JETSON,
    "jetbot": _JETSON,
    "donkey": Convention(Preprocessing(160, 120, "rgb", (0, 0, 0), (1, 1, 1)), "steering"),
    "rgb": Convention(Preprocessing(224, 224, "rgb", (0, 0, 0), (1, 1, 1)), None),
}
_LENGTHS = {"input_range": 2, "output_range": 2, "mean": 3, "std": 3, "size": 2, "crop": 4, "blank": 4}
_MAX_MARGIN_PX = 1 << 16


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """How to read a network. The fields are flags of `lapproof import`, which docs/import.md explains.

    Example:
        >>> ImportOptions(preset="donkey", input_range=(0, 255), output_sign=-1)
    """

    preset: str | None = None  # one of `CONVENTIONS`; see `preset_for`
    donkey_config: PathName | Sequence[PathName] | None = None  # config.py and myconfig.py, or their folder
    # The input, where it differs from the preset:
    blank: Margins | None = None  # pixels of the recording to make black: top, bottom, left and right
    crop: Margins | None = None  # and to cut off
    blur: int | None = None  # the side of a Gaussian kernel, in pixels of the recording
    interpolation: Interpolation | None = None
    colour_order: ChannelOrder | None = None
    input_range: tuple[float, float] | None = None  # what black and white become
    mean: tuple[float, float, float] | None = None  # subtracted from each channel, after / 255
    std: tuple[float, float, float] | None = None
    size: tuple[int, int] | None = None  # width and height, if the graph leaves them open
    # The output that steers:
    output_name: str | None = None
    output_index: int | None = None  # among the outputs, flattened and joined
    output_range: tuple[float, float] | None = None
    output_sign: int = 1  # -1 if a greater output means further left
    label_kind: LabelKind | None = None
    # The output that is the throttle:
    throttle_index: int | None = None  # counted as `output_index` is, but always through all the outputs
    throttle_range: float | None = None  # that its bins span, if it has bins
    # The monitored layers, by the names of tensors or nodes:
    layer: str | None = None
    early_layers: Sequence[str] | None = None  # ["none"] for no early layer

    def __post_init__(self) -> None:
        choices = {
            "preset": tuple(CONVENTIONS),
            "colour_order": get_args(ChannelOrder),
            "interpolation": get_args(Interpolation),
            "label_kind": get_args(LabelKind),
        }
        for name, allowed in choices.items():
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), allowed)
        for name in _LENGTHS:
            object.__setattr__(self, name, _checked_numbers(name, getattr(self, name)))
        for name in ("output_index", "throttle_index", "blur"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checked_int(name, getattr(self, name)))
        if self.blur:
            checked_float(
                "blur",
                self.blur,
                lambda side: side % 2 == 1 and side <= MAX_BLUR,
                f"0, or odd up to {MAX_BLUR}",
            )
        if self.throttle_range is not None:
            span = checked_float("throttle_range", self.throttle_range, lambda span: span > 0, "above 0")
            object.__setattr__(self, "throttle_range", span)
        if self.donkey_config is not None:
            object.__setattr__(self, "donkey_config", tuple(as_paths(self.donkey_config)) or None)
        checked_float("output_sign", self.output_sign, lambda sign: sign in (1, -1), "1 or -1")
        object.__setattr__(self, "output_sign", int(self.output_sign))
        if isinstance(self.early_layers, str):
            object.__setattr__(self, "early_layers", [self.early_layers])
        for name, ends in (("output_range", self.output_range), ("input_range", self.input_range)):
            if ends and not ends[0] < ends[1]:
                raise InputError(
                    f"{name}/--{name.replace('_', '-')}: needs the lower end first. To mirror the output, "
                    "give output_sign/--output-sign -1."
                )
        if self.input_range and (self.mean or self.std):
            raise InputError("input_range/--input-range: says what mean and std say. Give one or the other.")

    def preset_for(self, file: Path) -> str:
        """The preset that was asked for, or the default for this kind of file."""
        return self.preset or (
            "donkey" if self.donkey_config else "jetracer" if is_checkpoint(file) else "rgb"
        )

    def convention_for(self, file: Path) -> Convention:
        """The preset's convention, with these options' changes."""
        preset = CONVENTIONS[self.preset_for(file)]
        usual = preset.preprocessing
        mean, std = self.mean or usual.mean, self.std or usual.std
        if self.input_range:
            black, white = self.input_range
            mean, std = (-black / (white - black),) * 3, (1 / (white - black),) * 3
        width, height = self.size or (usual.width, usual.height)
        preprocessing = Preprocessing(width, height, self.colour_order or usual.channel_order, mean, std)
        return Convention(preprocessing, self.label_kind or preset.label_kind)


def _checked_numbers(name: str, values: Any) -> tuple[float, ...] | None:
    """An option of several numbers, as a tuple of Python's own, which a model can store."""
    if values is None:
        return None
    if not isinstance(values, Collection) or len(values) != _LENGTHS[name]:
        raise InputError(f"{name} is {values!r:.60}. Give {_LENGTHS[name]} numbers.")
    if name == "size":
        return tuple(checked_int(name, value, 1, MAX_SIDE_PX) for value in values)
    if name in ("crop", "blank"):
        return tuple(checked_int(name, value, 0, _MAX_MARGIN_PX) for value in values)
    if name == "std":
        return tuple(checked_float(name, value, lambda std: std > 0, "above 0") for value in values)
    return tuple(checked_float(name, value, math.isfinite, "finite") for value in values)
