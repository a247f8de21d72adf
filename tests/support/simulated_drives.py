"""Drives of the simulator, steered by its own labels, as files."""

import cv2

from lapproof.vehicle.simulator import Conditions, Simulation

PERIOD_S = 0.05


def save_drive(folder, frames, seed=0, dusk_from=None):
    """A CSV recording. The car goes twice as far between frames as usual. Returns its steering."""
    folder.mkdir(parents=True)
    dusk = {} if dusk_from is None else {2 * PERIOD_S * dusk_from: Conditions(brightness=0.4, warmth=0.5)}
    simulation, steering = Simulation(seed=seed, schedule=dusk), []
    for number in range(frames):
        cv2.imwrite(str(folder / f"{number}.png"), simulation.frame())
        steering.append(2 * simulation.label - 1)
        for _ in range(2):
            simulation.step(0.75 * (2 * simulation.label - 1), 0.15)
    rows = [f"{number}.png,{value:.4f},{number * PERIOD_S:.2f}\n" for number, value in enumerate(steering)]
    (folder / "drive.csv").write_text("image,steering,time\n" + "".join(rows))
    return steering
