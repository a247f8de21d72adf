"""Probabilistic verification by sampling. Nothing here is a proof. See docs/sample.md.

Each source of samples has a file and a function: outputs, networks, frames, laps and logs.
"""
