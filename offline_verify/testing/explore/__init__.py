"""Generating frames on which networks fail, after DeepXplore (Pei et al., 2017). See docs/explore.md."""
