"""The verifier on standard files. See docs/verifier.md."""
