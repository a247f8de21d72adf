"""Readers and writers of standard network and property files."""
