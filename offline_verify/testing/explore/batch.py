"""What travels between the client and a worker: a batch of seeds, and the result for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lapproof.offline_verify.testing.explore.models import NetworkInput, Prediction
from lapproof.offline_verify.testing.explore.neurons import Covered
from lapproof.offline_verify.testing.explore.oracle import OracleVerdict
from lapproof.offline_verify.testing.explore.patches import UniversalPatch
from lapproof.offline_verify.testing.explore.seeds import Seed


@dataclass(frozen=True, eq=False)
class SeedBatch:
    """Seeds that are searched together, and what earlier batches found."""

    seeds: Sequence[Seed]
    covered_by_seeds: Covered
    covered_by_any: Covered  # by the seeds or by what was generated from them
    seconds: float  # after which the seeds that are not done are given up
    patches: Sequence[UniversalPatch]  # to try on each seed, in order
    has_patch_seed: bool  # the first seed is searched in full, and so makes a strong patch


@dataclass(frozen=True, eq=False)
class GeneratedInput:
    """A seed as one constraint has changed it, and what the networks make of it."""

    item: NetworkInput
    constraint: str
    readings: Sequence[Prediction]
    verdict: OracleVerdict


@dataclass(frozen=True, eq=False)
class SeedResult:
    """What the search from one seed found. All of it was read from the deployed networks."""

    number: int
    readings: Sequence[Prediction]  # on the seed
    constraints: tuple[str, ...]  # that were tried
    steps: int
    failures: Sequence[GeneratedInput]
    harmless: GeneratedInput | None
    covered_by_seed: Covered  # neurons that the batch was told of may be left out
    covered_by_any: Covered
    patch: UniversalPatch | None  # that it made, or that worked on it
