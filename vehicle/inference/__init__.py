"""Running a model's networks in onnxruntime. See docs/providers.md."""
