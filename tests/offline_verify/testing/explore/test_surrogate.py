"""The surrogate's monitor, against the one that the car runs."""

from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.detectors.cells import CellDetector
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.testing.explore.models import Stage, load_models
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker
from lapproof.offline_verify.testing.explore.surrogate import CELL_ROOM, ELLIPSOID_ROOM, Surrogate
from lapproof.vehicle.model.model import Extractor
from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.simulator import Simulation


def with_extractor(tested):
    """The demo's backbone as an extractor, beside itself on frames of another size and with no cells."""
    network = onnx.load_from_string(tested.model.backbone)
    del network.graph.output[1:]
    for side in network.graph.input[0].type.tensor_type.shape.dim[1:3]:
        side.dim_value = 120
    extractor = Extractor(tested.model.backbone, 112, ("early", "cells"))
    size, backbone = Preprocessing(120, 120), network.SerializeToString()
    model = replace(tested.model, backbone=backbone, preprocessing=size, extractor=extractor)
    stages = Stage(backbone, "features"), tested.stages[1]
    return replace(tested, model=model, stages=stages, shape=(1, 120, 120, 3), preprocessing=size)


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize(("kind", "room"), [(CellDetector, CELL_ROOM), (MahalanobisDetector, ELLIPSOID_ROOM)])
def test_the_penalty_is_the_detector_s_score_and_its_gradient_lowers_that(kind, room, beside):
    (tested,) = load_models([SHIPPED_MODEL])
    tested = with_extractor(tested) if beside else tested
    bounds = tested.model.bounds
    detector = bounds.find(kind)
    others = [other for other in bounds.detectors if type(other) is kind.supersedes]
    model = replace(tested.model, bounds=Bounds.of([bounds.flatten_boxes, *others, detector]))
    tested, pilot = replace(tested, model=model), Pilot(model)
    frame = cv2.rectangle(Simulation().frame(), (130, 164), (156, 188), (255, 0, 255), -1)
    surrogate = Surrogate(tested, CoverageTracker(tested).layers, torch.device("cpu"))
    leaf = torch.tensor(frame, dtype=torch.float32, requires_grad=True)
    response, step = surrogate([frame], [leaf]), pilot.step(frame, colours="bgr")
    assert surrogate.reading(response, 0).alarms == step.alarms == (detector.alarm,)

    def score(step):
        return detector.explain(getattr(step.taps, kind.layer))[0]

    excess = detector.explain(step.taps.cells)[1].amounts if kind is CellDetector else score(step)
    assert response.monitor_penalty.item() == pytest.approx(
        np.linalg.norm(np.maximum(excess + room, 0)), rel=0.01
    )
    (gradient,) = torch.autograd.grad(response.monitor_penalty.sum(), leaf)
    moved = (frame - np.sign(gradient.numpy())).clip(0, 255).astype(np.uint8)
    assert score(pilot.step(moved, colours="bgr")) < score(step) - 0.01
