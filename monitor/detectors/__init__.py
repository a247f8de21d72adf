"""The out-of-distribution detectors, one to a file."""
