import math
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from made_logs import PERIOD_NS, open_writer, record

from lapproof.errors import InputError
from lapproof.monitor.log.records import ImageRecord
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.models.dataset import split_by_time
from lapproof.offline_verify.testing.explore.models import Reading, load_models
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.seeds import frame_seeds, read_rows
from lapproof.progress import silent


def rows_of(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_rows(tmp_path / "t.csv", SimpleNamespace(path="net", shape=(1, 3))).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0,1,1\n1,0,2.5",
        '\ufeff\r\n"a, b"; c;d;\r\n0;"1";1;\r\n;;;\r\n\r\n1;0;2.5;\r\n;;;\r\n',
        "a\tb\tc\r0\t1\t1\r1\t0\t2.5",
        "0,1,2\n0,1,1\n1,0,2.5\n",
        "1,2,3\n0,1,1\n1,0,2.5\n",
        "image,time,2020\n0,1,1\n1,0,2.5\n",
        "False,TRUE,true\nTrue, FALSE ,2.5\n",
    ],
)
def test_features_read_the_same_however_they_were_saved(text, tmp_path):
    assert rows_of(tmp_path, text) == [[0, 1, 1], [1, 0, 2.5]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (",a,b,c\n0,0,1,1", "line 1 has 4 columns.*row numbers"),
        ("Apps\n0,1,1", "line 1 has 1 column,.*title"),
        ("Apps,,\na,b,c\n0,1,1", "line 2 has 'a'"),
        ("0,1,1\n\n0,1", "line 3 has 2 columns"),
        ("0,l,1\n0,1,1", "line 1 has 'l'"),
        ("0,,1", "line 1 has ''"),
        ("0;1;2,5", "'2,5'"),
        ("0,1,1e39", "no finite number"),
        ('0,1,"1', "end of data"),
        ("a,b,c\n", "no row of numbers"),
        ("0,1,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_table_of_features_is_refused(text, said, tmp_path):
    with pytest.raises(InputError, match=rf"t\.csv: .*{said}"):
        rows_of(tmp_path, text)


def test_what_tuning_would_hold_out_is_late_even_if_a_person_steered_only_at_first(tmp_path):
    writer = open_writer(tmp_path / "log", lossless=True)
    picture = cv2.imencode(".png", np.zeros((4, 4, 3), np.uint8))[1].tobytes()
    for number in range(100):
        writer.put(record(number, manual_steering=0.0 if number < 40 else None))
        writer.put(ImageRecord(number, number * PERIOD_NS, "png", picture))
    writer.close(True)
    seeds = frame_seeds(tmp_path / "log", *load_models([SHIPPED_MODEL]), 0, math.inf, silent)
    places = np.array([place for _, place in sorted((seed.number, seed.place) for seed in seeds)])
    trained_on, _ = split_by_time([number * PERIOD_NS / 1e9 for number in range(40)], 0.2)
    assert (places[:40] <= 0.75).tolist() == trained_on.tolist()
    assert places[49] == 0.5


def test_a_frame_that_moves_every_model_past_the_limit_is_not_harmless():
    def judged(px):
        before, after = ([Reading(np.array([(100.5 + move) / 224]), ())] * 2 for move in (0, px))
        return Oracle("waypoint", 3, harmless_px=5).judge(before, after)

    assert [(judged(px).failed, judged(px).harmless) for px in (2, 4)] == [(False, True), (False, False)]
