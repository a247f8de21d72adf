"""Recorded drives, in the formats that people have them in. See docs/recordings.md."""

from lapproof.vehicle.recordings.formats import open_recording
from lapproof.vehicle.recordings.recording import Frame, Recording, RecordingSummary

__all__ = ["Frame", "Recording", "RecordingSummary", "open_recording"]
