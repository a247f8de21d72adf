import math

import cv2
import numpy as np
import pytest
from made_logs import write_log
from onnx_graphs import Builder, run_onnx
from tiny_model import grey, tiny_model

from lapproof.errors import InputError
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.testing.sampling.frames import Disturbance, draw_shifts
from lapproof.offline_verify.testing.sampling.laps import Course, drive_once
from lapproof.offline_verify.testing.sampling.logs import read_drives
from lapproof.offline_verify.testing.sampling.networks import Distribution, open_network
from lapproof.offline_verify.testing.sampling.outputs import read_outputs
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import open_recording


def table(tmp_path, text, *arguments):
    (tmp_path / "t.csv").write_bytes(text.encode())
    return read_outputs(tmp_path / "t.csv", *arguments).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "run,error\n1,0.5\n2,-1e3\n",
        '\ufeff\r\nRun; Error;\r\n1;"0.5";\r\n\r\n2;-1e3;\r\n;;\r\n;;',
        "run\terror\r1\t.5\r2\t-1000",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert table(tmp_path, text, ["error"]) == [[0.5], [-1000]]


def test_unnamed_row_numbers_do_not_pass_for_a_logit(tmp_path):
    text = ",cat,dog\n9,-5,1\n"
    assert table(tmp_path, text, ["cat", "dog"]) == [[-5, 1]]
    with pytest.raises(InputError, match="row numbers"):
        table(tmp_path, text)


def test_the_header_is_optional_and_no_first_sample_is_lost(tmp_path):
    assert table(tmp_path, "7\n8\n", (), 1) == table(tmp_path, "y\n7\n8\n", (), 1) == [[7], [8]]


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        ("run,error\n1,2\n", (), "--column"),
        ("run,error\n1,2\n", ["speed"], "no columns named"),
        ("a,a\n1,2\n", ["a"], "2 columns named"),
        ("run,error\n1,2\n2,\n", ["error"], "line 3"),
        ("x,y\n1,2\n,\n\n3,4\n", ["y"], "line 3 is an empty row"),
        ("run,error\n1,2\n2\n", ["error"], "line 3"),
        ("run,error\n1,0,5\n", ["error"], "more cells"),
        ("run\terror\n1\t1,234\n", ["error"], "'1,234'.* thousands"),
        ('error\n"1,234"\n"0,5"\n1.234\n', (), "line 4 a point"),
        ("error\n1,7\n2,3\n3,5\n", (), "a run's number and a value"),
        ("error\n1,0.5\n", (), "more cells"),
        ("0,5\n0,25\n", (), "Name the columns"),
        ("1,9\nrun,error\n2,0\n", ["error"], "line 1 has a number above"),
        ('error\n1\n""\n2\n', (), "line 3"),
        ("error,note\n0.5,dry\0\0\0\0et\n", ["error"], "zero bytes"),
        ('error,note\n0.5,"dry\n9,wet\n', ["error"], "line 3 cannot be read"),
        ("error\n", (), "no samples"),
        ("\n", (), "empty"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, columns, cause):
    with pytest.raises(InputError, match=cause):
        table(tmp_path, text, columns, 1)


@pytest.mark.parametrize("columns", [(), ("x", "y")])
@pytest.mark.parametrize(
    "text",
    [
        "x;y\n0,5;-1,234\n2;3\n",
        "x\ty\n0,5\t-1,234\n2\t3\n",
        'x,y\n"0,5","-1,234"\n2,3\n',
        "x|y\n0.5|\N{MINUS SIGN}1.234\n2|3\n",
        "  \nx,y\n \n0.5,-1.234\n   \n2,3\n \n",
        "Runs of 3 May; wet\n\nx,y\n0.5,-1.234\n2,3\n",
        "Runs, all of them;\n;\n# by Kim\nx;y\n0,5;-1,234\n2;3\n",
    ],
)
def test_a_table_is_read_as_spreadsheets_and_people_write_it(tmp_path, text, columns):
    assert table(tmp_path, text, columns, 2) == [[0.5, -1.234], [2, 3]]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("error\n0,5\n \n\N{MINUS SIGN}2\n", ()),
        ("\N{MINUS SIGN}0\n0.5\n-2\n  \n", ()),
        ("# error (m)\n0.5\n-2\n", ()),
        ('Runs, 2024\n""\nError\n0,5\n-2\n', ["error"]),
    ],
)
def test_so_is_one_column(tmp_path, text, columns):
    assert table(tmp_path, text, columns, 1) == [[0]] * text.startswith("\N{MINUS SIGN}") + [[0.5], [-2]]


FAILED = ["n/a", "NA", "#N/A", "#DIV/0!", "Err:502", "ERROR", "about 2.25", "2 m", ">9", "-", "?", '""']
FAILED += ["None", "null", "<NA>", "failed", "Run crashed", "timed out", "DNF", "no data", "x.y.z!"]
FAILED += ["Traceback (most recent call last):", "Segmentation fault", "RuntimeError", "ValueError: bad"]
FAILED += ["NO_RESULT", "timed-out", "collided", "off road", "False"]


def test_a_name_with_a_decimal_in_it_is_a_header(tmp_path):
    assert table(tmp_path, "cte_0.5s\n0.5\n", (), 1) == [[0.5]]


@pytest.mark.parametrize("above", ["", "Title\n", "Title\n\nerror\n", "error\n", "error\n\n"])
@pytest.mark.parametrize("failed", FAILED)
def test_a_failed_first_run_is_neither_a_header_nor_a_title(tmp_path, above, failed):
    for columns in [(), ["error"]][: 1 + ("error" in above)]:
        with pytest.raises(InputError, match=r"a run that failed"):
            table(tmp_path, f"{above}{failed}\n0.5\n0.5\n", columns, 1)


@pytest.mark.parametrize(
    "text",
    [
        "n/a,n/a",
        "oops,oops",
        ",",
        "n/a,1",
        "oops",
        "Title\nfailed,see log",
        "x,y\noops",
        "T\nx,y\noops,sorry",
    ],
)
def test_nor_is_it_in_several_columns(tmp_path, text):
    with pytest.raises(InputError, match=f"line {text.count(chr(10)) + 1} "):
        table(tmp_path, f"{text}\n0.5,1\n0.5,1\n", (), 2)


def test_no_word_below_the_header_is_dropped(tmp_path):
    for columns in ((), ["error"]):
        with pytest.raises(InputError, match=r"line 2 .*oops"):
            table(tmp_path, "error\noops\n0.5\n", columns, 1)


@pytest.mark.parametrize("batch", ["batch", 1])
@pytest.mark.parametrize("last", ["Relu", "Softplus", "mixes rows"])
def test_batches_give_what_single_runs_do(tmp_path, batch, last):
    b, random = Builder([batch, 3]), np.random.default_rng(0)
    hidden = b("MatMul", "x", random.normal(size=(3, 4)))
    content = b.model(b("Sub", hidden, b("ReduceMax", hidden)) if last == "mixes rows" else b(last, hidden))
    (tmp_path / "n.onnx").write_bytes(content)
    x = random.normal(size=(20, 3))
    assert open_network(tmp_path / "n.onnx").run(x) == pytest.approx(run_onnx(content, x), abs=1e-5)


@pytest.mark.parametrize(("kind", "quartile"), [("normal", 3.023), ("uniform", 2.5), ("cauchy", 4)])
def test_distributions_have_their_quartiles(kind, quartile):
    drawn = Distribution(kind, np.array([1.0]), np.array([3.0])).draw(np.random.default_rng(0), 50_000, 2)
    assert np.quantile(drawn, 0.75) == pytest.approx(quartile, abs=0.08)


def test_frames_are_drawn_evenly_and_compared_with_their_own_clean_run(tmp_path):
    halves = grey(100)
    halves[:, 16:] = 150
    for number, image in enumerate([grey(), grey(), grey(), halves]):
        cv2.imwrite(str(tmp_path / f"{number}.png"), image)
    dim, random = Disturbance((0.5, 0.5)), np.random.default_rng(0)
    shifts = draw_shifts(Pilot(tiny_model()), open_recording(tmp_path), dim, 600, random)
    moved = np.abs(shifts.pixels) > 0.01
    assert shifts.pixels[moved] == pytest.approx(-224 * 25 / 255, abs=0.01)
    assert (moved.mean(), shifts.flagged_share) == (pytest.approx(0.25, abs=0.06), 1)


def test_in_the_dark_the_car_leaves_its_lane_unless_the_monitor_stops_it():
    pilot, dark = Pilot.load(SHIPPED_MODEL), Disturbance((0, 0))

    def run(response, disturbance):
        return drive_once(pilot, Course(laps=0.5, response=response), disturbance, np.random.default_rng(1))

    daylight, unwatched, watched = run("slow", Disturbance()), run("log", dark), run("stop", dark)
    assert 0.01 < daylight.worst_m < 0.2
    assert (daylight.stopped, unwatched.stopped, watched.stopped) == (False, False, True)
    assert watched.worst_m < 0.2 < unwatched.worst_m == math.inf
    assert run("slow", Disturbance()) == daylight


def test_logs_give_their_share_inside_and_count_once(tmp_path):
    write_log(tmp_path / "a", 10, features={3: [2] * 4, 4: [np.nan] * 4}, early={5: [2, 2]}, complete=False)
    (drive,) = read_drives([tmp_path / "a"])
    assert (drive.frames, drive.share_inside, drive.complete) == (10, 0.8, False)
    with pytest.raises(InputError, match="same drive"):
        read_drives([tmp_path / "a", tmp_path / "a"])


@pytest.mark.parametrize(
    "text", ["Run,cat,dog\n7,0.5,1\n", "lauf,a,b\n1,0.5,1\n2,0.1,1\n5,3,1\n", "2,0.5,1\n0,0.1,1\n1,3,1\n"]
)
def test_a_column_of_run_numbers_is_no_logit(tmp_path, text):
    with pytest.raises(InputError, match="looks like a run's number"):
        table(tmp_path, text)


def test_named_logits_are_taken_whatever_they_look_like(tmp_path):
    assert table(tmp_path, "run,walk\n1,0\n2,0\n3,0\n", ["run", "walk"]) == [[1, 0], [2, 0], [3, 0]]
