"""Serving the page on which a selection is labelled. Each label is on disk as soon as it is given."""

from __future__ import annotations

import base64
import threading
from collections.abc import Mapping
from importlib import resources
from typing import Any

from lapproof.offline_verify.review.export.labels import Labels
from lapproof.vehicle.view.server import Conflict, Listener, PageServer

PORT = 8766
GOODBYE_S = 0.2  # for the answer to "Done" to leave


def label_server(labels: Labels, door: Listener) -> PageServer:
    """Its `serve_forever` returns when the person presses Done."""
    lock = threading.Lock()

    def listing(query: Mapping[str, str]) -> dict[str, Any]:
        with lock:
            given = labels.read()
        frames = [
            {"index": index, "label": given.get(index), **labels.selection.frames[index].model_dump()}
            for index in labels.sizes
        ]
        return {"kind": labels.selection.label_kind, "frames": frames, "selection": labels.digest}

    def require_ours(query: Mapping[str, str]) -> None:
        if query["selection"] != labels.digest:
            raise Conflict("This tab shows another selection than the one now served here. Reload it.")

    def image(query: Mapping[str, str]) -> dict[str, Any]:
        require_ours(query)
        if (index := int(query["index"])) not in labels.sizes:
            raise KeyError(index)
        return {"image": base64.b64encode(labels.image(index).read_bytes()).decode()}

    def label(query: Mapping[str, str]) -> dict[str, Any]:
        require_ours(query)
        with lock:
            labels.write(
                int(query["index"]), (float(query["x"]), float(query["y"])) if "x" in query else None
            )
        return {}

    def done(query: Mapping[str, str]) -> dict[str, Any]:
        require_ours(query)
        threading.Timer(GOODBYE_S, server.shutdown).start()
        return {}

    page = (resources.files("lapproof.offline_verify.review.export") / "label.html").read_text("utf-8")
    routes = {"GET /frames": listing, "GET /image": image, "POST /label": label, "POST /done": done}
    server = PageServer(door, page, routes)
    return server
