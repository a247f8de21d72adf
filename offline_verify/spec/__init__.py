"""What is to be proved, and the form that evidence takes. Trusted, with `audit`: see docs/proved.md."""
