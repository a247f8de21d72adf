"""How a frame reaches the user's network, from the flags and from DonkeyCar's configuration."""

from __future__ import annotations

import math

from lapproof.offline_verify.models.importing.donkey_config import DonkeyConfig
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.models.importing.steps import (
    Blank,
    Blur,
    Crop,
    FrameStep,
    Margins,
    Resize,
    Size,
    size_after,
)

MAX_FRAME_PIXELS = 640 * 480  # of the frame that the steps begin on, which is the one that a log keeps


def plan_steps(
    options: ImportOptions, config: DonkeyConfig | None, recorded: Size, wanted: Size
) -> tuple[Size, tuple[FrameStep, ...]]:
    """The size to which a frame is squeezed, and the steps from that to the network's size, `wanted`.

    The flags are in pixels of a recording of the size `recorded`. Each replaces its kind of step in `config`.
    """
    size = config.size if config else within_limit(recorded)
    interpolation = options.interpolation or "linear"
    steps = _configured(config, wanted) if config else []
    if options.crop is not None or options.blank is not None:
        steps = [
            step for step in steps if not (isinstance(step, Blank | Crop) or step == Resize(size, "area"))
        ]
        own: list[FrameStep] = []
        for kind, margins in ((Blank, options.blank), (Crop, options.crop)):
            if margins and any(margins):
                size_after(
                    [kind(margins)], recorded
                )  # which refuses, in the user's own pixels, to leave nothing
                own.append(kind(scaled_margins(margins, recorded, size)))
        if steps and size_after(own, size) != size:  # the others are in pixels of the whole frame
            own.append(Resize(size, interpolation))
        steps = own + steps
    if options.blur is not None:
        side = round(options.blur * size[0] / recorded[0]) | 1
        steps = [step for step in steps if not isinstance(step, Blur)] + [Blur((side, side))] * (side > 1)
    if not steps and interpolation == "linear":
        return wanted, ()
    if size_after(steps, size) != wanted:
        steps.append(Resize(wanted, interpolation))
    return size, tuple(steps)


def within_limit(size: Size) -> Size:
    """The size, shrunk to `MAX_FRAME_PIXELS` if it is larger."""
    factor = min(1.0, math.sqrt(MAX_FRAME_PIXELS / math.prod(size)))
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def _configured(config: DonkeyConfig, wanted: Size) -> list[FrameStep]:
    top, bottom = config.rows_cut_by_version_3
    cut = top + bottom and wanted == (config.size[0], config.size[1] - top - bottom)
    return [Crop((top, bottom, 0, 0))] if cut else list(config.steps)


def scaled_margins(margins: Margins, before: Size, after: Size) -> Margins:
    """Margins in pixels of one size, in those of another."""
    (top, bottom, left, right), (width, height) = margins, before
    return (
        top * after[1] // height,
        bottom * after[1] // height,
        left * after[0] // width,
        right * after[0] // width,
    )
