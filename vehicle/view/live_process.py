"""The live page's server, in a process of its own: no client can take the loop's interpreter from it.

Standard input brings the token and then the car's state, a line each. Standard output takes the buttons.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from importlib import resources
from typing import Any

from lapproof.vehicle.view.server import Listener, PageServer, Route

STOP, MARK = b"s", b"m"  # all that the page can say


def serve(descriptor: int) -> None:
    listener = Listener(socket.socket(fileno=descriptor), json.loads(sys.stdin.readline()))
    latest: dict[str, Any] = {"mode": "starting", "seen_s": time.monotonic()}

    def state(query: Mapping[str, str]) -> dict[str, Any]:
        return {**latest, "age_s": time.monotonic() - latest["seen_s"]}

    def button(letter: bytes) -> Route:
        return lambda query: {"sent": bool(os.write(sys.stdout.fileno(), letter))}

    page = (resources.files("lapproof.vehicle.view") / "live.html").read_text("utf-8")
    routes = {"GET /state": state, "POST /stop": button(STOP), "POST /mark": button(MARK)}
    threading.Thread(target=PageServer(listener, page, routes).serve_forever, daemon=True).start()
    for line in sys.stdin:  # ends with the drive, however that ends
        if line.endswith("\n"):
            latest = json.loads(line)


if __name__ == "__main__":
    os.setpgrp()  # out of Ctrl-C's reach. In a session of its own, Linux's autogroups would void the nice
    os.nice(5)
    serve(int(sys.argv[1]))
