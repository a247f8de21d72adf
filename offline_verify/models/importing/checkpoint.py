"""The ResNet weights that JetRacer's and JetBot's notebooks save, as an ONNX network."""

from __future__ import annotations

import importlib.util
import io
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx

from lapproof.errors import InputError
from lapproof.files import require_no_zip_bomb
from lapproof.offline_verify.models.importing.original import MAX_BYTES
from lapproof.offline_verify.models.onnx_graph import GraphBuilder
from lapproof.offline_verify.models.training.head import Dense, add_dense
from lapproof.offline_verify.models.training.resnet import Weights, add_stages, stages_of
from lapproof.offline_verify.spec.formats.reading import read_bytes, reading

SUFFIXES = (".pth", ".pt")
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_REMEDY = "Save it with torch.save(model.state_dict(), ...), or export it as ONNX"


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def load_checkpoint(path: Path) -> onnx.ModelProto:
    """The ResNet that a `state_dict` describes, with an input of any size."""
    content = read_bytes(path, MAX_BYTES)
    require_no_zip_bomb(content, path)
    with reading(path):
        weights = _weights(content)
        stages = stages_of(weights)
        # Weights do not say how they are connected, so any that this architecture lacks mean another one.
        layers = {"conv1", "bn1", "fc"} | {
            f"{block}.{part}"
            for blocks in stages.values()
            for block in blocks
            for part in ("conv1", "bn1", "conv2", "bn2", "downsample.0", "downsample.1")
        }
        unknown = [name for name in weights if name.rpartition(".")[0] not in layers]
        unknown += [name for name in weights if "conv" in name and name.endswith(".bias")]
        if unknown:
            raise InputError(
                f"is no ResNet-18 with one linear layer, since it has {unknown[0]!r}. Export it as ONNX"
            )
        graph = GraphBuilder("image", onnx.TensorProto.FLOAT, (1, 3, "height", "width"))
        try:
            *_, last = add_stages(graph, weights, "image", stages).values()
            final = Dense(weights["fc.weight"], weights["fc.bias"])
            add_dense(graph, graph.channel_means(last, "flatten"), final, "fc", "output")
        except (KeyError, ValueError, IndexError) as error:
            raise InputError(
                f"is no whole ResNet-18 (missing or misshapen: {error}). Export it as ONNX"
            ) from None
        return onnx.load_from_string(graph.serialise({"output": (1, final.bias.size)}))


def _weights(content: bytes) -> Weights:
    """The floating-point tensors in a torch file, by their names. No code in it is run."""
    if not importlib.util.find_spec("torch"):
        raise InputError(
            "reading it needs torch. Install lapproof with its 'train' extra, or give an ONNX file"
        )
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # the class depends on what the file holds
        raise InputError(
            f"holds more than weights, or is damaged, and code is never loaded. {_REMEDY}"
        ) from None
    if not isinstance(state, Mapping):
        raise InputError(f"holds no named weights. {_REMEDY}")
    if "engine" in state:
        raise InputError("is a TensorRT engine from torch2trt. Give the .pth file that it was made from")
    state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    return {
        str(name).removeprefix("module.").removeprefix("_orig_mod."): value.detach().float().numpy()
        for name, value in state.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
