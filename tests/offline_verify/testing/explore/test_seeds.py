import math

import cv2
import numpy as np
from made_logs import PERIOD_NS, open_writer, record

from lapproof.monitor.log.records import ImageRecord
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.models.dataset import split_by_time
from lapproof.offline_verify.testing.explore.models import Prediction, load_models
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.seeds import frame_seeds
from lapproof.progress import silent
from lapproof.vehicle.recordings import open_recording


def test_what_tuning_would_hold_out_is_late_even_if_a_person_steered_only_at_first(tmp_path):
    writer = open_writer(tmp_path / "log", lossless=True)
    picture = cv2.imencode(".png", np.zeros((4, 4, 3), np.uint8))[1].tobytes()
    for number in range(100):
        writer.put(record(number, manual_steering=0.0 if number < 40 else None))
        writer.put(ImageRecord(number, number * PERIOD_NS, "png", picture))
    writer.close(True)
    seeds = frame_seeds(open_recording(tmp_path / "log"), *load_models([SHIPPED_MODEL]), 0, math.inf, silent)
    places = np.array([place for _, place in sorted((seed.number, seed.place) for seed in seeds)])
    trained_on, _ = split_by_time([number * PERIOD_NS / 1e9 for number in range(40)], 0.2)
    assert (places[:40] <= 0.75).tolist() == trained_on.tolist()
    assert places[49] == 0.5


def test_a_frame_that_moves_every_model_past_the_limit_is_not_harmless():
    def judged(px):
        before, after = ([Prediction(np.array([(100.5 + move) / 224]), ())] * 2 for move in (0, px))
        return Oracle("waypoint", 3, harmless_px=5).judge(before, after)

    assert [(judged(px).failed, judged(px).harmless) for px in (2, 4)] == [(False, True), (False, False)]
