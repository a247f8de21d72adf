"""A process that goes on sending neutral to a device that would otherwise set off once lapproof has gone.

It opens the port only for a moment at a time, so the next program can take it. It ends when one has, when
the danger is over, or when the port has gone.
"""

from __future__ import annotations

import sys
import time
from contextlib import closing

from vehicle.actuators.holders import find_holders
from vehicle.actuators.link import HOLD_S, POLL_S, Link
from vehicle.actuators.wiring import Wiring

PERIOD_S = 1.5  # well within the 10 s after which a Robo HAT MM1 returns to its receiver
LISTEN_S = 0.3
MISSES = 5  # openings that fail in a row, after which the device has taken over anyway


def main(settings: str) -> None:
    wiring, misses = Wiring.model_validate_json(settings), 0
    while misses < MISSES and not find_holders(wiring.actuator.port):
        with closing(Link(wiring, HOLD_S, owes_stop=True)) as link:  # opening it sends neutral
            until_s = time.monotonic() + LISTEN_S
            while not link.telemetry and (now_s := time.monotonic()) < until_s:
                link.poll(now_s)
                time.sleep(POLL_S)
            if link.telemetry and not link.hazard:
                return
            misses = 0 if link.is_open else misses + 1
        time.sleep(PERIOD_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
