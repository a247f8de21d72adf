"""Small driving networks that JetPack 6's GPU providers cannot take as they are."""

import numpy as np
from onnx import TensorProto
from user_networks import HEIGHT, WIDTH, Net


def newest(between=None):
    """onnxruntime 1.23 loads neither this opset nor this IR version. `between` adds nodes after the maps."""
    b = Net(opset=24)
    maps = between(b, b.maps()) if between else b.maps()
    network = b.proto(b.head(b("ReduceMean", maps, [2, 3], keepdims=0, name="flat"), 6))
    network.ir_version = 12
    return network


def takes_bytes(channels=3, dequantise=False):
    """Its input is uint8, channels last, and it scales that itself."""
    b = Net([1, HEIGHT, WIDTH, channels])
    planes = b("Transpose", "x", perm=[0, 3, 1, 2])
    if dequantise:
        scaled = b("DequantizeLinear", planes, np.float32(1 / 255))
    else:
        scaled = b("Div", b("Cast", planes, to=TensorProto.FLOAT), 255.0)
    network = b.proto(b.head(b("Flatten", b.maps(scaled, channels), name="flat")))
    network.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    return network
