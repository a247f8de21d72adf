"""A proved tiny model, and logs of it made from pictures, at 20 frames a second."""

import numpy as np
from tiny_model import grey, tiny_model

from lapproof.offline_verify.continuous.prove_model import prove_model
from lapproof.vehicle.model.folder import save_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recorder import LogSettings, Recorder

PERIOD_NS = 50_000_000
SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(2)>"


def proved_model(folder=None, at_least=0.0, name="in range", **changes):
    """Over its domain v runs from 0.1 to 0.9. With a `spotted` frame taken in, it reaches 0.0625."""
    properties = f"[[property]]\nname = '{name}'\nrequire = {{ at_least = {at_least}, at_most = 2.0 }}\n"
    model = prove_model(tiny_model(properties=properties, **changes)).model
    if folder:
        save_model(model, folder)
    return model


def log_of(model, folder, frames, images=None, events=None, record="incidents", **fields):
    """Frames are grey, except where `images` says otherwise. Returns the log's id."""
    pilot = Pilot(model)
    with Recorder(pilot, folder, LogSettings(record=record), {"source": SCRIPT}, lossless=True) as recorder:
        for number in range(frames):
            recorder.frame(
                pilot.step((images or {}).get(number, grey())), number, number * PERIOD_NS, **fields
            )
            if number in (events or {}):
                recorder.event(*events[number], number * PERIOD_NS)
    return recorder.writer.id


def red_centre(picture):
    """Where the red pixels are on average, as shares of the width and the height."""
    blue, green, red = np.moveaxis(picture.astype(int), 2, 0)
    rows, columns = np.nonzero((red - green > 70) & (red - blue > 70))
    return columns.mean() / picture.shape[1], rows.mean() / picture.shape[0]
