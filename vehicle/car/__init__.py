"""The commands that need a real car: drive, calibrate-car, doctor and stop."""
