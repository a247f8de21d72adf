"""Probabilistic verification by sampling. Nothing here is a proof. See docs/sample.md."""
