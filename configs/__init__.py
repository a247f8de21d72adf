"""Commented presets, which can be reached by name."""
