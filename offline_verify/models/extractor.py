"""The feature extractor that the monitor gets beside a backbone that has no cells of its own."""

from __future__ import annotations

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.offline_verify.models.training.resnet import ResNetLayout, export_extractor, load_weights
from lapproof.vehicle.model.model import Extractor

LAYOUT = ResNetLayout("layer2", "layer2", side_px=168)


def make_extractor(weights: PathName | None, with_early: bool = True) -> tuple[Extractor | None, list[str]]:
    """The first two stages of ImageNet's ResNet-18, or if their weights cannot be fetched, a note on that.

    A file of `weights` that cannot be read is an error.
    """
    try:
        loaded = load_weights(None if weights is None else as_path(weights))
    except InputError as error:
        if weights is not None:
            raise
        return None, [f"the monitor has no feature extractor of its own. {error}"]
    layers = ("early", "cells") if with_early else ("cells",)
    return Extractor(export_extractor(loaded, LAYOUT, layers), LAYOUT.side_px, layers), []
