"""A process that goes on sending neutral to a device that would otherwise set off once lapproof has gone.

It opens the port only for a moment at a time, so the next program can take it, and pauses while one has it.
It ends when the danger is over, or when the device has long been silent. Its first argument, the port's real
path, is what `link.find_keepalives` knows it by.
"""

from __future__ import annotations

import sys
import time
from contextlib import closing

from lapproof.vehicle.actuators.holders import find_holders
from lapproof.vehicle.actuators.link import HOLD_S, POLL_S, ActuatorLink
from lapproof.vehicle.actuators.wiring import Wiring

PERIOD_S = 1.5  # well within the 10 s after which a Robo HAT MM1 returns to its receiver
LISTEN_S = 0.3
SILENCE_S = 20.0  # after which the device counts as switched off or unplugged


def main(settings: str) -> None:
    wiring, heard_s = Wiring.model_validate_json(settings), time.monotonic()
    while True:
        if find_holders(wiring.actuator.port):
            heard_s = time.monotonic()  # its reports are that program's to read
        else:
            with closing(ActuatorLink(wiring, HOLD_S, owes_stop=True)) as link:  # opening it sends neutral
                until_s = time.monotonic() + LISTEN_S
                while not link.telemetry and (now_s := time.monotonic()) < until_s:
                    link.poll(now_s)
                    time.sleep(POLL_S)
                if link.telemetry:
                    heard_s = time.monotonic()
                if (link.telemetry and not link.hazard) or time.monotonic() - heard_s > SILENCE_S:
                    return
        time.sleep(PERIOD_S)


if __name__ == "__main__":
    main(sys.argv[2])
