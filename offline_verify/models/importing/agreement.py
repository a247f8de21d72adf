"""Whether the imported network equals the original, and whether it follows the labels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.opsets import NEWEST_ON_GPU
from lapproof.offline_verify.models.onnx_graph import opset_of
from lapproof.vehicle.inference.networks import Backbone, HeadSession
from lapproof.vehicle.recordings import Frame, Recording

SAMPLED_FRAMES = 100
COMPARED_FRAMES = 20
TOLERANCE = 1e-3  # in v; a quarter of a pixel
COARSE_TOLERANCE = 2e-2  # for float16 and quantised networks, whose rounding depends on what is fused
MIN_LABELS = 10
WEAK_CORRELATION = 0.3
CLEARLY_BETTER = 0.15  # a gain in correlation
MAX_OUTPUTS = 16  # values; a larger output is a map or a set of features


def sample_frames(recordings: Sequence[Recording]) -> list[Frame]:
    """A hundred frames or so, evenly spaced through the recordings."""
    stride = max(1, sum(map(len, recordings)) // SAMPLED_FRAMES)
    return list(islice(chain(*recordings), 0, 2 * SAMPLED_FRAMES * stride, stride))


def require_equal(
    network: CutNetwork, backbone: Backbone, head: HeadSession, frames: Sequence[Frame]
) -> float:
    """The largest difference in v from the original, on some of the frames. A large one is refused."""
    original, net, readout = network.original, network.trace, network.readout
    images = [frame.image for frame in frames[:: max(1, len(frames) // COMPARED_FRAMES)]]
    theirs = np.array([readout.of(original(image, [readout.name])) for image in images])
    require_finite(theirs)
    gaps = np.abs([head(backbone(image).features) for image in images] - theirs)
    coarse = {TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8} & {
        element for name, element in net.elements.items() if name != net.input
    }
    worst = np.median(gaps) if readout.index is None else gaps.max()  # two bins may all but tie
    if not worst <= (COARSE_TOLERANCE if coarse else TOLERANCE) * max(1, np.abs(theirs).max()):
        raise InputError(
            f"once cut in two, it gives a v that is {worst:.3g} away from the original's. "
            "Export it for inference, with a batch size of 1"
        )
    return float(gaps.max())


def correlation(first: ArrayLike, second: ArrayLike) -> float | None:
    """Pearson's correlation over the frames with a label. None if they are too few, or a side is flat."""
    pairs = np.array([first, second], np.float64)
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    if pairs.shape[1] < MIN_LABELS or not np.ptp(pairs, axis=1).all():
        return None
    return float(np.asarray(np.corrcoef(pairs))[0, 1])


def import_warnings(
    network: CutNetwork, frames: Sequence[Frame], v: NDArray[np.float64], label_correlation: float | None
) -> list[str]:
    """What seems wrong with the options or the file. `v` is that of all the frames, and `frames` a sample."""
    return _label_warnings(network, frames, label_correlation) + _range_warnings(v) + _opset_warnings(network)


def _range_warnings(v: NDArray[np.float64]) -> list[str]:
    """A warning if v has a wrong scale or offset, which a correlation cannot see."""
    seen = f"v runs from {v.min():.2f} to {v.max():.2f} on your frames"
    remedy = "Check --output-range and --output-index."
    if np.mean(np.abs(v - 0.5) > 0.6) > 0.1:
        return [f"{seen}, and should stay within 0 to 1. {remedy}"]
    if not v.min() < 0.5 < v.max():
        return [f"{seen}, so the car would never turn {'left' if v.min() >= 0.5 else 'right'}. {remedy}"]
    return []


def _opset_warnings(network: CutNetwork) -> list[str]:
    newest = max(network.backbone_opset, opset_of(onnx.load_from_string(network.head())))
    if newest <= NEWEST_ON_GPU:
        return []
    return [
        f"The network cannot be converted from opset {newest} to {NEWEST_ON_GPU} or earlier, so the "
        "onnxruntime of JetPack 6 may not load it, or not run it on the GPU. For that, export it at opset 17."
    ]


def require_finite(v: ArrayLike) -> None:
    if not np.isfinite(v).all():
        raise InputError("gives NaN or infinity on some frames. Check its weights, and the --preset")


def _label_warnings(network: CutNetwork, frames: Sequence[Frame], overall: float | None) -> list[str]:
    """Warnings if v does not follow the labels. `overall` is its correlation with all of them."""
    found = []
    if overall is not None and overall < WEAK_CORRELATION:
        how = "run against" if overall < 0 else "hardly follow"
        found.append(
            f"The predictions {how} the labels (correlation {overall:.2f}): the sign or the colour order is "
            "probably wrong, unless the network was trained for another track."
        )
    frames = [frame for frame in frames if frame.label is not None]
    labels = np.array([frame.label for frame in frames])
    if len(frames) < MIN_LABELS:
        return found
    scores = _other_readings(network, frames)
    present = correlation(scores.pop(""), labels) or 0.0
    better = {flags: correlation(values, labels) or 0.0 for flags, values in scores.items()}
    # Colours change little, so swapping them is advised only for a clear gain.
    best = max(better, key=lambda flags: better[flags] - CLEARLY_BETTER * ("colour" in flags))
    if better[best] >= max(present + CLEARLY_BETTER, WEAK_CORRELATION):
        found.append(
            f"With {best}, the correlation on a sample of frames would be {better[best]:.2f} "
            f"in place of {present:.2f}. Check that against the code that trained the network."
        )
    return found


def _other_readings(network: CutNetwork, frames: Sequence[Frame]) -> dict[str, ArrayLike]:
    """v for each frame, up to scale, by the flags that would give it. The present reading has none."""
    original, readout = network.original, network.readout
    outputs = network.trace.output_sizes(original.outputs)
    names, sizes = list(outputs), list(outputs.values())
    start = sum(sizes[: names.index(readout.name)])
    own = slice(start, start + outputs[readout.name])
    small = np.repeat(np.less_equal(sizes, MAX_OUTPUTS), sizes)
    sign = 1 if readout.left < readout.right else -1
    other_order = "bgr" if original.preprocessing.channel_order == "rgb" else "rgb"
    readings: dict[str, ArrayLike] = {}
    for colour, step in (("", 1), (f" --colour-order {other_order}", -1)):
        rows = np.array([original(np.ascontiguousarray(frame.image[..., ::step]), names) for frame in frames])
        v = np.array([readout.of(row[own]) for row in rows])
        readings |= {colour.strip(): v, f"--output-sign {-sign}{colour}": -v}
        if readout.index is not None:
            for index in set(np.flatnonzero(small).tolist()) - {start + readout.index}:
                for way in (1, -1):
                    readings[f"--output-index {index} --output-sign {way}{colour}"] = way * rows[:, index]
    return readings
