"""Enlarging the monitor's bounds with logged frames. See docs/monitor.md."""
