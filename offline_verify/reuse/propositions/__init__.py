"""Reuse by state and network abstractions: Propositions 1, 2, 4, 5 and 6 of Cheng and Yan."""
