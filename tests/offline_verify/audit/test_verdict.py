import pytest

from lapproof.offline_verify.audit.verdict import NOTHING_PROVED, PropertyVerdict, model_verdict


def verdict(name="proved", by_construction=False, vacuous=False, can_prove_model=True):
    return PropertyVerdict(
        name="p",
        verdict=name,
        reason=None,
        by_construction=by_construction,
        vacuous=vacuous,
        can_prove_model=can_prove_model,
    )


EMPTY = [verdict(by_construction=True), verdict(vacuous=True), verdict(can_prove_model=False)]


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ([], ("unknown", None)),
        (EMPTY, ("unknown", NOTHING_PROVED)),
        ([*EMPTY, verdict()], ("proved", None)),
        ([verdict(), verdict("unknown", vacuous=True)], ("unknown", None)),
        ([verdict(), verdict("unknown", can_prove_model=False)], ("unknown", None)),
        ([verdict(), verdict("unknown"), verdict("violated", vacuous=True)], ("violated", None)),
    ],
)
def test_a_model_is_proved_if_all_hold_and_one_says_something(properties, expected):
    assert model_verdict(properties) == expected
