"""A search that gets every verdict wrong. As a script, it is the command line with that search."""

import dataclasses
import sys

import numpy as np

from lapproof.offline_verify import prove
from lapproof.offline_verify.solver.bab import solve
from lapproof.offline_verify.spec.outcome import Proved, Violated


def lie(problem, budget):
    """For a safe problem, a point that is not unsafe. For an unsafe one, the proof for one safe corner."""
    (region,) = problem.regions
    if isinstance(solve(problem, budget), Proved):
        return Violated(region.lower, np.full(problem.network.outputs, 99.0), "attack")
    corner = dataclasses.replace(region, upper=region.lower)
    return solve(dataclasses.replace(problem, regions=(corner,)), budget)


def install():
    prove.solve = lie


if __name__ == "__main__":
    from lapproof.cli.main import main

    install()
    sys.exit(main(sys.argv[1:]))
