"""The architecture and the weights in a Keras file: HDF5, or the zip file of Keras 2.13 and later."""

from __future__ import annotations

import importlib.util
import io
import json
import re
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.channels_last import Weights

MAX_WEIGHTS = 1 << 28
_SAVE_WHOLE = "Save the whole network, with model.save('pilot.keras')"


class Place(NamedTuple):
    """Where a layer is in its model. HDF5 files go by its name, and zip files by the rest."""

    name: str
    kind: str  # its class
    number: int  # among the model's layers of that class


class KerasFile:
    """A file's `architecture`, as plain JSON, and its arrays. Nothing outside the file is read."""

    def __init__(self, content: bytes) -> None:
        if not importlib.util.find_spec("h5py"):
            raise InputError(
                "reading it needs h5py. Install lapproof with its 'keras' extra, or give a .tflite file"
            )
        import h5py

        self._zipped = content.startswith(b"PK")
        if self._zipped:
            archive = zipfile.ZipFile(io.BytesIO(content))
            if not {"config.json", "model.weights.h5"} <= set(archive.namelist()):
                raise InputError(f"has no config.json and model.weights.h5 in it. {_SAVE_WHOLE}")
            text, content = archive.read("config.json"), archive.read("model.weights.h5")
        self._file = h5py.File(io.BytesIO(content), "r")
        if not self._zipped:
            if "model_config" not in self._file.attrs:
                raise InputError(f"holds weights alone, and not how they are connected. {_SAVE_WHOLE}")
            text = self._file.attrs["model_config"]
        self.architecture: dict[str, Any] = json.loads(text)
        self._entries: dict[str, Any] = {}
        # This follows no link to another file. Keras on Windows has written paths with backslashes.
        self._file.visititems(lambda path, entry: self._entries.update({path.replace("\\", "/"): entry}))
        self._room = MAX_WEIGHTS

    def weights(self, places: Sequence[Place]) -> list[Weights]:
        """A layer's arrays, in Keras's order. Any places before its own are those of the models around it."""
        return [self._read(path) for path in (self._in_zip if self._zipped else self._in_hdf5)(places)]

    def _in_hdf5(self, places: Sequence[Place]) -> list[str]:
        group = f"model_weights/{places[0].name}"
        listed = self._entries[group].attrs.get("weight_names", ()) if group in self._entries else ()
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in listed]
        # Theano mirrors every kernel. Keras 1 names no backend, but TensorFlow's names end in ":0".
        about = {
            key: str(np.array(self._file.attrs.get(key, ""), str)) for key in ("backend", "keras_version")
        }
        if about["backend"] == "theano" or (
            about["keras_version"].startswith("1.") and not all(":" in name for name in names)
        ):
            raise NotImplementedError("weights from Theano")
        if len(places) > 1:
            names = [name for name in names if f"/{name}".rpartition("/")[0].endswith(f"/{places[-1].name}")]
        return [f"{group}/{name}" for name in names]

    def _in_zip(self, places: Sequence[Place]) -> list[str]:
        group = ""
        for place in places:
            stem = re.sub(
                "([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", place.kind)
            ).lower()
            layers = f"{re.escape(group)}(?:layers|_layer_checkpoint_dependencies)"
            pattern = re.compile(rf"{layers}/{re.escape(stem)}(?:_(\d+))?/")
            found = {int(match[1] or 0): match[0] for match in map(pattern.match, self._entries) if match}
            group = found[sorted(found)[place.number]]
        return sorted(
            (path for path in self._entries if path.startswith(f"{group}vars/")), key=lambda p: (len(p), p)
        )

    def _read(self, path: str) -> Weights:
        array = self._entries[path]
        if array.external or array.is_virtual:
            raise InputError(f"keeps weights in another file. {_SAVE_WHOLE}")
        self._room -= array.size
        if self._room < 0 or array.dtype.kind not in "fiu":
            raise InputError(
                f"has over {MAX_WEIGHTS:,} weights, or some that are no numbers. Give a smaller network"
            )
        return np.asarray(array, np.float32)
