"""Problems, properties and their evidence. Trusted: see docs/proved.md."""
