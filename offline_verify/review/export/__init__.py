"""Logs in the forms that other tools read. See docs/export.md."""
