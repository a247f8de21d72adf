import dataclasses
import zlib

import msgpack
import numpy as np
import pytest
from brute_force import case, hard_problem, least_excess, perturbed, problem_of, random_problem, with_margin
from hypothesis import given, settings
from hypothesis import strategies as st

from lapproof.errors import InputError
from lapproof.offline_verify.audit.bounds import Rejected
from lapproof.offline_verify.audit.rules import audit
from lapproof.offline_verify.solver.bab import Budget, solve
from lapproof.offline_verify.spec.certificate import LEAF, Argument, Certificate, Lemmas, SparseMatrix
from lapproof.offline_verify.spec.proof_file import ProofRecord, read_records, write_records
from lapproof.vehicle.model.proof_envelope import MAGIC


@pytest.fixture(scope="module")
def proof():
    problem = hard_problem()
    (claim,) = solve(problem, Budget(splits="neurons")).certificate.arguments[0].claims
    assert len(claim.tree.variable) > 20
    return problem, claim


def direct(claim):
    return Certificate((Argument("direct", (claim,)),), False)


def with_tree(claim, **changes):
    return dataclasses.replace(claim, tree=dataclasses.replace(claim.tree, **changes))


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def scrambled(table, random, size):
    return SparseMatrix(
        table.width, table.present, np.float32(table.values + size * random.normal(size=len(table.values)))
    )


TAMPERINGS = {
    "a split made a leaf": lambda c: with_tree(
        c, variable=changed(c.tree.variable, 0, LEAF), link=changed(c.tree.link, 0, 0)
    ),
    "a subtree used twice": lambda c: with_tree(c, link=changed(c.tree.link, 0, c.tree.link.max() - 1)),
    "a cycle": lambda c: with_tree(c, link=changed(c.tree.link, 0, 0)),
    "a split at NaN": lambda c: with_tree(c, point=changed(c.tree.point, 0, np.nan)),
    "a split moved": lambda c: with_tree(c, point=changed(c.tree.point, 0, 50.0)),
    "no duals": lambda c: with_tree(
        c, duals=SparseMatrix.of(np.full((len(c.tree.duals), c.tree.duals.width), np.nan))
    ),
    "negative weights": lambda c: with_tree(c, duals=SparseMatrix.of(-np.abs(c.tree.duals.dense()))),
    "a smaller box": lambda c: dataclasses.replace(c, upper=c.upper - 0.01),
    "a looser limit": lambda c: dataclasses.replace(c, cases=(case([-1], c.cases[0].limits - 0.01),)),
    "another row": lambda c: dataclasses.replace(c, cases=(case([-0.5], c.cases[0].limits),)),
    "no cases": lambda c: dataclasses.replace(c, cases=()),
    "a shorter slice": lambda c: dataclasses.replace(c, stop=2),
}


@pytest.mark.parametrize("name", TAMPERINGS)
def test_a_tampered_certificate_is_rejected(proof, name):
    problem, claim = proof
    audit(problem, direct(claim))
    with pytest.raises(Rejected):
        audit(problem, direct(TAMPERINGS[name](claim)))


def test_a_certificate_for_other_weights_or_fewer_boxes_is_rejected(proof):
    problem, claim = proof
    with pytest.raises(Rejected):
        audit(
            dataclasses.replace(problem, network=perturbed(np.random.default_rng(0), problem.network, 0.1)),
            direct(claim),
        )
    with pytest.raises(Rejected):
        audit(dataclasses.replace(problem, regions=problem.regions * 2), direct(claim))


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from(["inputs", "neurons"]), st.booleans())
def test_no_numbers_in_a_certificate_prove_a_false_claim(seed, splits, exact):
    random = np.random.default_rng(seed)
    safe = random_problem(random, 1e-3)
    (claim,) = solve(safe, Budget(splits=splits)).certificate.arguments[0].claims
    unsafe = with_margin(safe, -1e-5)
    claim = dataclasses.replace(claim, cases=unsafe.regions[0].cases, exact=exact)
    width = claim.implications.table.width
    for size in (0, 0.01, 1, 1e30):
        forged = with_tree(claim, duals=scrambled(claim.tree.duals, random, size))
        implied = np.where(
            np.arange(width) // 2 == np.arange(width)[:, None] // 2,
            np.nan,
            size * random.normal(size=(width, width)),
        )
        forged = dataclasses.replace(
            forged,
            implications=Lemmas(np.arange(width), SparseMatrix.of(implied)) if size else claim.implications,
        )
        with pytest.raises(Rejected):
            audit(unsafe, direct(forged))


def test_a_margin_does_not_pay_for_a_box_that_is_unsafe():
    safe = random_problem(np.random.default_rng(5), 0.2)
    (claim,) = solve(with_margin(safe, 0.1), Budget()).certificate.arguments[0].claims
    (region,) = safe.regions
    for growth in (1e-4, 10):
        wider = problem_of(safe.network, region.lower - growth, region.upper + growth, *region.cases)
        certificate = Certificate((Argument("lipschitz", (claim,)),), False)
        if growth < 1:
            audit(wider, certificate)
        else:
            assert least_excess(wider) < 0
            with pytest.raises(Rejected):
                audit(wider, certificate)


def test_a_proof_survives_its_file(proof):
    problem, claim = proof
    record = read_records(
        write_records({"p": ProofRecord("digest", direct(claim), notes={"search_s": 2.0})}), "file"
    )["p"]
    audit(problem, record.certificate)
    assert (record.network, record.notes) == ("digest", {"search_s": 2.0})


@pytest.fixture(scope="module")
def small_file():
    problem = hard_problem(sizes=(2, 6, 4, 1), share=0.01)
    return problem, write_records(
        {"p": ProofRecord("", solve(problem, Budget(splits="neurons")).certificate)}
    )


@settings(max_examples=400)
@given(data=st.data())
def test_a_damaged_file_with_its_checksum_mended_never_proves_a_false_claim(small_file, data):
    problem, content = small_file
    unsafe = problem_of(problem.network, [-1, -1], [1, 1], case([-1], 100))
    body = bytearray(content[len(MAGIC) + 4 :])
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        records = read_records(MAGIC + zlib.crc32(body).to_bytes(4, "little") + body, "file")
    except InputError:
        return
    for record in records.values():
        with pytest.raises(Rejected):
            audit(unsafe, record.certificate or Certificate((), False))


def test_a_file_that_is_cut_or_has_a_flipped_bit_is_refused(small_file):
    _, content = small_file
    for damaged in (content[:-1], content[:40], b"", content[:99] + bytes([content[99] ^ 1]) + content[100:]):
        with pytest.raises(InputError):
            read_records(damaged, "file")


@pytest.mark.parametrize(
    "edit",
    [
        lambda record, claim: record.update(certificate=None, witness=0),
        lambda record, claim: claim["cases"][0].update(inputs={}),
        lambda record, claim: claim["cases"][0]["outputs"].update(shape=[2, 1], data=bytes(16)),
        lambda record, claim: claim["upper"].update(shape=[3], data=bytes(24)),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(small_file, edit):
    stored = msgpack.unpackb(small_file[1][len(MAGIC) + 4 :])
    record = stored["records"]["p"]
    edit(record, record["certificate"]["arguments"][0]["claims"][0])
    body = msgpack.packb(stored)
    with pytest.raises(InputError, match="damaged"):
        read_records(MAGIC + zlib.crc32(body).to_bytes(4, "little") + body, "file")
