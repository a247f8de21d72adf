"""Testing what is not proved: sampling, test generation and the monitor's evaluation."""
