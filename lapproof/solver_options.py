"""What the commands that run the solver have in common."""

import os


def use_one_blas_thread() -> None:
    """Call before NumPy is imported. The matrices are small, and the cores are better spent on processes."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
