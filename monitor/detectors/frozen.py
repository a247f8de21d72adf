"""Noticing a camera that gives the same frame again and again."""

from __future__ import annotations

from lapproof.monitor.box import Activations

FROZEN_AFTER_S = 0.25  # a loop that outruns its camera repeats a frame for much less


class Repeats:
    """A still scene is not a repeat: sensor noise changes the activations of every real frame."""

    def __init__(self) -> None:
        self._latest, self._since_s = b"", 0.0

    def duration_s(self, features: Activations, time_s: float) -> float:
        """For how long the activations have been these, bit for bit. Feed it every frame, in order."""
        content = features.tobytes()
        if content != self._latest or time_s < self._since_s:
            self._latest, self._since_s = content, time_s
        return time_s - self._since_s
