"""A model, and the folder in which it is stored. See docs/formats/model.md."""
