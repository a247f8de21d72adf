"""Continuous verification: a model and its logs in, the next proved model out."""
