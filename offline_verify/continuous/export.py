"""A model's head and properties as ONNX and VNN-LIB, so that another verifier can check our verdict."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from lapproof.offline_verify.continuous.verdict import NOTHING_PROVED, is_substantial, stored_records
from lapproof.offline_verify.robustness.car import RobustObligation, robust_coverage, robust_obligations
from lapproof.offline_verify.robustness.export import CONFIDENCE_GAP, export_question
from lapproof.offline_verify.spec.formats.onnx_writer import head_for_export
from lapproof.offline_verify.spec.formats.vnnlib_writer import write_vnnlib
from lapproof.offline_verify.spec.obligations import HEAD, Obligation, ParsedHead, coverages, obligations
from lapproof.offline_verify.spec.proof_file import ProofRecord
from lapproof.offline_verify.spec.robustness import Relaxation
from lapproof.offline_verify.standalone.instances import NO_PROOF
from lapproof.staging import staged_folder
from lapproof.vehicle.model.model import Model

TIME_LIMIT_S = 300
_SOFTMAX = (
    "VNN-LIB has no softmax, so the confidence is bounded by planes: "
    f"a counterexample's may be up to {CONFIDENCE_GAP:g} too low."
)


@dataclass(frozen=True)
class Pair:
    """The files of a `[[robust]]` table."""

    network: str
    property: str
    approximation: str | None  # how `sat` may differ from `violated`


@dataclass(frozen=True)
class Export:
    """The files by each property's name, or None for one that is true by construction."""

    properties: dict[str, str | None]
    robust: dict[str, Pair | None]
    boxes: int
    no_proof: str | None  # why the model is not proved even if every instance is


def export_model(model: Model, folder: Path) -> Export:
    """Write an instance for each property, over the whole domain."""
    head, records = ParsedHead(model.head), stored_records(model)
    owed, robust = obligations(model, head), robust_obligations(model, head, records)
    no_proof = None if _proves_something(model, head, owed, robust) else NOTHING_PROVED
    with staged_folder(folder) as draft:
        (draft / HEAD).write_bytes(head_for_export(model.head, head.tensors))
        files = {
            each.property.name: _write_property(draft, number, each, head)
            for number, each in enumerate(owed, 1)
        }
        pairs = {
            each.property.name: _write_pair(draft, number, each, records.get(each.property.name))
            for number, each in enumerate(robust, 1)
        }
        rows = [f"{HEAD},{file}" for file in files.values() if file]
        rows += [f"{pair.network},{pair.property}" for pair in pairs.values() if pair]
        (draft / "instances.csv").write_text("".join(f"{row},{TIME_LIMIT_S}\n" for row in rows))
        if no_proof:
            (draft / NO_PROOF).write_text(no_proof + "\n")
    return Export(files, pairs, len(model.bounds.domain), no_proof)


def _proves_something(
    model: Model, head: ParsedHead, owed: list[Obligation], robust: list[RobustObligation]
) -> bool:
    covered = zip(owed, coverages(model, head, [each.property for each in owed]), strict=True)
    return any(is_substantial(each, not each.problem, coverage.vacuous) for each, coverage in covered) or any(
        is_substantial(each, each.by_construction(), robust_coverage(model, each).vacuous) for each in robust
    )


def _write_property(folder: Path, number: int, owed: Obligation, head: ParsedHead) -> str | None:
    if owed.problem is None:
        return None
    name, (first, *others) = owed.property.name, owed.problem.regions
    outputs = "Y_0 is v before its clamp" if head.clipped else "Y_0 is v"
    if len(head.tensors) > 1:
        outputs += ", Y_1 the probe"
    comment = f"{name!a} holds if this is unsat. X is the Flatten layer; {outputs}."
    file = f"{_stem('property', number, name)}.vnnlib"
    (folder / file).write_text(write_vnnlib(first, head.network.outputs, comment, others))
    return file


def _write_pair(folder: Path, number: int, owed: RobustObligation, record: ProofRecord | None) -> Pair | None:
    if owed.by_construction():
        return None
    proved_with = record and Relaxation.from_notes(record.notes, owed.question)
    found = export_question(owed.question, proved_with.cuts if proved_with else ())
    name, each = owed.property.name, owed.question.network.outputs
    stem = _stem("robust", number, name)
    pair = Pair(f"{stem}.onnx", f"{stem}.vnnlib", _SOFTMAX if owed.turns else None)
    comment = (
        f"{name!a} holds if this is unsat: {owed.property.statement()}.\n"
        "X is a, s and t, each the size of the Flatten layer. The two points are a + s and a + t.\n"
        f"Y_0 is the first output at the one and Y_{each} at the other. From Y_{2 * each} on, each is a "
        f"side of an inequality.\n{pair.approximation or ''}"
    )
    (folder / pair.network).write_bytes(found.onnx)
    (folder / pair.property).write_text(write_vnnlib(found.region, found.outputs, comment))
    return pair


def _stem(table: str, number: int, name: str) -> str:
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in name.lower()).split()
    return "-".join([table, str(number), *words])
