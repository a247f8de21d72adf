"""Making a model of a network that the user already has. See docs/import.md."""
