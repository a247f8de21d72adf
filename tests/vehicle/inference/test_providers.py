import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from tiny_model import FEATURES, backbone, grey, head, tiny_model

from lapproof.errors import InputError
from lapproof.settings import parse_settings
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.inference.precision import require_agreement
from lapproof.vehicle.inference.providers import (
    InferenceSettings,
    Placement,
    engine_key,
    open_backbone,
    provider_options,
)
from lapproof.vehicle.inference.sessions import NAMES, open_session, runtime, usable_cores
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import open_recording

without_a_gpu = pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no GPU")


@pytest.fixture(autouse=True)
def _restore_environment(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")


@without_a_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_gpu_that_is_not_in_use_is_refused(provider, listed, monkeypatch, tmp_path):
    if listed:  # as onnxruntime-gpu does where there is no GPU
        monkeypatch.setattr(runtime(), "get_available_providers", lambda: list(NAMES.values()))
    with pytest.raises(InputError, match=f"'{provider}' was asked for and is not in use"):
        Pilot(tiny_model(), inference=InferenceSettings(provider=provider, engine_cache=str(tmp_path)))


def test_a_backbone_that_does_not_run_is_refused_before_the_first_frame():
    for broken in (b"not onnx", backbone(size=64)):
        with pytest.raises(InputError, match="backbone does not run"):
            Pilot(tiny_model(backbone=broken))


def test_no_more_threads_are_started_than_there_are_cores():
    session, _ = open_backbone(backbone(), InferenceSettings(threads=256), grey())
    assert session.get_session_options().intra_op_num_threads == min(usable_cores(), 256)


def test_placement_is_read_from_the_profile_of_the_installed_onnxruntime_too(tmp_path):
    session = open_session(head(), profile_in=str(tmp_path))
    session.run(None, {"features": np.zeros((1, FEATURES), np.float32)})
    profile = Path(session.end_profiling()).read_text()
    assert Placement.from_profile(profile, "cpu") == Placement("cpu", 1, ())
    assert Placement.from_profile(profile, "cuda").problem() == "onnxruntime runs 1 Gemm on cpu"


def test_tensorrt_has_cuda_behind_it_a_cache_and_no_tf32(tmp_path):
    providers = dict(
        provider_options(b"", InferenceSettings(provider="tensorrt", engine_cache=str(tmp_path)))
    )
    assert list(providers) == [NAMES["tensorrt"], NAMES["cuda"], NAMES["cpu"]]
    assert (providers[NAMES["cuda"]]["use_tf32"], os.environ["NVIDIA_TF32_OVERRIDE"]) == (0, "0")
    assert providers[NAMES["tensorrt"]]["trt_engine_cache_path"] == str(next(tmp_path.iterdir()))
    assert not providers[NAMES["tensorrt"]]["trt_fp16_enable"]


def test_the_engine_key_follows_model_precision_runtime_tensorrt_and_gpu(tmp_path, monkeypatch):
    def key_after(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return engine_key(b"a", "fp32", tmp_path)

    gpu = "proc/driver/nvidia/gpus/0/information"
    keys = [engine_key(*each, tmp_path) for each in ((b"a", "fp32"), (b"b", "fp32"), (b"a", "fp16"))]
    keys += [key_after("usr/lib/aarch64-linux-gnu/libnvinfer.so.10.3.0", ""), key_after(gpu, "Orin\nIRQ: 1")]
    assert key_after(gpu, "Orin\nIRQ: 2") == keys[-1]
    monkeypatch.setattr(runtime(), "__version__", "0")
    assert len({*keys, engine_key(b"a", "fp32", tmp_path)}) == 6


@pytest.mark.parametrize(("provider", "message"), [("cuda", "tensorrt"), ("tensorrt", "compare_on")])
def test_fp16_cannot_be_had_unchecked(provider, message):
    with pytest.raises(InputError, match=message):
        parse_settings(f'provider = "{provider}"\nprecision = "fp16"', InferenceSettings, "car.toml")


def test_a_backbone_whose_activations_moved_is_refused(tmp_path):
    def compare(gain):
        model = tiny_model()
        return require_agreement(
            Backbone(backbone(gain=gain), model.preprocessing), model, open_recording(tmp_path)
        )

    for number in range(20):
        cv2.imwrite(str(tmp_path / f"{number}.png"), grey(102))
    assert compare(1.001) == pytest.approx(0.4 * 0.001 / 0.2, rel=0.01)
    for gain in (1.02, float("nan")):
        with pytest.raises(InputError, match="Set precision to 'fp32'"):
            compare(gain)
    (tmp_path / "0.png").unlink()
    with pytest.raises(InputError, match="too short"):
        compare(1)
