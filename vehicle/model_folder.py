"""Reading and writing a model's folder. See docs/formats/model.md."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monitor.bounds import Bounds
from monitor.errors import InputError
from monitor.files import read_file, require_no_zip_bomb
from monitor.folders import MANIFEST, what_was_given
from vehicle.model import Examples, Model, StoredProof
from vehicle.preprocessing import Preprocessing
from vehicle.settings import read_text
from vehicle.staging import staged_folder

FORMAT = "lapproof-model"
VERSION = 1
PROPERTIES = "properties.toml"
PROOF = "proof.bin"
MAX_MANIFEST_BYTES = 256 << 20
_MISSHAPEN = (KeyError, TypeError, ValueError, AttributeError, RecursionError, MemoryError)
_BADLY_PACKED = (EOFError, zipfile.BadZipFile, zlib.error)


def save_model(model: Model, folder: Path) -> None:
    files = {
        "backbone.onnx": model.backbone,
        "head.onnx": model.head,
        "bounds.npz": _pack(model.bounds.arrays()),
        "examples.npz": _pack(
            {
                f"{name}.{part}": array
                for name in ("trained_on", "held_out")
                for part, array in vars(getattr(model, name)).items()
            }
        ),
    }
    if model.proof:
        files[PROOF] = model.proof.certificates
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "digest": model.digest,
        "parent": model.parent,
        "label_kind": model.label_kind,
        "preprocessing": dataclasses.asdict(model.preprocessing),
        "backbone_digest": model.backbone_digest,
        "proof": model.proof and {"verdict": model.proof.verdict, "subject": model.proof.subject},
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "recipe": model.recipe,
        "history": model.history,
    }
    files[PROPERTIES] = model.properties.encode()
    files[MANIFEST] = json.dumps(manifest, indent=1, allow_nan=False).encode()
    with staged_folder(folder) as draft:
        for name, content in files.items():
            (draft / name).write_bytes(content)


def load_model(folder: Path) -> Model:
    """Open a model, checking each file against its digest.

    Edited properties and a lost or damaged proof are no error: the model opens as one that is not proved.
    """
    if not (folder / MANIFEST).is_file():
        cause = what_was_given(folder, f"it has no {MANIFEST}")
        raise InputError(
            f"{folder}: not a model: {cause}. Give a folder that 'train', 'import' or 'verify' wrote."
        )
    try:
        manifest = json.loads(read_file(folder / MANIFEST, MAX_MANIFEST_BYTES, "Copy the model again."))
        if (manifest["format"], manifest["version"]) != (FORMAT, VERSION):
            raise InputError(
                f"{folder}: its format is {manifest['format']} version {manifest['version']}, and this "
                f"lapproof reads {FORMAT} version {VERSION}. Upgrade lapproof."
            )
        model = _assemble(folder, manifest)
        if model.backbone_digest != manifest["backbone_digest"]:
            raise ValueError("the preprocessing is not the one that the bounds were measured with")
        # Edited properties change the digest too, but then the proof no longer counts.
        if model.proof_problem() is None and model.digest != manifest["digest"]:
            raise ValueError("it was changed after the model was written")
    except _MISSHAPEN + _BADLY_PACKED as error:
        raise InputError(f"{folder / MANIFEST}: damaged ({error}). Copy the model again.") from error
    return model


def _assemble(folder: Path, manifest: dict[str, Any]) -> Model:
    def intact(name: str) -> bytes | None:
        content = (folder / name).read_bytes() if (folder / name).is_file() else None
        return content if content and hashlib.sha256(content).hexdigest() == manifest["files"][name] else None

    def required(name: str) -> bytes:
        if (content := intact(name)) is None:
            raise InputError(
                f"{folder / name}: missing, or changed since it was written. Copy the model again."
            )
        if name.endswith(".npz"):
            require_no_zip_bomb(content, folder / name)
        return content

    if manifest["label_kind"] not in ("waypoint", "steering"):
        raise ValueError("unknown label kind")
    examples = {name: Examples(**arrays) for name, arrays in _unpack(required("examples.npz")).items()}
    certificates = intact(PROOF) if manifest["proof"] else None
    steps = {key: tuple(v) if isinstance(v, list) else v for key, v in manifest["preprocessing"].items()}
    return Model(
        backbone=required("backbone.onnx"),
        head=required("head.onnx"),
        preprocessing=dataclasses.replace(Preprocessing(), **steps),  # type: ignore[arg-type]
        label_kind=manifest["label_kind"],
        bounds=Bounds.from_arrays(_unpack(required("bounds.npz"))),
        properties=read_text(folder / PROPERTIES),
        trained_on=examples["trained_on"],
        held_out=examples["held_out"],
        proof=StoredProof(**manifest["proof"], certificates=certificates) if certificates else None,
        parent=manifest["parent"],
        recipe=manifest["recipe"],
        history=tuple(manifest["history"]),
    )


def _pack(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def _unpack(content: bytes) -> dict[str, dict[str, Any]]:
    """An array named "value.part" becomes `result[value][part]`."""
    values: dict[str, dict[str, Any]] = {}
    for key, array in np.load(io.BytesIO(content), allow_pickle=False).items():
        name, part = key.split(".")
        values.setdefault(name, {})[part] = array
    return values
