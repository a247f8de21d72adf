import numpy as np
import onnx
import pytest
import user_networks as nets

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.import_model import import_model
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.vehicle.model.folder import load_model


def test_python_imports_a_network_with_options_from_numpy(tmp_path):
    onnx.save(nets.follower(), tmp_path / "net.onnx")
    options = ImportOptions(input_range=np.float32([-1, 1]), output_index=np.int64(0), early_layers="none")
    bars = nets.save_bars(tmp_path / "bars")
    result = import_model(str(tmp_path / "net.onnx"), [bars], tmp_path / "m", options=options)
    model = load_model(result.model)
    assert (result.preset, result.head, result.early_size) == ("rgb", "imported", 0)
    assert result.network.input.preprocessing == model.preprocessing
    assert (model.preprocessing.mean, model.preprocessing.std) == ((0.5,) * 3, (0.5,) * 3)
    assert model.proof.verdict == result.verdict == "violated"
    assert model.history[0]["held_out_mae_px"] == result.errors.held_out_mae_px
    assert not {"seed", "imported_mae_px"} & {*model.history[0], *result.facts}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "keras"}, "preset/--preset: must be one of jetracer"),
        ({"colour_order": "RGB"}, "one of rgb, bgr"),
        ({"label_kind": "angle"}, "one of waypoint, steering"),
        ({"mean": 0.5}, "mean is 0.5. Give 3 numbers"),
        ({"mean": (0, 0, np.nan)}, "mean/--mean: must be finite"),
        ({"std": (1, 1, 0)}, "std/--std: must be above 0"),
        ({"size": (224, 4097)}, "size/--size: .* from 1 to 4096"),
        ({"output_index": -1}, "output_index/--output-index"),
        ({"crop": (1, 2)}, "Give 4 numbers"),
        ({"blank": (-1, 0, 0, 0)}, "blank/--blank: must be a whole number from 0"),
        ({"blur": 4}, "blur/--blur: must be 0, or odd"),
        ({"output_sign": 2}, "must be 1 or -1"),
        ({"input_range": (1, 1)}, "input_range/--input-range: needs the lower end first"),
        ({"input_range": (0, 1), "mean": (0, 0, 0)}, "one or the other"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ImportOptions(**options)
