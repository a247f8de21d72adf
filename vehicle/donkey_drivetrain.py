"""The parts of a DonkeyCar vehicle that turn a part's outputs into motion, run when its loop does not."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from vehicle.frame_monitor import logger

PART_WAIT_S = 0.05  # for one part, after which the next is run beside it

Entry = Mapping[str, Any]  # of `Vehicle.parts`: part, inputs, outputs, run_condition and perhaps thread


class Drivetrain:
    """Every part after ours that reads what ours writes, directly or through another, such as a mixer."""

    def __init__(self, vehicle: Any, index: int) -> None:
        self._memory, self._keys = vehicle.mem, vehicle.parts[index]["outputs"]
        self._entries: list[Entry] = []
        written = set(self._keys)
        for entry in vehicle.parts[index + 1 :]:
            if written.intersection(entry["inputs"]):
                self._entries.append(entry)
                written.update(entry["outputs"])
        self._calls: dict[int, threading.Thread] = {}
        self._failed: set[int] = set()

    @classmethod
    def of(cls, part: object) -> Drivetrain | None:
        """The drivetrain of the vehicle that is calling `part` now. A part is given no reference to it."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            vehicle = frame.f_locals.get("self") if frame.f_code.co_name == "update_parts" else None
            for index, entry in enumerate(getattr(vehicle, "parts", ())):
                if entry["part"] is part and len(entry["outputs"]) == 2:
                    return cls(vehicle, index)
        return None

    def run(self, outputs: Sequence[float], quiet: bool = False) -> bool:
        """Finish a tick in which our part gave `outputs`. Returns whether every part ran without an error."""
        self._memory.put(self._keys, outputs)  # a loop that wakes up further on then reads these too
        for number in range(len(self._entries)):
            if number in self._calls and self._calls[number].is_alive():
                continue
            if not threading.main_thread().is_alive():  # Python is exiting, and may start no thread
                self._run_part(number, quiet)
                continue
            # The part that hung the loop may be among them.
            self._calls[number] = threading.Thread(target=self._run_part, args=(number, quiet), daemon=True)
            self._calls[number].start()
            self._calls[number].join(PART_WAIT_S)
        return not (self._failed or any(call.is_alive() for call in self._calls.values()))

    def _run_part(self, number: int, quiet: bool) -> None:
        entry, memory = self._entries[number], self._memory
        try:
            if not entry.get("run_condition") or memory.get([entry["run_condition"]])[0]:
                run = entry["part"].run_threaded if entry.get("thread") else entry["part"].run
                if (outputs := run(*memory.get(entry["inputs"]))) is not None and entry["outputs"]:
                    memory.put(entry["outputs"], outputs)
            self._failed.discard(number)
        except Exception as error:
            if number not in self._failed and not quiet:
                logger.warning("%s did not take the stop: %r", type(entry["part"]).__name__, error)
            self._failed.add(number)
