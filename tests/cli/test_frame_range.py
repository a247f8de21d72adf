"""What each command says of the recording that it read, with --first and --last."""

import json

import cv2
import pytest
from tiny_drives import log_of, proved_model
from tiny_model import grey, tiny_model

import lapproof
from lapproof.cli.main import build_parser
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.vehicle.cameras.camera import Camera
from lapproof.vehicle.cameras.settings import CameraSettings
from lapproof.vehicle.recordings import open_recording

READ = "Read drive.csv (CSV): 29 frames. Left out: damaged frames 1, frames outside the range 10."


@pytest.fixture(autouse=True)
def _a_model_and_40_frames_less_number_7(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proved_model(tmp_path / "m")
    for number in set(range(40)) - {7}:
        cv2.imwrite(f"{number}.png", grey(110 + number % 9))
    rows = "".join(f"{number}.png,{0.75 if number < 30 else 0.25}\n" for number in range(40))
    (tmp_path / "drive.csv").write_text("image,v\n" + rows)


def run(line):
    arguments = build_parser().parse_args(line.split())
    return arguments.run(arguments)


@pytest.mark.parametrize(
    "line",
    [
        "evaluate m drive.csv --samples 1",
        f"coverage {SHIPPED_MODEL} drive.csv --workers 1",
        "sample --model m --frames drive.csv --ball 0 9 --samples 3 --workers 1",
        "calibrate m drive.csv --out n --keep-outliers",
    ],
)
def test_a_command_names_the_format_and_counts_what_it_left_out(line):
    output = run(f"{line} --first 5 --last 34")
    assert READ in output.text.splitlines()
    (read,) = json.loads(json.dumps(output.result.facts))["recordings"]
    assert (read["format"], read["frames"]) == ("CSV", 29)


def test_a_replay_gives_its_error_and_a_constant_s():
    output = run("replay m drive.csv --out log --first 5 --last 34")
    frames = list(lapproof.Log("log").frames())
    assert [frame.number for frame in frames] == [5, 6, *range(8, 35)]
    errors = [abs(frame.v - (0.75 if frame.number < 30 else 0.25)) for frame in frames]
    assert output.result.mae_px == pytest.approx(224 * sum(errors) / 29)
    assert output.result.constant_mae_px == pytest.approx(224 * 0.5 * 5 / 29)
    assert output.result.counts == {"damaged_frames": 1, "frames_outside_the_range": 10}
    assert "Read drive.csv (CSV)" in output.text
    assert "Nothing was dropped" not in output.text


@pytest.mark.parametrize("from_images", [False, True])
def test_part_of_a_log_keeps_a_fault_that_lies_outside_it(from_images):
    log_of(tiny_model(), "log", 10, events={8: ("fault", "a crash")}, record="all")
    result = lapproof.replay("m", "log", "part", first=2, last=4, from_images=from_images, record="all")
    assert [frame.number for frame in lapproof.Log("part").frames()] == [2, 3, 4]
    assert (result.images, result.counts, result.mae_px) == (3, {"frames_outside_the_range": 7}, None)
    assert "a crash" in [event.detail for event in result.events]
    assert [frame.troubled for frame in open_recording("part")] == [True] * 3
    with pytest.raises(lapproof.InputError, match="has no frames from --first"):
        lapproof.replay("m", "log", "none", first=10, from_images=from_images)


def test_a_recording_in_place_of_a_camera_starts_at_the_first_frame():
    with Camera(CameraSettings(source="drive.csv"), first=39) as camera:
        assert camera.take(5).number == 39


def test_a_range_is_refused_where_there_is_no_recording():
    with pytest.raises(lapproof.InputError, match="the simulator is none"):
        run("replay m sim --out log --last 3")
    with pytest.raises(lapproof.InputError, match="camera usb:0 is none"):
        Camera(CameraSettings(source="usb:0"), last=3)
