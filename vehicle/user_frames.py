"""Converting what a user's camera gives into the frame that a model takes."""

from __future__ import annotations

from typing import Any, Literal, Protocol, runtime_checkable

import cv2
import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.vehicle.model.preprocessing import Image

Colours = Literal["bgr", "rgb", "grey"]
_CONVERSIONS = {"bgr": None, "rgb": cv2.COLOR_RGB2BGR, "grey": cv2.COLOR_GRAY2BGR}
_GREY_MODES = ("L", "I", "F")  # of Pillow's


@runtime_checkable
class PillowImage(Protocol):
    @property
    def mode(self) -> str: ...

    def convert(self, mode: str) -> Any: ...


UserFrame = NDArray[Any] | PillowImage


def as_frame(image: UserFrame | None, colours: Colours | None = None) -> Image:
    """The image as a blue-first array. By default an array is so already, and a Pillow image red first."""
    if colours is not None:
        require_colours(colours)
    if not isinstance(image, np.ndarray) and isinstance(image, PillowImage):
        image = np.asarray(image if image.mode.partition(";")[0] in _GREY_MODES else image.convert("RGB"))
        colours = colours or "rgb"
    if not isinstance(image, np.ndarray):
        raise _refusal("None" if image is None else f"of type {type(image).__name__}", _advice_on(image))
    channels = ((), (1,)) if colours == "grey" else ((3,),)
    if not (image.dtype == np.uint8 and image.ndim > 1 and image.shape[2:] in channels and image.size):
        raise _refusal(f"{image.dtype} of shape {image.shape}", _advice_on(image))
    conversion = _CONVERSIONS[colours or "bgr"]
    return image if conversion is None else np.asarray(cv2.cvtColor(image, conversion), np.uint8)


def require_colours(colours: str) -> None:
    if colours not in _CONVERSIONS:
        raise InputError(f"colours is {colours!r}. Give 'bgr', 'rgb' or 'grey'.")


def _refusal(found: str, advice: str) -> InputError:
    return InputError(f"The frame is {found}. Give a uint8 array of shape (height, width, 3){advice}.")


def _advice_on(image: object) -> str:
    if image is None:
        return ". A camera gives None when it has not started, or has failed: stop the car"
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
        return ", as the camera gives it: a model does its own resizing and scaling"
    if image.ndim == 2 or image.shape[2:] == (1,):
        return ", or pass colours='grey' if the model was made from grey frames"
    return ": drop the fourth channel with frame[..., :3]" if image.shape[2:] == (4,) else ""
