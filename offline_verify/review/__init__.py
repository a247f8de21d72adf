"""Reviewing drives: the report, exports and labelling."""
