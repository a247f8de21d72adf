"""Opening the backbone on the CPU, CUDA or TensorRT, and making sure that it really runs there."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from lapproof.errors import InputError
from lapproof.settings import Settings
from lapproof.vehicle.inference.sessions import (
    NAMES,
    Providers,
    Session,
    cause_of,
    open_session,
    runtime,
    usable_cores,
)
from lapproof.vehicle.model.preprocessing import Image

Provider = Literal["cpu", "cuda", "tensorrt"]

INT8_GRAPH = "lapproof int8"  # the name of a graph that `train --backbone small` has quantised

# Convolutions and matrix products, in their fused and quantised forms too: nearly all of a network's work.
_HEAVY = re.compile("Conv|Gemm|MatMul|Einsum|Attention|LSTM|GRU|RNN")
_COPIES = ("MemcpyFromHost", "MemcpyToHost")  # onnxruntime adds these between devices
# What names the GPU, its driver and the JetPack release, on a Jetson or a PC.
PLATFORM_FILES = (
    "proc/device-tree/compatible",
    "etc/nv_tegra_release",
    "proc/driver/nvidia/version",
    "proc/driver/nvidia/gpus/*/information",
)
_CHECK_THE_INSTALL = (
    "Check the GPU's driver and that onnxruntime-gpu is installed in place of onnxruntime, or ask for 'cpu'"
)


class InferenceSettings(Settings):
    """The [inference] table of a car file: where and how the backbone runs."""

    provider: Provider = "cpu"
    threads: int | None = Field(default=None, ge=1, le=256)  # by default, one for each core
    spinning: bool = False  # idle threads keep their cores: a little faster alone, far slower in company
    precision: Literal["fp32", "fp16"] = "fp32"  # of the backbone; the head is always float32
    compare_on: str | None = None  # a recording on which fp16 must match fp32 before it is used
    engine_cache: str = "~/.cache/lapproof/engines"

    @model_validator(mode="after")
    def _fp16_is_checked(self) -> InferenceSettings:
        if self.precision == "fp16" and self.provider != "tensorrt":
            raise ValueError("fp16 needs provider 'tensorrt'")
        if self.precision == "fp16" and not self.compare_on:
            raise ValueError("fp16 needs 'compare_on', a recording on which to compare it with fp32")
        return self


@dataclass(frozen=True)
class Placement:
    """Which provider runs each node, after fusion and with each TensorRT engine as one node."""

    provider: str  # the one that was asked for
    taken: int  # how many nodes it runs
    elsewhere: tuple[tuple[str, str], ...]  # the provider and the operator of each of the others

    @classmethod
    def from_profile(cls, profile: str, provider: str) -> Placement:
        short = {name: key for key, name in NAMES.items()}
        nodes = [
            (short[event["args"]["provider"]], event["args"]["op_name"])
            for event in json.loads(profile)
            if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _COPIES
        ]
        elsewhere = tuple(node for node in nodes if node[0] != provider)
        return cls(provider, len(nodes) - len(elsewhere), elsewhere)

    def problem(self) -> str | None:
        """Why the provider cannot be said to run the network, or None if it does."""
        if heavy := [node for node in self.elsewhere if _HEAVY.search(node[1])]:
            return f"onnxruntime runs {_listed(heavy)}"
        if not self.taken:
            return f"it was given no node, and onnxruntime runs {_listed(self.elsewhere)}"
        return None

    def __str__(self) -> str:
        return f"every node but {_listed(self.elsewhere)}" if self.elsewhere else "every node"


def _listed(nodes: Iterable[tuple[str, str]]) -> str:
    """The nodes in words, as in "2 Conv, 1 Gemm on cuda and 1 Cast on cpu"."""
    operators: dict[str, list[str]] = {}
    for (provider, operator), count in Counter(nodes).most_common():
        operators.setdefault(provider, []).append(f"{count} {operator}")
    return " and ".join(f"{', '.join(counted)} on {provider}" for provider, counted in operators.items())


def open_backbone(
    onnx_bytes: bytes, settings: InferenceSettings, frame: Image
) -> tuple[Session, Placement | None]:
    """The session and, on a GPU, where its nodes ran on `frame`.

    onnxruntime leaves out a provider whose libraries do not load, and hands each node that a provider has
    no kernel for to the next one. This refuses the first, and the second for the nodes that do the work.
    """
    if NAMES[settings.provider] not in runtime().get_available_providers():
        raise refusal(settings, "this build of onnxruntime does not have it")
    if settings.provider == "cpu":
        return _open(onnx_bytes, settings), None
    with tempfile.TemporaryDirectory(prefix="lapproof-") as folder:
        session = _open(onnx_bytes, settings, folder)
        try:
            session.run(None, {"frame": frame[None]})
        except Exception as error:
            raise refusal(settings, cause_of(error)) from error
        try:
            placement = Placement.from_profile(Path(session.end_profiling()).read_text(), settings.provider)
        except ValueError:  # onnxruntime ignores a failed write
            raise InputError(
                f"{Path(folder).parent}: onnxruntime could not write the profile that shows where the nodes "
                "run. Free some space there, or set TMPDIR to another folder."
            ) from None
    if problem := placement.problem():
        other = "cuda" if settings.provider == "tensorrt" else "cpu"
        raise refusal(
            settings,
            problem,
            "Import the network again, which converts it to opset 17 where it can; if it is quantised or "
            f"import says that it cannot, first export it in float32 at opset 17. Or ask for '{other}'",
        )
    return session, placement


def _open(onnx_bytes: bytes, settings: InferenceSettings, profile_in: str | None = None) -> Session:
    providers = provider_options(onnx_bytes, settings)
    threads = min(settings.threads or usable_cores(), usable_cores())  # more would only wait for each other
    try:
        session = open_session(onnx_bytes, threads, settings.spinning, providers, profile_in)
    except Exception as error:
        raise refusal(settings, cause_of(error)) from error
    if session.get_providers()[0] != NAMES[settings.provider]:
        raise refusal(settings, f"onnxruntime fell back to {session.get_providers()[0]}")
    return session


def refusal(settings: InferenceSettings, cause: str, remedy: str = _CHECK_THE_INSTALL) -> InputError:
    """The error for a backbone that does not run as asked. `remedy` is for a GPU."""
    if settings.provider == "cpu":
        return InputError(
            f"The backbone does not run: {cause}. Upgrade onnxruntime, or train or import the model again."
        )
    return InputError(f"Provider '{settings.provider}' was asked for and is not in use: {cause}. {remedy}.")


def provider_options(onnx_bytes: bytes, settings: InferenceSettings) -> Providers:
    """The providers for onnxruntime, the preferred one first, each with its options."""
    providers: list[tuple[str, dict[str, Any]]] = [(NAMES["cpu"], {})]
    if settings.provider != "cpu":
        # TF32 keeps 10 bits of mantissa, which would move activations off their calibration.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        providers.insert(0, (NAMES["cuda"], {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}))
    if settings.provider == "tensorrt":  # CUDA stays behind it, for the nodes that TensorRT lacks
        cache = Path(settings.engine_cache).expanduser() / engine_key(onnx_bytes, settings.precision)
        cache.mkdir(parents=True, exist_ok=True)
        options = {
            "trt_fp16_enable": settings.precision == "fp16",
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(cache),
            "trt_timing_cache_enable": True,
            "trt_timing_cache_path": str(cache),
        }
        providers.insert(0, (NAMES["tensorrt"], options))
    return providers


def engine_key(onnx_bytes: bytes, precision: str, root: Path = Path("/")) -> str:
    """The name of a TensorRT engine's cache: a digest of model, precision, onnxruntime, TensorRT and GPU."""
    parts = [onnx_bytes, precision.encode(), runtime().__version__.encode()]
    for pattern in PLATFORM_FILES:
        for file in sorted(root.glob(pattern)):
            parts.append(re.sub(rb"(?m)^IRQ:.*$", b"", file.read_bytes()))  # may change at each boot
    folders = [
        *root.glob("usr/lib/*-linux-gnu"),
        *map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":")),
    ]
    for library in sorted(file.resolve() for folder in folders for file in folder.glob("libnvinfer.so*")):
        parts.append(f"{library.name} {library.exists() and library.stat().st_size}".encode())
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]
