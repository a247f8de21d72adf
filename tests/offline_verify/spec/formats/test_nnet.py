import numpy as np
import pytest

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats.load import load_network, load_problem

# y = 10 * (relu(a - b) + 2 * relu(b) + 0.5) + 1, where a = (clip(x0, 0, 4) - 2) / 4 and b = clip(x1, -1, 1)
TEXT = "// A comment\n2,2,1,2,\n2,2,1,\n0,\n0,-1,\n4,1,\n2,0,1,\n4,1,10,\n1,-1,\n0,1,\n0,\n0,\n1,2,\n0.5,\n"


def saved(folder, text=TEXT):
    (folder / "n.nnet").write_bytes(text.encode())
    return folder / "n.nnet"


def box(folder, low, high):
    (folder / "p.vnnlib").write_text(
        "(declare-const X_0 Real)(declare-const X_1 Real)(declare-const Y_0 Real)"
        f"(assert (<= {low} X_0 {high}))(assert (<= 0 X_1 1))"
    )
    return folder / "p.vnnlib"


@pytest.mark.parametrize(
    "text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n\r\n"), TEXT.replace(",\n", "\n").replace(",", ", ")]
)
def test_the_header_clips_and_scales(tmp_path, text):
    for run in load_network(saved(tmp_path, text)):
        assert [run(np.array(x))[0] for x in ([3.0, -0.5], [9.0, -7.0], [-5.0, 3.0])] == [13.5, 21, 26]


def test_the_header_can_be_ignored(tmp_path):
    for run in load_network(saved(tmp_path), normalise=False):
        assert run(np.array([9.0, 2.0])) == [11.5]


def test_only_inputs_whose_box_needs_it_are_clipped(tmp_path):
    inside = load_problem(saved(tmp_path), box(tmp_path, 0, 4)).network
    across = load_problem(saved(tmp_path), box(tmp_path, 1, 9)).network
    assert [layer.size for layer in inside.layers] == [2, 1]
    assert across.layers[0].negative_slope.tolist() == [0, 1]
    assert across(np.array([9.0, 0.0])) == inside(np.array([4.0, 0.0])) == [11]


def test_a_property_outside_the_headers_range_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"clips X_0 to \[0, 4\].*--no-normalise"):
        load_problem(saved(tmp_path), box(tmp_path, -2, -1))


def test_an_input_of_range_zero_has_no_effect(tmp_path):
    path = saved(tmp_path, TEXT.replace("0,-1,\n4,1,\n2,0,1,\n4,", "2,-1,\n2,1,\n2,0,1,\n0,"))
    for run in load_network(path):
        assert run(np.array([2.0, -0.5])) == run(np.array([7.0, -0.5])) == [11]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5,\n", "", "ends before a bias"),
        ("0.5,\n", "0.5,\n7,\n", "line 15 comes after the last bias"),
        ("1,-1,", "1,-1,3,", "line 9 should hold a neuron's weights"),
        ("1,-1,", "1,nan,", "line 9"),
        ("1,-1,", "1,one,", "line 9"),
        ("1,-1,", "1,inf,", "NaN or infinite"),
        ("2,2,1,2,", "2,3,1,2,", "disagree"),
        ("2,2,1,2,", "0,2,1,2,", "positive whole numbers"),
        ("\n2,2,1,\n", "\n2,99999999,1,\n", "the limit is"),
        ("4,1,10,", "0,1,10,", "input 0 has range 0"),
        ("0,-1,", "5,-1,", "empty range"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"n.nnet: .*{message}"):
        load_network(saved(tmp_path, TEXT.replace(old, new)))


def test_acas_xu_equals_its_onnx_twin(real_data):
    name = "ACASXU_run2a_1_1_batch_2000"
    plain, _ = load_network(real_data / f"verify/nnet/{name}.nnet", normalise=False)
    scaled, header = load_network(real_data / f"verify/nnet/{name}.nnet")
    _, twin = load_network(real_data / f"verify/acasxu/onnx/{name}.onnx")
    for x in np.random.default_rng(0).uniform(-0.3, 0.45, (20, 5)):
        np.testing.assert_allclose(plain(x), twin(x), atol=1e-5)
        raw = x * header.ranges[:5] + header.means[:5]
        np.testing.assert_allclose(scaled(raw), twin(x) * 373.94992 + 7.518884, atol=1e-2)
