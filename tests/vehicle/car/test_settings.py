import pytest

from lapproof.errors import InputError
from lapproof.settings import preset_path
from lapproof.vehicle.car.settings import PRESETS, load_car


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_survives_being_written_out(preset, tmp_path):
    car = load_car(preset).changed({"operator.gamepad.device": 'a "pad" é\\'}, "test")
    (tmp_path / "car.toml").write_text(car.as_toml(), encoding="utf-8")
    assert load_car(str(tmp_path / "car.toml")).model_dump() == car.model_dump()


@pytest.mark.parametrize(
    ("preset", "old", "new", "words"),
    [
        ("f1tenth", "max_throttle", "max_throtle", "Did you mean 'max_throttle'"),
        ("f1tenth", "neutral = 0", "neutral = 1500", "moves the car"),
        ("f1tenth", "right = 0.85", "right = 1900", "0 to 1"),
        ("f1tenth", "\nthrottle = 0.2", "\nthrottle = 0.9", "must rise"),
        ("f1tenth", "timeout_s = 0.15", "timeout_s = nan", "timeout_s"),
        ("f1tenth", "timeout_s = 0.15", "timeout_s = 150", "timeout_s"),
        ("f1tenth", "[camera]", "[operator]\nrc = true\n[camera]", "only an mm1"),
        ("jetracer", "channel = 1", "channel = 0", "same channel"),
        ("jetracer", "channel = 1", "channel = 16", "below 16"),
        ("jetracer", "neutral = 1500", "neutral = 2200", "between"),
        ("jetracer-waveshare", "0x60", "0x40", "same chip"),
        ("donkeycar", "neutral = 1510", "neutral = 370", "500 to 2500"),
    ],
)
def test_a_dangerous_car_file_is_refused_with_its_cause(tmp_path, preset, old, new, words):
    (tmp_path / "car.toml").write_text(preset_path(preset).read_text().replace(old, new))
    with pytest.raises(InputError, match=f"car.toml.*{words}"):
        load_car(str(tmp_path / "car.toml"))


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(InputError, match="f1tenth, jetracer"):
        load_car("jetracr")
