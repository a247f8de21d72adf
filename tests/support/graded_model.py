"""The tiny model with all that grades an alarm: an extractor, a check of 4 by 4 cells, and known frames."""

import numpy as np
from onnx import TensorProto, helper
from tiny_drives import proved_model
from tiny_model import floats, grey, serialised, tiny_model

from lapproof.monitor.detectors.cells import CellDetector
from lapproof.vehicle.model.known_frames import KnownFrames
from lapproof.vehicle.model.model import Extractor
from lapproof.vehicle.view.overlay import jpeg

BLUE, GREEN = (200, 60, 60), (60, 200, 60)  # the known frames' pictures. Only the first is near grey
OBSTACLE = "something in the lane, left of centre"
OBSTACLE_CELL = (0.25, 0.5, 0.5, 0.75)


def extractor():
    """Its early layer has the channels in the other order than the backbone's own: red first."""
    nodes = [
        helper.make_node("Gather", ["frame", "order"], ["swapped"], axis=3),
        helper.make_node("Cast", ["swapped"], ["levels"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["levels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("AveragePool", ["planes"], ["means"], kernel_shape=[4, 4], strides=[4, 4]),
        helper.make_node("Mul", ["means", "scale"], ["scaled"]),
        helper.make_node("ReduceMean", ["scaled"], ["early"], axes=[2, 3], keepdims=0),
        helper.make_node("Transpose", ["scaled"], ["cells"], perm=[0, 2, 3, 1]),
    ]
    frame = helper.make_tensor_value_info("frame", TensorProto.UINT8, [1, 16, 16, 3])
    outputs = [floats("early", [1, 3]), floats("cells", [1, 4, 4, 3])]
    constants = {"scale": np.array(1 / 255, np.float32), "order": np.int64([2, 1, 0])}
    return Extractor(serialised(nodes, [frame], outputs, **constants), 16, ("early", "cells"))


def graded_model(folder=None):
    """The top row of cells is not checked, so a `spotted` frame is only a notice."""
    no_centres = np.zeros((0, 3)), np.zeros(0), 0
    cells = CellDetector(1, np.full((3, 4, 3), 0.5), [np.eye(3)] * 3, np.full((3, 4), 0.2), *no_centres)
    files = [jpeg(np.full((16, 16, 3), colour, np.uint8), 90) for colour in (GREEN, BLUE)]
    known = KnownFrames(
        np.float32([[0.9] * 3, [0.5] * 3]),
        np.float32([[0] * 5, [255] * 5]),
        np.frombuffer(b"".join(files), np.uint8),
        np.cumsum([len(file) for file in files]),
    )
    bounds = tiny_model().bounds.with_detectors(cells)
    return proved_model(folder, bounds=bounds, extractor=extractor(), known_frames=known)


def obstacle(column=1):
    """A black cell in the third row."""
    image = grey()
    image[16:24, 8 * column : 8 * column + 8] = 0
    return image


def yellow_box(picture):
    """The left, top, right and bottom of the yellow pixels, as fractions of the picture."""
    blue, green, red = np.moveaxis(picture.astype(int), 2, 0)
    rows, columns = np.nonzero((green - blue > 90) & (red - blue > 90) & (green > 170))
    height, width = picture.shape[:2]
    return columns.min() / width, rows.min() / height, columns.max() / width, rows.max() / height
