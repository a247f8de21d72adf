"""Writing an exploration's folder, seed by seed. See docs/formats/exploration.md."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from lapproof.monitor.log.records import FAILURE, HARMLESS
from lapproof.offline_verify.testing.explore.batch import GeneratedInput, SeedResult
from lapproof.offline_verify.testing.explore.models import ModelUnderTest, NetworkInput, Prediction
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker, Covered
from lapproof.offline_verify.testing.explore.options import ExploreOptions
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.seeds import Seed
from lapproof.vehicle.recordings.decoding import png
from lapproof.vehicle.recordings.explored import (
    MANIFEST,
    AnswerRecord,
    Exploration,
    GeneratedRecord,
    ModelRecord,
    SeedRecord,
)


class _WrittenSeed(NamedTuple):
    record: SeedRecord
    row: NetworkInput | None  # the seed, unless it is a picture
    by_seed: bytes  # packed, eight neurons to a byte
    by_any: bytes


class ExplorationWriter:
    """Writes each seed's pictures as they come, and explore.json at the end.

    A seed counts once `add` has listed it, in one step, so an interruption leaves the figures true.
    """

    def __init__(self, folder: Path, models: Sequence[ModelUnderTest], oracle: Oracle) -> None:
        self._folder, self._models, self._oracle = folder, models, oracle
        self._sizes = [CoverageTracker(tested).size for tested in models]
        self.neurons = sum(self._sizes)
        self._written: list[_WrittenSeed] = []

    def __len__(self) -> int:
        return len(self._written)

    def add(self, seed: Seed, result: SeedResult) -> None:
        answers = self._answers(result.readings)
        label, source = self._label(seed, result)
        record = SeedRecord(
            number=seed.number,
            file=self._save("seeds", f"{seed.number:06}", seed.item, None),
            place=seed.place,
            label=label,
            label_source=source,
            answers=answers,
            constraints=result.constraints,
            steps=result.steps,
            failures=tuple(self._made("failures", seed, failure, FAILURE) for failure in result.failures),
            harmless=self._made("harmless", seed, result.harmless, HARMLESS) if result.harmless else None,
        )
        packed = (
            np.packbits(covered).tobytes() for covered in (result.covered_by_seed, result.covered_by_any)
        )
        self._written.append(_WrittenSeed(record, None if record.file else seed.item, *packed))

    def finish(self, source: Path, options: ExploreOptions) -> Exploration:
        """Write explore.json and the tables of features, and return what the first holds."""
        self._written.sort(key=lambda seed: seed.record.number)
        self._remove_strays()
        self._write_rows()
        before = self._union([seed.by_seed for seed in self._written])
        after = self._union([seed.by_any for seed in self._written])
        ends = np.cumsum(self._sizes)[:-1]
        by_model = zip(self._models, np.split(before, ends), np.split(after, ends), strict=True)
        model = self._models[0].model
        stored = Exploration(
            kind=self._oracle.kind,
            limit=self._oracle.limit,
            label_kind=model.label_kind if model else None,
            source=_text(source),
            settings=dataclasses.asdict(options),
            models=tuple(
                ModelRecord(
                    path=_text(tested.path),
                    digest=tested.digest,
                    neurons=len(by_seeds),
                    coverage_before=by_seeds.mean(),
                    coverage_after=by_any.mean(),
                )
                for tested, by_seeds, by_any in by_model
            ),
            coverage_before=before.mean(),
            coverage_after=after.mean(),
            seeds=tuple(seed.record for seed in self._written),
        )
        (self._folder / MANIFEST).write_text(stored.model_dump_json(), "utf-8")
        return stored

    def _answers(self, readings: Sequence[Prediction]) -> tuple[AnswerRecord, ...]:
        values = map(self._oracle.answer, readings)
        return tuple(
            AnswerRecord(value=value if math.isfinite(value) else None, alarms=reading.alarms)
            for value, reading in zip(values, readings, strict=True)
        )

    def _label(self, seed: Seed, result: SeedResult) -> tuple[float | None, Literal["seed", "vote"] | None]:
        """The seed's own label or else the models' vote, and which it is.

        The vote is taken on the seed, where the models agree; on a failure some are known to be wrong.
        """
        if seed.label is not None:
            return seed.label, "seed"
        if self._oracle.kind != "waypoint" or not result.constraints:
            return None, None
        return float(np.median([self._oracle.answer(reading) for reading in result.readings])), "vote"

    def _made(self, folder: str, seed: Seed, made: GeneratedInput, mark: str) -> GeneratedRecord:
        file = self._save(folder, f"{seed.number:06}-{made.constraint}", made.item, mark)
        return GeneratedRecord(
            file=file,
            added=() if file else tuple(np.flatnonzero(made.item != seed.item).tolist()),
            constraint=made.constraint,
            moved=made.verdict.moved,
            silent=made.verdict.silent,
            answers=self._answers(made.readings),
        )

    def _save(self, folder: str, stem: str, item: NetworkInput, mark: str | None) -> str | None:
        """Write a picture, and return its path in the folder. A row of features has none."""
        if item.ndim == 1:
            return None
        name = f"{folder}/{stem}.png"
        (self._folder / folder).mkdir(exist_ok=True)
        (self._folder / name).write_bytes(png(item, mark))
        return name

    def _remove_strays(self) -> None:
        """Delete the pictures of a seed that was interrupted before it was listed."""
        records = [seed.record for seed in self._written]
        listed = {record.file for record in records}
        listed |= {made.file for record in records for made in record.generated}
        for file in list(self._folder.glob("*/*.png")):
            if f"{file.parent.name}/{file.name}" not in listed:
                file.unlink()

    def _write_rows(self) -> None:
        rows = [(seed.row, seed.record.failures) for seed in self._written if seed.row is not None]
        failures = [
            np.where(np.isin(np.arange(len(row)), made.added), 1, row)
            for row, found in rows
            for made in found
        ]
        for name, table in (("seeds.csv", [row for row, _ in rows]), ("failures.csv", failures)):
            if table:
                np.savetxt(self._folder / name, table, "%.9g", ",")  # nine digits hold any float32

    def _union(self, packed: Sequence[bytes]) -> Covered:
        rows = np.frombuffer(b"".join(packed), np.uint8).reshape(-1, math.ceil(self.neurons / 8))
        return np.unpackbits(np.bitwise_or.reduce(rows), count=self.neurons).astype(np.bool_)


def _text(path: Path | str) -> str:
    return str(path).encode(errors="replace").decode()  # a file's name may be no Unicode
