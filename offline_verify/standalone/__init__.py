"""The verifier on standard files, and the writers of such files. See docs/verifier.md."""
