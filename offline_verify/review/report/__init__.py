"""The track-day report. See docs/report.md."""
