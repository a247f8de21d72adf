"""Writing an exploration's folder, seed by seed. See docs/formats/exploration.md."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from lapproof.monitor.log.records import FAILURE, HARMLESS
from lapproof.offline_verify.testing.explore.batch import Generated, Outcome
from lapproof.offline_verify.testing.explore.models import Item, ModelUnderTest, Reading
from lapproof.offline_verify.testing.explore.neurons import Covered
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.seeds import Seed
from lapproof.offline_verify.testing.explore.settings import Search
from lapproof.vehicle.recordings.decoding import png
from lapproof.vehicle.recordings.explored import MANIFEST, Answer, Exploration, Made, Network, Tried


class _Kept(NamedTuple):
    record: Tried
    row: Item | None  # the seed, unless it is a picture
    by_seed: bytes  # packed, eight neurons to a byte
    by_any: bytes


class Store:
    """A seed counts once `add` has kept it, in one step, so an interruption leaves the figures true."""

    def __init__(
        self, folder: Path, subjects: Sequence[ModelUnderTest], sizes: Sequence[int], oracle: Oracle
    ) -> None:
        self._folder, self._subjects, self._sizes, self._oracle = folder, subjects, sizes, oracle
        self._kept: list[_Kept] = []

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, seed: Seed, outcome: Outcome) -> None:
        answers = self._answers(outcome.readings)
        label, source = self._label(seed, outcome)
        record = Tried(
            number=seed.number,
            file=self._save("seeds", f"{seed.number:06}", seed.item, None),
            place=seed.place,
            label=label,
            label_source=source,
            answers=answers,
            constraints=outcome.constraints,
            steps=outcome.steps,
            failures=tuple(self._made("failures", seed, each, FAILURE) for each in outcome.failures),
            harmless=self._made("harmless", seed, outcome.harmless, HARMLESS) if outcome.harmless else None,
        )
        packed = (np.packbits(each).tobytes() for each in (outcome.by_seed, outcome.by_any))
        self._kept.append(_Kept(record, None if record.file else seed.item, *packed))

    def finish(self, source: Path, search: Search) -> Exploration:
        self._kept.sort(key=lambda each: each.record.number)
        self._remove_strays()
        self._write_rows()
        before, after = (
            self._union([k.by_seed for k in self._kept]),
            self._union([k.by_any for k in self._kept]),
        )
        ends, model = np.cumsum(self._sizes)[:-1], self._subjects[0].model
        shares = zip(self._subjects, np.split(before, ends), np.split(after, ends), strict=True)
        stored = Exploration.model_validate(
            {
                "kind": self._oracle.kind,
                "limit": self._oracle.limit,
                "label_kind": model and model.label_kind,
                "source": _text(source),
                "settings": dataclasses.asdict(search),
                "models": [
                    Network(
                        path=_text(s.path),
                        digest=s.digest,
                        neurons=len(a),
                        coverage_before=a.mean(),
                        coverage_after=b.mean(),
                    )
                    for s, a, b in shares
                ],
                "coverage_before": before.mean(),
                "coverage_after": after.mean(),
                "seeds": [each.record for each in self._kept],
            }
        )
        (self._folder / MANIFEST).write_text(stored.model_dump_json(), "utf-8")
        return stored

    def _answers(self, readings: Sequence[Reading]) -> tuple[Answer, ...]:
        values = map(self._oracle.answer, readings)
        return tuple(
            Answer(value=value if math.isfinite(value) else None, alarms=each.alarms)
            for value, each in zip(values, readings, strict=True)
        )

    def _label(self, seed: Seed, outcome: Outcome) -> tuple[float | None, Literal["seed", "vote"] | None]:
        """The vote is taken on the seed, where the models agree; on a failure some are known to be wrong."""
        if seed.label is not None:
            return seed.label, "seed"
        if self._oracle.kind != "waypoint" or not outcome.constraints:
            return None, None
        return float(np.median([self._oracle.answer(each) for each in outcome.readings])), "vote"

    def _made(self, folder: str, seed: Seed, made: Generated, mark: str) -> Made:
        file = self._save(folder, f"{seed.number:06}-{made.constraint}", made.item, mark)
        return Made(
            file=file,
            added=() if file else tuple(np.flatnonzero(made.item != seed.item).tolist()),
            constraint=made.constraint,
            moved=made.judgement.moved,
            silent=made.judgement.silent,
            answers=self._answers(made.readings),
        )

    def _save(self, folder: str, stem: str, item: Item, mark: str | None) -> str | None:
        if item.ndim == 1:
            return None
        name = f"{folder}/{stem}.png"
        (self._folder / folder).mkdir(exist_ok=True)
        (self._folder / name).write_bytes(png(item, mark))
        return name

    def _remove_strays(self) -> None:
        records = [each.record for each in self._kept]
        listed = {each.file for each in records} | {made.file for each in records for made in each.generated}
        for file in list(self._folder.glob("*/*.png")):
            if f"{file.parent.name}/{file.name}" not in listed:
                file.unlink()

    def _write_rows(self) -> None:
        rows = [(each.row, each.record.failures) for each in self._kept if each.row is not None]
        failures = [
            np.where(np.isin(np.arange(len(row)), made.added), 1, row)
            for row, found in rows
            for made in found
        ]
        for name, table in (("seeds.csv", [row for row, _ in rows]), ("failures.csv", failures)):
            if table:
                np.savetxt(self._folder / name, table, "%.9g", ",")  # nine digits hold any float32

    def _union(self, packed: Sequence[bytes]) -> Covered:
        size = sum(self._sizes)
        rows = np.frombuffer(b"".join(packed), np.uint8).reshape(-1, math.ceil(size / 8))
        return np.unpackbits(np.bitwise_or.reduce(rows), count=size).astype(np.bool_)


def _text(path: Path | str) -> str:
    return str(path).encode(errors="replace").decode()  # a file's name may be no Unicode
