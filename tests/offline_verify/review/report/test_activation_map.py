import numpy as np
import pytest
from graded_model import extractor
from onnx import TensorProto, helper
from tiny_model import floats, grey, serialised, tiny_model

from lapproof.offline_verify.review.report.activation_map import ClassActivationMap
from lapproof.offline_verify.review.report.incidents import NeuronExcursion

SIZE = (32, 32)


def backbone(*ending):
    nodes = [
        helper.make_node("Cast", ["frame"], ["levels"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["levels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("AveragePool", ["planes"], ["map"], kernel_shape=[8, 8], strides=[8, 8]),
        *ending,
    ]
    frame = helper.make_tensor_value_info("frame", TensorProto.UINT8, [1, 32, 32, 3])
    return tiny_model(backbone=serialised(nodes, [frame], [floats("features", [1, "n"])]))


def then_flattened(operator, **attributes):
    first = helper.make_node(operator, ["map"], ["last"], **attributes)
    return backbone(first, helper.make_node("Flatten", ["last"], ["features"]))


def green_cell(level):
    """In the second row and the last column of 4 by 4."""
    image = grey()
    image[8:16, 24:, 1] = level
    return image


@pytest.mark.parametrize(
    ("model", "index", "level", "amount"),
    [
        (then_flattened("GlobalAveragePool"), 1, 255, 2.0),
        (then_flattened("GlobalAveragePool"), 1, 0, -2.0),
        (then_flattened("GlobalMaxPool"), 1, 255, 2.0),
        (then_flattened("Identity"), 16 + 7, 255, 2.0),
        (then_flattened("Transpose", perm=[0, 2, 3, 1]), 3 * 7 + 1, 255, 2.0),
    ],
)
def test_the_map_peaks_on_the_cell_that_moved_the_neuron(model, index, level, amount):
    value = 128 + (level - 128) / 16
    found = ClassActivationMap(model)(
        green_cell(level), [NeuronExcursion("features", index, value, amount, None)], SIZE
    )
    cells = found.reshape(4, 8, 4, 8).mean(axis=(1, 3))
    assert np.argwhere(cells > 0.25).tolist() == [[1, 3]]


def test_neurons_with_no_place_in_the_image_get_no_map():
    flat = helper.make_node("Flatten", ["map"], ["flat"])
    mixed = backbone(flat, helper.make_node("Softmax", ["flat"], ["features"]))
    assert (
        ClassActivationMap(mixed)(green_cell(255), [NeuronExcursion("features", 1, 1.0, 0.5, None)], SIZE)
        is None
    )


def test_an_early_neuron_of_the_extractor_is_not_sought_in_the_backbone():
    image = grey()
    image[:8, :8, 0], image[24:, 24:, 2] = 255, 255  # neuron 0 is blue in the backbone, red in the extractor
    neurons = [NeuronExcursion("early", 0, 0.55, 0.02, None)]
    found = ClassActivationMap(tiny_model(extractor=extractor()))(image, neurons, SIZE)
    assert np.argwhere(found.reshape(4, 8, 4, 8).mean(axis=(1, 3)) > 0.25).tolist() == [[3, 3]]
