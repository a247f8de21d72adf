import subprocess
import sys

import numpy as np
import pytest
from simulated_drives import save_drive

from lapproof.errors import InputError
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.models.calibrate import calibrate_model
from lapproof.vehicle.model.folder import load_model


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrate") / "drive"
    save_drive(folder, 40)
    return folder


def test_python_changes_the_settings_that_it_names_and_keeps_the_models_others(drive, tmp_path):
    result = calibrate_model(SHIPPED_MODEL, drive, tmp_path / "m", boxes=np.int64(2), flagged_share=0.05)
    old, new = load_model(SHIPPED_MODEL), load_model(result.model)
    assert (result.proved, result.dataset.frames, len(new.bounds.domain)) == (True, 40, 2)
    assert new.recipe == {**old.recipe, "boxes": 2, "false_alarm_rate": 0.05}
    assert result.monitor.false_incidents_per_minute == old.recipe["false_incidents_per_minute"]
    assert new.history[-1]["monitor"] == result.facts["monitor"]
    assert result.facts["monitor"]["frames"] == result.monitor.frames == 40


def test_calibrating_loads_no_torch(drive, tmp_path):
    script = "import sys; from lapproof.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    words = ["calibrate", SHIPPED_MODEL, drive, "--out", tmp_path / "m"]
    assert subprocess.run([sys.executable, "-c", script, *words], check=False).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"incidents_per_minute": 0}, "incidents_per_minute/--incidents-per-minute: .* above 0"),
        ({"flagged_share": 1}, "flagged_share/--flagged-share: .* below 1"),
        ({"boxes": 65}, "boxes/--boxes: .* from 1 to 64"),
        ({"timeout_s": 0}, "timeout_s is 0"),
        ({"workers": 0}, "workers.* from 1"),
    ],
)
def test_bad_options_are_refused_before_anything_is_read(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        calibrate_model("missing", "missing", tmp_path / "m", **options)
