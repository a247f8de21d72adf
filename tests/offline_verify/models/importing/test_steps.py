"""A network's own preprocessing in the backbone's graph, against OpenCV and against DonkeyCar itself."""

import contextlib
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest
import user_networks as nets
from donkey_rig import INSTALLED, import_donkeycar
from hypothesis import given, settings
from hypothesis import strategies as st

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.donkey_config import read_donkey_config
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.models.importing.steps import Blank, Blur, Crop, Resize
from lapproof.vehicle.inference.networks import Backbone

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
RGB = np.ascontiguousarray(IMAGE[..., ::-1])
SIZE = "IMAGE_W = 64\nIMAGE_H = 48\n"


def seen(folder, shape, image=IMAGE, opset=13, **options):
    """The pixels, from 0 to 255, that the backbone gives to a network with an input of this shape."""
    b = nets.Net([1, *shape], opset=opset)
    onnx.save(b.proto(b.dense(b("Flatten", "x"), np.prod(shape), 1)), folder / "net.onnx")
    network = CutNetwork(
        folder / "net.onnx", ImportOptions(early_layers="none", **options), image.shape[1::-1]
    )
    return 255 * Backbone(network.backbone, network.original.preprocessing)(image).features.reshape(shape)


def configured(folder, text, name="myconfig.py"):
    (folder / name).write_text(text)
    return folder / name


def blanked(image):
    return np.pad(image[10:-3, 5:], ((10, 3), (5, 0), (0, 0)))


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"crop": (24, 0, 0, 0)}, RGB[24:]),
        ({"crop": (9, 2, 3, 4)}, cv2.resize(RGB[9:-2, 3:-4], (32, 60))),
        ({"blank": (10, 3, 5, 0)}, blanked(RGB)),
        (
            {"blank": (10, 3, 5, 0), "colour_order": "yuv", "opset": 7},
            cv2.cvtColor(blanked(RGB), cv2.COLOR_RGB2YUV),
        ),
        ({"colour_order": "grey"}, cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=2)),
        ({"crop": (24, 0, 0, 0), "blur": 5}, cv2.resize(cv2.GaussianBlur(RGB[24:], (5, 5), 0), (40, 13))),
        *(
            (
                {"interpolation": name},
                cv2.resize(RGB, size, interpolation=getattr(cv2, f"INTER_{name.upper()}")),
            )
            for name in ("area", "cubic", "nearest")
            for size in ((20, 14), (20, 70), (90, 70))
        ),
    ],
)
def test_the_graph_prepares_a_frame_as_opencv_does(tmp_path, options, wanted):
    assert np.abs(seen(tmp_path, wanted.shape, **options) - wanted).max() < 1.3  # OpenCV rounds each step


def test_a_crop_of_a_large_recording_is_in_its_own_pixels(tmp_path):
    rows = np.broadcast_to(np.uint8(np.arange(1200) // 5)[:, None, None], (1200, 1600, 3)).copy()
    wanted = cv2.resize(rows[400:-100], (8, 8))
    assert np.abs(seen(tmp_path, (8, 8, 3), rows, crop=(400, 100, 0, 0)) - wanted).max() < 1.3


def test_margins_that_leave_nothing_are_refused(tmp_path):
    with pytest.raises(
        InputError, match=r"40 px at the top and 8 px at the bottom leaves nothing .* 64 x 48"
    ):
        seen(tmp_path, (8, 8, 3), crop=(40, 8, 0, 0))


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        (["CROP"], [], {}),
        (["TRAPEZE"], ["BLUR"], {"BLUR_KERNEL_Y": 3}),
        (
            ["BLUR", "RGB2BGR"],
            ["TRAPEZE_EDGE"],
            {
                "BLUR_GAUSSIAN": False,
                "BLUR_KERNEL": 4,
                "ROI_TRAPEZE_UR": 9,
                "ROI_TRAPEZE_LR": 1,
                "ROI_TRAPEZE_MAX_Y": 2,
            },
        ),
        (["RGB2GRAY"], ["CROP"], {}),
        (["BGR2GRAY", "GRAY2RGB"], [], {}),
    ],
)
def test_each_transformation_does_what_it_does_in_donkeycar(tmp_path, before, after, changes):
    import_donkeycar()
    from donkeycar.parts.image_transformations import ImageTransformations

    values = {"IMAGE_W": 64, "IMAGE_H": 48, "TRANSFORMATIONS": before, "POST_TRANSFORMATIONS": after}
    values |= {"ROI_CROP_TOP": 11, "ROI_CROP_BOTTOM": 4, "ROI_CROP_LEFT": 2, "ROI_CROP_RIGHT": 7}
    values |= {"ROI_TRAPEZE_UL": 15, "ROI_TRAPEZE_UR": 50, "ROI_TRAPEZE_LL": 0, "ROI_TRAPEZE_LR": 64}
    values |= {"ROI_TRAPEZE_MIN_Y": 20, "ROI_TRAPEZE_MAX_Y": 48}
    configured(tmp_path, (INSTALLED / "donkeycar/templates/cfg_complete.py").read_text(), "config.py")
    configured(tmp_path, "\n".join(f"{name} = {value!r}" for name, value in (values | changes).items()))
    config = SimpleNamespace(
        **{"BLUR_KERNEL": 5, "BLUR_KERNEL_Y": None, "BLUR_GAUSSIAN": True} | values | changes
    )
    wanted = np.atleast_3d(ImageTransformations(config, "TRANSFORMATIONS", "POST_TRANSFORMATIONS").run(RGB))
    assert np.abs(seen(tmp_path, wanted.shape, donkey_config=tmp_path) - wanted).max() < 1.3


@pytest.mark.parametrize(
    ("text", "options", "wanted"),
    [
        # 4.2 to 4.4 cut and enlarge, 3.1 cuts with no list of transformations, and 3.0 cuts in the network.
        (
            "TRANSFORMATIONS = ['CROP']\n# AUG_MULTIPLY_RANGE = (0.5, 3.0)",
            {},
            cv2.resize(RGB[10:], (64, 48), interpolation=cv2.INTER_AREA),
        ),
        ("", {}, RGB[10:]),
        ("", {}, RGB),
        ("POST_TRANSFORMATIONS = ['CROP']", {"crop": (24, 0, 0, 0)}, RGB[24:]),
        (
            "TRANSFORMATIONS = ['SCALE', 'RESIZE']\nSCALE_WIDTH = 1.0\nRESIZE_WIDTH, RESIZE_HEIGHT = 30, 20",
            {},
            cv2.resize(RGB, (30, 20)),
        ),
    ],
)
def test_older_releases_crop_in_their_own_ways_and_a_flag_has_the_last_word(tmp_path, text, options, wanted):
    path = configured(tmp_path, f"{SIZE}ROI_CROP_TOP = 10\n{text}")
    assert np.abs(seen(tmp_path, wanted.shape, donkey_config=path, **options) - wanted).max() < 1.3


def test_the_files_are_parsed_in_donkeycars_order_and_never_run(tmp_path):
    base = (
        f"import os\nos.mkdir({str(tmp_path / 'ran')!r})\n{SIZE}ROI_CROP_TOP = 3\nPOST_TRANSFORMATIONS = []"
    )
    mine = "\ufeffH = 48\r\nROI_CROP_TOP: int = int(H / 4) + 1\nTRANSFORMATIONS = ['CROP']\n"
    mine += "if H == 48:\n    TRANSFORMATIONS += ['BLUR']\nelse:\n    BLUR_KERNEL = 9\n"
    files = [configured(tmp_path, mine), configured(tmp_path, base, "config.py")]
    for paths in (files, files[:1], files[1:], [tmp_path]):
        config = read_donkey_config(paths)
        assert (config.size, config.steps) == ((64, 48), (Blank((13, 0, 0, 0)), Blur((5, 5))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TRANSFORMATIONS = ['CANNY']", "transformation 'CANNY' cannot be built"),
        ("TRANSFORMATIONS = []\nTRANSFORMATIONS.append('CROP')", "TRANSFORMATIONS is computed in line 2"),
        ("import os\nif os.name:\n    IMAGE_W = 3", "IMAGE_W is computed in line 2"),
        ("from track import TRANSFORMATIONS", "TRANSFORMATIONS is computed in line 1"),
        ("IMAGE_W, IMAGE_H = 160, 120\nfrom track import *", "IMAGE_W is computed in line 2"),
        ("IMAGE_W = 0\nfrom math import *\nfrom config import *", "IMAGE_W is 0"),
        ("TRANSFORMATIONS = 'CROP'", "Give a list"),
        ("TRANSFORMATIONS = ['CROP'] * 10**9", "is computed"),
        ("TRANSFORMATIONS = ['CROP']\nROI_CROP_TOP = 120", "leaves nothing"),
        ("TRANSFORMATIONS = ['BLUR']\nBLUR_KERNEL = 4", "odd BLUR_KERNEL"),
        ("IMAGE_W = 0", "IMAGE_W is 0"),
        ("\n IMAGE_W = 160", "not valid Python in line 2"),
        ("x = 1", "says nothing of DonkeyCar's images"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"myconfig\.py: .*{message}"):
        read_donkey_config([configured(tmp_path, text)])


NAMES = st.sampled_from(["IMAGE_W", "ROI_CROP_TOP", "BLUR_KERNEL", "SCALE_WIDTH", "TRANSFORMATIONS", "X"])
VALUES = st.sampled_from(["0", "7", "-1", "2.5", "1e999", "None", "'a'", "[]", "['CROP', 'SCALE', 'BLUR']"])
TERMS = st.recursive(
    NAMES | VALUES,
    lambda term: st.builds("({} {} {})".format, term, st.sampled_from("+-*/,"), term),
    max_leaves=3,
)


@settings(max_examples=60)
@given(st.lists(st.builds("{} {} {}".format, NAMES, st.sampled_from(["=", "+="]), TERMS), max_size=5))
def test_any_configuration_is_read_or_refused(tmp_path_factory, lines):
    path = configured(
        tmp_path_factory.getbasetemp(), "\n".join(["TRANSFORMATIONS = ['CROP', 'SCALE']", *lines])
    )
    with contextlib.suppress(InputError):
        assert all(
            isinstance(step, Blank | Blur | Crop | Resize) for step in read_donkey_config([path]).steps
        )
