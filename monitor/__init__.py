"""The runtime monitor: its detectors, their calibration and enlargement, and the drive log."""
