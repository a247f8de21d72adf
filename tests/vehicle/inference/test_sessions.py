import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from released import STORED_0_1
from tiny_model import FEATURES, grey, head, tiny_model

from lapproof.errors import InputError
from lapproof.vehicle.inference.sessions import open_head, open_session, runtime
from lapproof.vehicle.pilot import Pilot

ROOT = Path(__file__).parents[3]


def test_no_other_file_imports_onnxruntime():
    importing = [
        str(file.relative_to(ROOT))
        for package in ("lapproof", "monitor", "offline_verify", "vehicle")
        for file in (ROOT / package).rglob("*.py")
        if re.search(r"^\s*(import|from) onnxruntime", file.read_text(), re.MULTILINE)
    ]
    assert importing == ["vehicle/inference/sessions.py"]


def test_telemetry_is_off_before_onnxruntime_loads_and_no_device_id_is_stored(tmp_path):
    script = """
import os, sys
import lapproof
from lapproof.vehicle.car.install import check_imports
lapproof.Pilot, lapproof.DonkeyPilot, lapproof.verify_model, lapproof.check_network
assert "onnxruntime" not in sys.modules
lapproof.Pilot.load(sys.argv[1])
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    model = STORED_0_1 / "model"
    subprocess.run([sys.executable, "-c", script, model], env={"HOME": str(tmp_path)}, check=True)
    assert os.listdir(tmp_path) == []


def test_a_files_own_settings_cannot_change_the_heads_arithmetic(monkeypatch):
    model = onnx.load_from_string(head())
    wishes = {"session_options": {"graph_optimization_level": 99, "intra_op_num_threads": 2}}
    onnx.helper.set_model_props(model, {"ort_config": json.dumps(wishes)})
    options = open_head(model.SerializeToString()).get_session_options()
    assert options.graph_optimization_level == runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    assert options.intra_op_num_threads == 1
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    with pytest.raises(InputError, match="Unset it"):
        open_head(model.SerializeToString())


def test_external_weights_come_from_beside_a_file_and_never_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.load_from_string(head())
    onnx.save(model, "net.onnx", save_as_external_data=True, location="weights", size_threshold=64)
    with pytest.raises(InputError, match="head does not run"):
        Pilot(tiny_model(head=Path("net.onnx").read_bytes()))
    monkeypatch.chdir(tmp_path.parent)
    (v,) = open_session(str(tmp_path / "net.onnx")).run(None, {"features": np.eye(1, FEATURES, dtype="f4")})
    assert v.item() == pytest.approx(0.5 - 1 / 24)


def test_a_refusal_prints_nothing(capfd):
    with pytest.raises(InputError, match="head does not run"):
        Pilot(tiny_model(head=head()[:-20])).step(grey())
    assert capfd.readouterr() == ("", "")
