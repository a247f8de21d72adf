"""The command line, with an inference that goes wrong while the file named by the first argument says how.

While a file of that name with the suffix .full exists, the disk is nearly full.
"""

import ctypes
import math
import sys
import time
from pathlib import Path

from tiny_model import tiny_model

from lapproof.cli.main import main
from lapproof.monitor.log.disk import Disk
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.pilot import Pilot

if __name__ == "__main__":
    switch, sound_step = Path(sys.argv[1]), Pilot.step
    model = tiny_model(gain=math.nan)
    nan_backbone = Backbone(model.backbone, model.preprocessing)

    def step(pilot, image, *rest, **options):
        while (fault := switch.read_text()) == "hang":
            time.sleep(0.01)
        if fault == "hang in C":
            ctypes.PyDLL(None).sleep(600)  # keeps the interpreter lock, so no other thread runs either
        if fault == "exception":
            raise RuntimeError("the GPU fell off the bus")
        if fault == "nan":
            return pilot.step_from(nan_backbone(image))
        return sound_step(pilot, image, *rest, **options)

    Pilot.step, free_bytes = step, Disk.free_bytes
    Disk.free_bytes = lambda disk: 250 << 20 if switch.with_suffix(".full").exists() else free_bytes(disk)
    sys.exit(main(sys.argv[2:]))
