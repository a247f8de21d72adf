"""Converting a graph to an opset that the onnxruntime of JetPack 6 runs on the GPU.

That release, 1.23, has no CUDA kernel for Cast or Transpose from opset 21, nor for Conv from 22, and does not
load opset 24 at all. Its TensorRT reads up to opset 20.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import version_converter

from lapproof.offline_verify.models.onnx_graph import OPSET, opset_of
from lapproof.vehicle.inference.sessions import open_head

NEWEST_ON_GPU = 20

Feeds = Sequence[Mapping[str, NDArray[Any]]]


def lower_opset(content: bytes, feeds: Feeds) -> tuple[bytes, int]:
    """The graph and its opset: the lowest from 17 to 20 in which it gives the same answers, or else its own.

    The converter knows most operators but not all, and passes some whose meaning changed. Hence `feeds`.
    """
    model = onnx.load_from_string(content)
    own = opset_of(model)
    for opset in range(OPSET, min(own, NEWEST_ON_GPU + 1)):
        with suppress(Exception):  # neither the converter's errors nor onnxruntime's share a base class
            lowered: bytes = version_converter.convert_version(model, opset).SerializeToString()
            if np.allclose(_answers(lowered, feeds), _answers(content, feeds), rtol=1e-6, atol=1e-6):
                return lowered, opset
    return content, own


def _answers(content: bytes, feeds: Feeds) -> NDArray[Any]:
    session = open_head(content)  # node by node: what is fused, and so the rounding, depends on the opset
    return np.concatenate([np.ravel(output) for feed in feeds for output in session.run(None, feed)])
