"""The use cases that need a real car: drive, calibrate, doctor and stop. See docs/driving.md."""
