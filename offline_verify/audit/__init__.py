"""The checker of evidence, and the rule for a verdict. Trusted, with `spec`: see docs/proved.md."""
